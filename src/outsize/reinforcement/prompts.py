"""A data set of prompts, tokenized once into a temporary file with their other columns."""

import json
import pickle
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from outsize.errors import ContextError, InputError
from outsize.progress import bar
from outsize.text.chat import ChatTemplate
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.dataset import LISTED_DROPS
from outsize.training.data.shapes import read_prompt
from outsize.training.data.shelf import Shelf
from outsize.training.data.sources import Data, describe, read_rows

MAX_COLUMNS = 1024


class Prompt(NamedTuple):
    tokens: list[int]
    content: str | list[dict[str, Any]]  # As rewards get it.
    columns: dict[str, Any]


class PromptSet:
    """A prompt that is too long is dropped, since cutting it would change the task."""

    def __init__(self, folder: Path) -> None:
        self.rows = self.tokens = self.longest = self.dropped = 0
        self.shapes = Counter[str]()
        self.columns: dict[str, None] = {}
        self.drops: list[str] = []
        self.digest = ""
        self._shelf = Shelf(folder)

    def read(
        self,
        data: Data,
        columns: Mapping[str, str],
        tokenizer: Tokenizer,
        template: ChatTemplate,
        longest: int,
        vocab_size: int,
    ) -> None:
        digest = xxhash.xxh3_128()
        with bar("Reading", None, " rows") as progress:
            for place, row in read_rows(data):
                progress.update()
                try:
                    prompt = _encoded(row, columns, tokenizer, template, vocab_size)
                    if prompt and len(prompt.tokens) <= longest:
                        digest.update(self._append(prompt))
                        continue
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                self.dropped += 1
                if len(self.drops) < LISTED_DROPS:
                    self.drops.append(f"{place}: its prompt has more than {longest:,} tokens")
        if not self.rows:
            mend = "Raise --max-length, or lower --max-completion-length."
            cause = f"{self.drops[0]}. {mend}" if self.drops else "It is empty."
            raise InputError(f"{describe(data)} has no prompt to train on. {cause}")
        self.digest = digest.hexdigest()

    def __getitem__(self, row: int) -> Prompt:
        # The file has no name, so it holds only what this process wrote.
        return Prompt(*pickle.loads(self._shelf[row]))

    def close(self) -> None:
        self._shelf.close()

    def _append(self, prompt: Prompt) -> bytes:
        """Gives what stands for it. A number in JSON is as its text in CSV."""
        self.columns |= dict.fromkeys(prompt.columns)
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"the rows have more than {MAX_COLUMNS:,} columns. Leave some out.")
        try:
            self._shelf.append(pickle.dumps(tuple(prompt)))
            plain = {k: x if isinstance(x, str) else _json(x) for k, x in prompt.columns.items()}
        except (
            pickle.PicklingError,
            TypeError,
            ValueError,
            AttributeError,
            RecursionError,
        ) as error:
            raise InputError(f"its columns must be plain data ({error}).") from error
        self.rows, self.tokens = self.rows + 1, self.tokens + len(prompt.tokens)
        self.longest = max(self.longest, len(prompt.tokens))
        self.shapes["text" if isinstance(prompt.content, str) else "chat"] += 1
        return _json([prompt.tokens, sorted(plain.items())]).encode()


def _encoded(
    row: object,
    columns: Mapping[str, str],
    tokenizer: Tokenizer,
    template: ChatTemplate,
    vocab: int,
) -> Prompt | None:
    content, tools, others = read_prompt(row, columns, bool(template))
    try:
        is_text = isinstance(content, str)
        text = content if isinstance(content, str) else template.text(content, tools=tools)
        tokens = tokenizer.encode(text, add_special_tokens=is_text)
    except ContextError:
        return None
    if not tokens or max(tokens) >= vocab:
        raise InputError("its prompt is empty, or has a token that the model's vocabulary lacks.")
    return Prompt(tokens, content, others)


def _json(value: object) -> str:
    """Other objects may print their address, which differs between runs."""
    return json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)
