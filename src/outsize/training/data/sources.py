"""Where rows come from: a file, a data set, or Python's own objects."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from outsize.errors import InputError, brief
from outsize.training.data.text_files import Rows, csv_rows, json_rows

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_DATA_SET = re.compile(r"([^:]+)(?::([^:]*))?(?::([^:]+))?")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PARQUET_BATCH_ROWS = 64


def describe(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the given data"


def read_rows(data: Data) -> Rows:
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, Iterable) or isinstance(data, Mapping):
            raise InputError("data must be a file, the id of a data set, or a list of rows.")
        return _numbered("The data", data)
    path = Path(data).expanduser()
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if path.exists() and not path.is_dir():
        if not reader:
            raise InputError(f"{path} must be named for its kind: {', '.join(_READERS)}.")
        return reader(path)
    named = _DATA_SET.fullmatch(os.fspath(data))
    if named and (Path(named[1]).is_dir() or (_HUB_ID.fullmatch(named[1]) and not reader)):
        return _data_set_rows(named[1], named[2] or None, named[3] or "train")
    raise InputError(f"There is no file {path}. Check its name.")


def _numbered(name: object, rows: Iterable[Any]) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Rows:
    import pyarrow  # Only here, since it takes much of a small budget.
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            yield from _numbered(path, (row for batch in batches for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {brief(error)}.") from error
    pyarrow.default_memory_pool().release_unused()


def _data_set_rows(name: str, config: str | None, split: str) -> Rows:
    import datasets  # As above.

    try:
        yield from _numbered(name, datasets.load_dataset(name, config, split=split, streaming=True))
    except Exception as error:  # It raises many unrelated types.
        raise InputError(
            f"{name} is not a file, and cannot be read as a data set: {brief(error)}. Name one as "
            "ID, ID:CONFIG or ID:CONFIG:SPLIT."
        ) from error


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": _parquet_rows,
}
