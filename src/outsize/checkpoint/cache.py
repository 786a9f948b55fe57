"""The folder of what can be rebuilt: packed models, and the KV pages of prompts."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from outsize.checkpoint.manifest import JOURNAL_FILE, LOCK_FILE, MANIFEST_FILE, Manifest
from outsize.checkpoint.records import digest
from outsize.errors import BudgetError, InputError, ModelError
from outsize.system.files import nearest_existing
from outsize.system.sizes import GIB, format_size

DEFAULT_PROMPT_BYTES = 20 * GIB


@dataclass(frozen=True)
class Entry:
    """A packed model in the cache."""

    folder: Path
    source: str
    precision: str
    size: int
    complete: bool


class Cache:
    """The cache folder, and the room that its parts may take."""

    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "outsize"
        self.root = Path(root or os.environ.get("OUTSIZE_CACHE") or default).expanduser().absolute()
        self.prompts = self.root / "prompts"

    def folder_for(self, source: str, precision: str) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:64]
        return self.root / "models" / f"{label}-{precision}-{digest(source)}"

    def scores_for(self, source: str) -> Path:
        return self.root / "experts" / f"{digest(source)}.json"

    def entries(self) -> list[Entry]:
        return [_describe(folder) for folder in sorted(self.root.glob("models/*/"))]

    def check_room(self, folder: Path, size: int, limit: int | None) -> None:
        """Refuses to let `folder` grow to `size` if the cache would then pass `limit`."""
        if limit is None:
            return
        others = sum(entry.size for entry in self.entries() if entry.folder != folder)
        if others + size > limit:
            raise BudgetError(
                f"The packed model takes {format_size(size)} and the cache already holds "
                f"{format_size(others)}, but --disk is {format_size(limit)}. Raise it, or make "
                "room with `outsize cache remove`."
            )

    def prompt_bytes(self) -> int:
        return _folder_bytes(self.prompts)

    def room_for_prompts(self, asked: int | None, limit: int | None) -> int:
        """Prompts get what the packed models leave of `limit`, and never take their room."""
        free = shutil.disk_usage(nearest_existing(self.prompts)).free + self.prompt_bytes()
        room = asked or min(DEFAULT_PROMPT_BYTES, free // 10)
        models = sum(entry.size for entry in self.entries())
        return room if limit is None else max(0, min(room, limit - models))

    def remove_prompts(self) -> None:
        """To a running server, they become misses."""
        for path in self.prompts.glob("*"):
            path.unlink(missing_ok=True)

    def remove(self, entry: Entry) -> None:
        """A process that is running the model keeps its open file."""
        try:
            with FileLock(entry.folder / LOCK_FILE, timeout=0):
                (entry.folder / MANIFEST_FILE).unlink(missing_ok=True)
                shutil.rmtree(entry.folder)
        except Timeout as error:
            raise InputError(f"{entry.source} is being packed. Try again afterwards.") from error
        except OSError as error:
            raise ModelError(f"Cannot remove {entry.folder}: {error.strerror}.") from error


def _folder_bytes(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            size += path.stat().st_size
    return size


def _describe(folder: Path) -> Entry:
    size = _folder_bytes(folder)
    for name in MANIFEST_FILE, JOURNAL_FILE:
        with suppress(ModelError):
            manifest = Manifest.read(folder / name)
            return Entry(folder, manifest.source, manifest.precision, size, name == MANIFEST_FILE)
    return Entry(folder, folder.name, "unknown", size, complete=False)
