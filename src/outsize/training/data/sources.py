"""Where rows come from: files, folders, a data set on the Hub, or Python's own objects."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from outsize.errors import InputError, brief
from outsize.reporting.progress import log
from outsize.training.data.arrow_files import arrow_rows
from outsize.training.data.folders import (
    INDEX_FILE,
    as_described,
    factory_entry,
    kind_of,
    split_files,
)
from outsize.training.data.header import Header
from outsize.training.data.tables import csv_rows, text_rows, workbook_rows
from outsize.training.data.text_files import Rows, json_rows, numbered

Source = str | os.PathLike[str]
Data = Source | Sequence[Source] | Iterable[Mapping[str, Any]]
_DATA_SET = re.compile(r"([^:]+)(?::([^:]*))?(?::([^:]+))?")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_READERS: dict[str, Callable[[Path, Header], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), csv_rows),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), workbook_rows),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), arrow_rows),
    ".txt": text_rows,
}


class Place(str):
    """Where a row is, in words. Its relative paths start from one of the `folders`."""

    folders: Sequence[Path] = ()


def describe(data: Data) -> str:
    return " and ".join(os.fspath(each) for each in _sources(data)) or "the given data"


def read_rows(data: Data, names: Iterable[str] = ()) -> Rows:
    """Each row and its place. `names` are the columns by which a table's header is known."""
    header, sources = Header(names), _sources(data)
    if not sources:
        yield from numbered("The data", _objects(data))
    for source in sources:
        rows = _source_rows(os.fspath(source), header)
        if not (first := list(islice(rows, 1))) and sources[1:]:
            raise InputError(f"{source} has no rows. Leave it out, or save it again.")
        yield from chain(first, rows)


def _sources(data: Data) -> list[Source]:
    listed: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    return listed if all(isinstance(each, str | os.PathLike) for each in listed) else []


def _objects(data: Any) -> Iterable[Any]:
    if hasattr(data, "itertuples"):  # A DataFrame would give the names of its columns.
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(False, None))
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise InputError(
            "data must be a file, the id of a data set, or a list of rows. Of a DatasetDict, give "
            "one split."
        )
    return data


def _source_rows(source: str, header: Header) -> Rows:
    path = Path(source).expanduser()
    if os.path.exists(path):  # noqa: PTH110 - it takes a name that is too long, or has a NUL
        return _folder_rows(path, None, None, header) if path.is_dir() else _file_rows(path, header)
    if named := _DATA_SET.fullmatch(source):
        name, config, split = Path(named[1]).expanduser(), named[2] or None, named[3]
        if os.path.isdir(name):  # noqa: PTH112
            return _folder_rows(name, config, split, header)
        if _READERS.get(kind_of(name)) is workbook_rows and config and name.is_file():
            return workbook_rows(name, header, config)
        if _HUB_ID.fullmatch(named[1]) and kind_of(name) not in _READERS:
            return _data_set_rows(named[1], config, split or "train")
    if matches := sorted(glob.glob(os.fspath(path))):  # noqa: PTH207 - it may be absolute
        return chain.from_iterable(_source_rows(match, header) for match in matches)
    raise InputError(f"There is no file {path}. Check its name.")


def _file_rows(path: Path, header: Header) -> Rows:
    if not (reader := _READERS.get(kind_of(path))):
        raise InputError(f"{path} must be named for its kind: {', '.join(_READERS)}.")
    # LLaMA-Factory's paths start from the folder of its index.
    indexed = (each for each in path.absolute().parents if (each / INDEX_FILE).is_file())
    folders = [path.parent, *islice(indexed, 1)]

    def placed(where: str, row: Any) -> tuple[str, Any]:
        (place := Place(where)).folders = folders
        return place, row

    return starmap(placed, reader(path, header))


def _folder_rows(folder: Path, config: str | None, split: str | None, header: Header) -> Rows:
    if entry := factory_entry(folder, config):
        path, columns = folder / entry["file_name"], entry.get("columns", {}).values()
        files = split_files(path, split, _READERS) if path.is_dir() else [path]
        described = Header(["instruction", "output", "conversations", *filter(None, columns)])
        return as_described(_joined_rows(files, described), entry)
    card = folder / "README.md"
    if config or (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())):
        return _data_set_rows(os.fspath(folder), config, split or "train")
    return _joined_rows(split_files(folder, split, _READERS), header)


def _joined_rows(files: list[Path], header: Header) -> Rows:
    """A folder may also hold files that are not rows at all, such as statistics."""
    strangers = []
    for path in files:
        rows = _file_rows(path, header)
        first = list(islice(rows, 1))
        if any(isinstance(row, dict) and header.count(row) for _, row in first):
            yield from chain(first, rows)
        else:
            strangers.append(path)
    for path in strangers:
        if len(strangers) == len(files):
            yield from _file_rows(path, header)  # The caller says what is wrong with them.
        else:
            log.warning("%s is left out, since it has no row with a column that is needed.", path)


def _data_set_rows(name: str, config: str | None, split: str) -> Rows:
    import datasets  # Only here, since it takes much of a small budget.

    try:
        yield from numbered(name, datasets.load_dataset(name, config, split=split, streaming=True))
    except Exception as error:  # It raises many unrelated types.
        raise InputError(
            f"{name} is not a file, and cannot be read as a data set: {brief(error)}. Name one as "
            "ID, ID:CONFIG or ID:CONFIG:SPLIT."
        ) from error
