"""Reading small files as editors save them, and writing files atomically."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any

from outsize.errors import ModelError
from outsize.sizes import MIB, format_size

MAX_TEXT_BYTES = 256 * MIB
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith(_MARKS)


def decode_text(data: bytes) -> str:
    """Takes UTF-8, or UTF-16 with a byte order mark."""
    return data.decode("utf-16" if data.startswith(_MARKS[1:]) else "utf-8-sig")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ModelError(f"{path} is over the limit of {format_size(MAX_TEXT_BYTES)}.")
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend or fetch it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend or fetch it again.")
    return content


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    """The folder whose file system `path` is on, or would be created on."""
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())
