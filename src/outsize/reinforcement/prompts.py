"""A data set of prompts, tokenized once into a temporary file with their other columns."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import ContextError, InputError
from outsize.reinforcement.tools import Tools
from outsize.text.chat import ChatTemplate
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.disk_dataset import DiskDataset
from outsize.training.data.shapes import has_prompt, read_prompt
from outsize.training.data.sources import Data, describe

MAX_COLUMNS = 1024
EMPTY_PROMPT = {"prompt": [{"role": "user", "content": ""}]}  # For an environment to add to.


class RlPrompt(NamedTuple):
    """One row: its prompt, and the other columns, which go to the rewards."""

    tokens: list[int]
    content: str | list[dict[str, Any]]  # As rewards get it.
    columns: dict[str, Any]
    variables: Mapping[str, Any]  # For the chat template.


class PromptSet(DiskDataset):
    """The prompts of a run. One that is too long is dropped, as a cut would change the task."""

    def __init__(self, folder: Path, tools: Tools) -> None:
        super().__init__(folder)
        self._tools = tools
        self.tokens = self.longest = 0
        self.columns: dict[str, None] = {}

    def read(
        self,
        data: Data,
        columns: Mapping[str, str],
        tokenizer: Tokenizer,
        template: ChatTemplate,
        longest: int,
        vocab_size: int,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        too_long = f"its prompt has more than {longest:,} tokens"

        def add(row: Any) -> bytes | str:
            if self._tools.factories and not has_prompt(row, columns):
                row = {**row, **EMPTY_PROMPT}
            content, tools, others, own, dropped = read_prompt(row, columns, bool(template))
            if dropped:
                return dropped
            if self._tools:
                if isinstance(content, str):
                    raise InputError(
                        "tools and environments need a chat, and its prompt is a text. Give "
                        "messages, or --columns user=prompt, and a model with a chat template."
                    )
                tools = self._tools.schemas[self._tools.environment_of(others)] or None
            try:
                if isinstance(content, str):
                    tokens = tokenizer.encode(content)
                else:
                    own = self._chat_variables(own)
                    tokens = template.prompt(content, tools=tools, variables=own).tokens
            except ContextError:
                return too_long
            if not tokens or max(tokens) >= vocab_size:
                raise InputError(
                    "its prompt is empty, or has a token that the model's vocabulary lacks."
                )
            if len(tokens) > longest:
                return too_long
            return self._append(RlPrompt(tokens, content, others, own))

        self._read(data, columns, variables, add)
        if not self.rows:
            cause = f"{self.drops[0]}." if self.drops else "It is empty."
            mend = " Raise --max-length, or lower --max-completion-length." * (too_long in cause)
            raise InputError(f"{describe(data)} has no prompt to train on. {cause}{mend}")

    def __getitem__(self, row: int) -> RlPrompt:
        # The file has no name, so it holds only what this process wrote.
        return RlPrompt(*pickle.loads(self._record(row)))

    def _append(self, prompt: RlPrompt) -> bytes:
        """Gives what stands for it. A number in JSON is as its text in CSV."""
        self.columns |= dict.fromkeys(prompt.columns)
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"the rows have more than {MAX_COLUMNS:,} columns. Leave some out.")
        try:
            self._store(pickle.dumps(tuple(prompt)))
            plain = {k: x if isinstance(x, str) else _json(x) for k, x in prompt.columns.items()}
        except (
            pickle.PicklingError,
            TypeError,
            ValueError,
            AttributeError,
            RecursionError,
        ) as error:
            raise InputError(f"its columns must be plain data ({error}).") from error
        self.tokens += len(prompt.tokens)
        self.longest = max(self.longest, len(prompt.tokens))
        self.shapes["text" if isinstance(prompt.content, str) else "chat"] += 1
        return _json([prompt.tokens, sorted(plain.items())]).encode()


def _json(value: object) -> str:
    """Other objects may print their address, which differs between runs."""
    return json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)
