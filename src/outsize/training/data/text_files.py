"""Rows of JSON, JSON Lines and CSV, read a little at a time, each with the line it starts on."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from outsize.errors import InputError
from outsize.sizes import MIB

MAX_ROW_LETTERS = 8 * MIB
_CHUNK_LETTERS = 1 << 18
_SEPARATORS = ",;\t|"
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Joined files keep their byte order marks.

Rows = Iterator[tuple[str, Any]]  # Where each row is, and the row.


def json_rows(path: Path) -> Rows:
    """Objects one after another, or in one array."""
    with _open_text(path) as file:
        stream = _JsonStream(file, path)
        if not stream.skip("["):
            while stream.more():
                yield stream.value()
            return
        while not stream.skip("]"):
            if not stream.more():
                raise InputError(f"{stream.place}: the file ends inside its array. Mend the file.")
            yield stream.value()
            stream.skip(",")
        if stream.more():
            raise InputError(f"{stream.place}: each row must be an object, not an array.")


def csv_rows(path: Path) -> Rows:
    with _open_text(path) as file:
        lines, skipped = _bounded_lines(file, path), 0
        for header in lines:
            if header.strip(f'{_SEPARATORS} "\n') and not header.lower().startswith("sep="):
                break
            skipped += 1
        else:
            return
        separator = max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", header).count)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LETTERS))
        spaced = f"{separator} " in header
        reader = csv.reader(
            chain([header], lines), delimiter=separator, skipinitialspace=spaced, strict=True
        )
        line = skipped + 1
        try:
            names = next(reader)
            line = skipped + reader.line_num + 1
            for cells in reader:
                place, line = f"{path}, line {line}", skipped + reader.line_num + 1
                if any(cell.strip() for cell in cells):
                    yield place, _csv_row(names, cells, place)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes."
            ) from error


def _csv_row(names: list[str], cells: list[str], place: str) -> dict[str, str]:
    named = [name for name in names if name.strip()]
    if len(set(named)) < len(named):
        raise InputError(f"{place}: the header names a column twice. Rename one.")
    if any(map(str.strip, cells[len(names) :] + names[len(cells) :])):
        raise InputError(
            f"{place}: the row has {len(cells)} cells, but the header has {len(names)}. Put "
            "quotes round any cell that holds the separator or a line break."
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_LETTERS + 1), ""), 1):
        if len(line) > MAX_ROW_LETTERS:
            raise _too_long(f"{path}, line {number}")
        yield line


class _JsonStream:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def more(self) -> bool:
        while True:
            spaces = _SPACE.match(self._text, self._at)
            assert spaces
            self._advance(spaces.end())
            if self._at < len(self._text) or not self._read():
                return self._at < len(self._text)

    def skip(self, mark: str) -> bool:
        found = self.more() and self._text[self._at] == mark
        self._at += found
        return found

    def value(self) -> tuple[str, Any]:
        place = self.place
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut and len(self._text) - self._at > MAX_ROW_LETTERS:
                    raise _too_long(place) from None
                if cut and self._read():
                    continue
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                raise InputError(
                    f"{place}: this row is not valid JSON ({reason}). Mend or remove it."
                ) from None
            except (RecursionError, ValueError):
                raise InputError(f"{place}: this row's JSON is too deep or too large.") from None
            self._advance(end)
            return place, value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_CHUNK_LETTERS, min(len(rest), MAX_ROW_LETTERS + 1 - len(rest))))
        self._text, self._at = rest + more, 0
        return bool(more)


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become surrogates, so that their row can be named."""
    try:
        with path.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", "surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {path}: {reason}.") from error


def _too_long(place: str) -> InputError:
    return InputError(
        f"{place}: this row is over the limit of {MAX_ROW_LETTERS:,} characters. Split it, or "
        "look for a missing quote. A JSON file must be an array of rows, or one row a line."
    )
