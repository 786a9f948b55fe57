"""A data set, checked and tokenized once into a temporary file, so it need not fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import InputError
from outsize.training.data.disk_dataset import DiskDataset
from outsize.training.data.example import Example
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.shapes import ChatRow, TextRow, read_row
from outsize.training.data.sources import Data, describe

_TRAINED, _FIRST = 1 << 30, 1 << 29  # Flags beside a token's id.


class TokenizedDataset(DiskDataset):
    """A supervised data set: each row's tokens, with those that are trained marked."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.sequences = self.truncated = 0
        self.tokens = self.labels = self.inputs = self.slots = 0
        self.longest = self.largest_row = 0  # In slots.
        self.has_tools = False

    def read(
        self,
        data: Data,
        columns: Mapping[str, str],
        tokenizer: RowTokenizer,
        vocab_size: int,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        def add(row: object) -> bytes | str:
            shape, content = read_row(row, columns, bool(tokenizer.template))
            self.shapes[shape] += 1
            if isinstance(content, TextRow) and content.dropped:
                return content.dropped
            if isinstance(content, ChatRow):
                content = content._replace(variables=self._chat_variables(content.variables))
                self.has_tools |= content.has_tools
            examples, truncated = tokenizer.tokenize(content)
            if not examples:
                return "no reply within --max-length" if truncated else "nothing to train"
            if any(example.tokens.max() >= vocab_size for example in examples):
                raise InputError("it has a token that the model's vocabulary lacks.")
            self.truncated += truncated
            return self._append(examples)

        self._read(data, columns, variables, add)
        if not self.rows:
            cause = f"Its first row is {self.drops[0]}." if self.drops else "It is empty."
            raise InputError(f"No row of {describe(data)} has a token to train. {cause}")

    def examples(self, rows: Sequence[int]) -> list[Example]:
        return [example for row in rows for example in self._row(row)]

    def _append(self, examples: Sequence[Example]) -> bytes:
        data = b""
        for example in examples:
            values = (example.tokens | example.trained * _TRAINED).astype("<i4")
            values[0] |= _FIRST
            data += values.tobytes()
            self.tokens += len(values)
            self.labels += example.labels
            self.inputs += example.inputs
        slots = [example.slots for example in examples]
        self.sequences += len(examples)
        self.slots += sum(slots)
        self.longest = max(self.longest, *slots)
        self.largest_row = max(self.largest_row, sum(slots))
        self._store(data)
        return data + np.int64(4 * self.tokens).tobytes()

    def _row(self, row: int) -> Iterator[Example]:
        values = np.frombuffer(self._record(row), "<i4")
        for part in np.split(values, np.flatnonzero(values & _FIRST)[1:]):
            yield Example(part & (_FIRST - 1), part & _TRAINED != 0)
