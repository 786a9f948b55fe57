"""Rows of Parquet and Arrow files. `pyarrow` takes much of a small budget, so is imported late."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from outsize.errors import InputError, brief
from outsize.training.data.header import Header
from outsize.training.data.text_files import Rows, numbered

_BATCH_ROWS = 64


def arrow_rows(path: Path, header: Header) -> Rows:
    import pyarrow

    is_parquet = ".parquet" in path.name.lower()
    try:
        with path.open("rb") as file:
            yield from numbered(path, _rows(_batches(file, is_parquet)))
    except (pyarrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise InputError(f"Cannot read {path} as {kind}: {brief(error)}.") from error
    pyarrow.default_memory_pool().release_unused()


def _batches(file: BinaryIO, is_parquet: bool) -> Any:
    """Read and not mapped, since mapped pages count as resident."""
    from pyarrow import ipc, parquet

    if is_parquet:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return table.iter_batches(_BATCH_ROWS, use_threads=False)
    is_stream = file.read(6) != b"ARROW1"  # As `datasets` writes it. Feather is the other kind.
    file.seek(0)
    if is_stream:
        return ipc.open_stream(file)
    reader = ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _rows(batches: Any) -> Iterator[dict[str, Any]]:
    for batch in batches:
        encoded = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield row | {each.name: _decoded(row[each.name], each.type) for each in encoded}


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON, at any depth."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(value, str) else value
