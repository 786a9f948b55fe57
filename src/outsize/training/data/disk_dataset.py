"""What supervised and RL data sets share: one pass over the rows, and storage on disk."""

import json
import os
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash

from outsize.errors import InputError
from outsize.reporting.progress import bar, log
from outsize.training.data.shapes import header_names
from outsize.training.data.sources import Data, Place, describe, read_rows

LISTED_DROPS = 20
_END, _SPAN = struct.Struct("q"), struct.Struct("2q")


class DiskDataset(ExitStack):
    """A data set with a record for each row in a temporary file, so it need not fit in memory.

    Rows are numbered from 0, without those that are dropped.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.rows = self.dropped = 0
        self.shapes = Counter[str]()
        self.reasons = Counter[str]()  # For dropping rows.
        self.drops: list[str] = []  # The first few: where, and why.
        self.digest = ""  # Of the tokens, so how a file was saved does not matter.
        self.source_digest = ""  # Of the rows as read, so how they are labelled does not matter.
        self.has_chats = False
        self._folders: Sequence[Path] = ()  # Those of the row that is being read.
        self._variables: Mapping[str, Any] = {}
        self._records = self.enter_context(TemporaryFile(dir=folder))  # noqa: SIM115
        self._ends = self.enter_context(TemporaryFile(dir=folder))  # noqa: SIM115
        self._ends.write(_END.pack(0))

    def _store(self, record: bytes) -> None:
        self._records.write(record)
        self._ends.write(_END.pack(self._records.tell()))
        self.rows += 1

    def _record(self, row: int) -> bytes:
        self._records.flush()
        self._ends.flush()
        start, end = _SPAN.unpack(os.pread(self._ends.fileno(), _SPAN.size, _END.size * row))
        return os.pread(self._records.fileno(), end - start, start)

    def _read(
        self,
        data: Data,
        columns: Mapping[str, str],
        variables: Mapping[str, Any] | None,
        add: Callable[[Any], bytes | str],
    ) -> None:
        """Gives each row to `add`, which returns its bytes for the digest, or why it is dropped."""
        self._variables = variables or {}
        digest, reasons = xxhash.xxh3_128(), self.reasons
        source = xxhash.xxh3_128(_fingerprint([sorted(columns.items()), self._variables]))
        with bar("Reading", None, " rows") as progress:
            for place, row in read_rows(data, header_names(columns)):
                progress.update()
                source.update(_fingerprint(row))
                self._folders = place.folders if isinstance(place, Place) else ()
                try:
                    outcome = add(row)
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                except RecursionError:
                    raise InputError(f"{place}: this row is nested too deeply.") from None
                if isinstance(outcome, bytes):
                    digest.update(outcome)
                    continue
                self.dropped += 1
                reasons[outcome] += 1
                if len(self.drops) < LISTED_DROPS:
                    self.drops.append(f"{place}: {outcome}")
        self.digest, self.source_digest = digest.hexdigest(), source.hexdigest()
        if self.rows and variables and not self.has_chats:
            raise InputError(
                f"--chat-template-kwargs would do nothing, since no row of {describe(data)} goes "
                "through a chat template. Leave it out, or name a column like --columns user=NAME."
            )
        if self.rows and reasons:
            counts = "; ".join(f"{count:,} x {reason}" for reason, count in reasons.most_common())
            log.warning("Rows of %s are dropped: %s.", describe(data), counts)

    def _chat_variables(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """The row's own chat_template_kwargs win over the run's."""
        self.has_chats = True
        return {**self._variables, **own}


def _fingerprint(value: object) -> bytes:
    """An object may print its address, which differs between runs, so only its type counts."""

    def stand_in(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else type(other).__name__

    try:
        given = dict(value) if isinstance(value, Mapping) else value
        return json.dumps(given, default=stand_in, skipkeys=True).encode()
    except (ValueError, RecursionError):
        return b"?"
