"""Reading small files as editors save them, and writing files atomically."""

import codecs
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from outsize import _native
from outsize.errors import InputError, ModelError
from outsize.system.sizes import MIB, format_size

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
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path}, line {error.lineno}, is not valid JSON ({json_fault(error)}). Mend or fetch "
            "it again."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend or fetch it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend or fetch it again.")
    return content


def json_fault(error: json.JSONDecodeError) -> str:
    """The cause, by name where it is one that people often type."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before + after:
        return "it is empty"
    if after.startswith(("//", "/*", "#")):
        return "it has a comment"
    if after.startswith("```"):
        return "it has Markdown's code fence"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "it has a comma after the last item"
    if after.startswith("'"):
        return "it has single quotes"
    return error.msg.removesuffix(" at").removesuffix(" starting")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def sync_folder(folder: Path) -> None:
    """Makes the renames in it durable."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_unused(out: Path) -> None:
    """Refuses to write into anything but a new folder, or one with only our lock and drafts."""
    if not nearest_existing(out).is_dir() or (
        out.exists() and any(not path.name.startswith(".outsize") for path in out.iterdir())
    ):
        raise InputError(f"{out} already holds something else. Choose a new folder, or remove it.")


def nearest_existing(path: Path) -> Path:
    """The folder whose file system `path` is on, or would be created on."""
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())


def is_in_memory(path: Path) -> bool:
    """Whether that file system is one like tmpfs, and so no tier below RAM."""
    return _native.is_memory_backed(os.fsencode(nearest_existing(path)))
