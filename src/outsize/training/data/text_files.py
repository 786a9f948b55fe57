"""Text files read a little at a time, and the rows of JSON and JSON Lines in them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from outsize.errors import InputError
from outsize.system.files import json_fault
from outsize.system.sizes import MIB
from outsize.training.data.header import Header

MAX_ROW_CHARS = 8 * MIB
_CHUNK_CHARS = 1 << 18
_MAX_COLUMNS = 256  # Of a table that is stored by columns.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Joined files keep their byte order marks.

Rows = Iterator[tuple[str, Any]]  # Where each row is, and the row.


def json_rows(path: Path, header: Header) -> Rows:
    """Objects one after another, in one array, or in one object that is the whole table."""
    if path.is_file() and (table := _object_rows(path, header)):
        yield from table
        return
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        if stream.peek() == "[":
            yield from ((stream.place, stream.value()) for _ in stream.entries())
        else:
            while stream.more():
                yield stream.place, stream.value()
                stream.skip(",")
        if stream.more():
            raise InputError(f"{stream.place}: each row must be an object, not an array.")


def numbered(name: object, rows: Iterable[Any]) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


class _Member(NamedTuple):
    """An array or object in the file's one object."""

    offset: int  # In characters.
    is_object: bool
    first_key: str
    first: Any
    length: int


def _object_rows(path: Path, header: Header) -> Rows | None:
    """For a file that is a table in one of pandas' orientations, or an array under some key.

    Columns are read side by side, each from its own place in the file, so any size will do."""
    try:
        members, has_others = _outline(path)
    except InputError:
        return None  # Reading it as rows will name the fault.

    def items(name: str) -> Iterator[Any]:
        return (value for _, value in _items(path, members[name].offset))

    if header.count(members):
        kinds = {(each.is_object, each.length) for each in members.values()}
        # One row may be all lists too: of messages, of tokens, or of its images.
        others = (each for name, each in members.items() if name != "images")
        is_table = any(x.is_object or isinstance(x.first, str | list) for x in others)
        is_table &= not has_others and len(kinds) == 1
        is_table |= all(each.first_key.isdigit() for each in members.values())
        return numbered(path, _columns_as_rows(path, members)) if is_table else None
    if {"columns", "data"} <= members.keys() and isinstance(members["data"].first, list):
        names = list(items("columns"))
        return numbered(path, (_paired(path, names, cells) for cells in items("data")))
    lists = [
        name
        for name, each in members.items()
        if not each.is_object and isinstance(each.first, dict) and header.count(each.first)
    ]
    if len(lists) == 1:
        return numbered(path, items(lists[0]))
    if members and all(each.is_object for each in members.values()) and not has_others:
        if all(map(str.isdigit, members)):  # Keyed by the index.
            return numbered(path, (row for _, row in _items(path, 0)))
        return numbered(path, _columns_as_rows(path, members))
    return None


def _outline(path: Path) -> tuple[dict[str, _Member], bool]:
    """The arrays and objects in a file that is one object, and whether it has other values."""
    members: dict[str, _Member] = {}
    has_others = False
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        for name in stream.entries() if stream.peek() == "{" else ():
            if (opening := stream.peek()) not in ("[", "{"):
                stream.value()
                has_others = True
                continue
            offset, items = stream.offset, ((key, stream.value()) for key in stream.entries())
            head = list(islice(items, 1))
            key, first = head[0] if head else ("", None)
            length = len(head) + sum(1 for _ in items)
            if len(members) <= _MAX_COLUMNS:
                members[name] = _Member(offset, opening == "{", key, first, length)
        return ({} if stream.more() else members), has_others


def _items(path: Path, offset: int) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        while offset and (skipped := file.read(min(offset, _CHUNK_CHARS))):
            offset -= len(skipped)
        stream = _JsonStream(file, path)
        for key in stream.entries():
            yield key, stream.value()


def _columns_as_rows(path: Path, members: Mapping[str, _Member]) -> Iterator[dict[str, Any]]:
    if len(members) > _MAX_COLUMNS:
        raise InputError(f'{path} has over {_MAX_COLUMNS} columns. Save it with orient="records".')
    for cells in zip_longest(*(_items(path, each.offset) for each in members.values())):
        if None in cells or len({key for key, _ in cells}) > 1:
            raise InputError(
                f'{path} has columns that differ in their rows. Save it with orient="records".'
            )
        yield {name: value for name, (_, value) in zip(members, cells, strict=True)}


def _paired(path: Path, names: list[Any], cells: Any) -> dict[str, Any]:
    if not isinstance(cells, list) or len(cells) != len(names):
        raise InputError(f"{path} has a row in data that does not match its columns. Mend it.")
    return dict(zip(map(str, names), cells, strict=True))


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise _too_long(f"{path}, line {number}")
        yield line


class _JsonStream:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._before = 0  # Characters that are no longer in `_text`.
        self._decoder = json.JSONDecoder()

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    @property
    def offset(self) -> int:
        return self._before + self._at

    def more(self) -> bool:
        """Passes over space, and over lines that are comments or Markdown's fences."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            assert spaces
            self._advance(spaces.end())
            if self._text[self._at : self._at + 1] not in ("", "/", "#", "`"):
                return True
            if (end := self._text.find("\n", self._at)) >= 0:
                self._advance(end)
            elif len(self._text) - self._at > MAX_ROW_CHARS:
                raise _too_long(self.place)
            elif not self._read():
                return False

    def peek(self) -> str:
        return self._text[self._at] if self.more() else ""

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def entries(self) -> Iterator[str]:
        """The next object's keys, or "" for each item of an array. The caller reads each value."""
        closing = "}" if self.skip("{") else "]" * self.skip("[")
        while not self.skip(closing):
            if not self.more():
                raise InputError(f"{self.place}: the file ends inside its array. Mend the file.")
            key = self.value() if closing == "}" else ""
            if not isinstance(key, str) or (closing == "}" and not self.skip(":")):
                raise InputError(f"{self.place}: this is not valid JSON. Mend it.")
            yield key
            self.skip(",")

    def value(self) -> Any:
        self.more()
        place = self.place
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise _too_long(place) from None
                if cut and self._read():
                    continue
                raise InputError(
                    f"{place}: this row is not valid JSON ({json_fault(error)}). Mend or remove it."
                ) from None
            except (RecursionError, ValueError):
                raise InputError(f"{place}: this row's JSON is too deep or too large.") from None
            length = end - self._at
            if end > len(self._text) - 3 and isinstance(value, int | float) and self._read():
                continue  # The number may go on.
            self._advance(self._at + length)
            return value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_CHUNK_CHARS, min(len(rest), MAX_ROW_CHARS + 1 - len(rest))))
        self._before += self._at
        self._text, self._at = rest + more, 0
        return bool(more)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a text file. Bytes that are not UTF-8 become surrogates, so their row can be named."""
    try:
        with path.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {path}: {reason}.") from error


def _too_long(place: str) -> InputError:
    return InputError(
        f"{place}: this row is over the limit of {MAX_ROW_CHARS:,} characters. Split it, or "
        "look for a missing quote. A JSON file must be an array of rows, or one row a line."
    )
