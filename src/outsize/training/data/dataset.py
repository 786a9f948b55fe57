"""A data set, checked and tokenized once into a temporary file, so it need not fit in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from outsize.errors import InputError
from outsize.progress import bar
from outsize.training.data.example import Example
from outsize.training.data.masks import Marker
from outsize.training.data.shapes import Conversation, read_row
from outsize.training.data.shelf import Shelf
from outsize.training.data.sources import Data, describe, read_rows

LISTED_DROPS = 20
_TRAINED, _FIRST = 1 << 30, 1 << 29  # Flags beside a token's id.


class Dataset:
    """Rows are numbered from 0, without those that are dropped."""

    def __init__(self, folder: Path) -> None:
        self.rows = self.sequences = self.truncated = self.dropped = 0
        self.tokens = self.labels = self.inputs = self.slots = 0
        self.longest = self.largest_row = 0  # In slots.
        self.shapes = Counter[str]()
        self.drops: list[str] = []  # The first few: where, and why.
        self.digest = ""  # Of the tokens and their marks, so how a file was saved does not matter.
        self._shelf = Shelf(folder)

    def read(
        self,
        data: Data,
        columns: Mapping[str, str],
        marker: Marker,
        vocab_size: int,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        digest = xxhash.xxh3_128()
        with bar("Reading", None, " rows") as progress:
            for place, row in read_rows(data):
                try:
                    shape, content = read_row(row, columns, bool(marker.template))
                    if variables and isinstance(content, Conversation):
                        content = content._replace(variables=variables)
                    examples, truncated = marker.mark(content)
                    if any(example.tokens.max() >= vocab_size for example in examples):
                        raise InputError("it has a token that the model's vocabulary lacks.")
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                self.shapes[shape] += 1
                progress.update()
                if examples:
                    self.truncated += truncated
                    digest.update(self._append(examples))
                    continue
                self.dropped += 1
                if len(self.drops) < LISTED_DROPS:
                    reason = "no reply within --max-length" if truncated else "nothing to train"
                    self.drops.append(f"{place}: {reason}")
        if not self.rows:
            cause = f"Its first row is {self.drops[0]}." if self.drops else "It is empty."
            raise InputError(f"No row of {describe(data)} has a token to train. {cause}")
        self.digest = digest.hexdigest()

    def examples(self, rows: Sequence[int]) -> list[Example]:
        return [example for row in rows for example in self._row(row)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._shelf.close()

    def _append(self, examples: Sequence[Example]) -> bytes:
        data = b""
        for example in examples:
            values = (example.tokens | example.trained * _TRAINED).astype("<i4")
            values[0] |= _FIRST
            data += values.tobytes()
            self.tokens += len(values)
            self.labels += int(example.trained.sum())
            self.inputs += example.inputs
        slots = [example.slots for example in examples]
        self.rows, self.sequences = self.rows + 1, self.sequences + len(examples)
        self.slots += sum(slots)
        self.longest, self.largest_row = (
            max(self.longest, *slots),
            max(self.largest_row, sum(slots)),
        )
        self._shelf.append(data)
        return data + np.int64(4 * self.tokens).tobytes()

    def _row(self, row: int) -> Iterator[Example]:
        values = np.frombuffer(self._shelf[row], "<i4")
        for part in np.split(values, np.flatnonzero(values & _FIRST)[1:]):
            yield Example(part & (_FIRST - 1), part & _TRAINED != 0)
