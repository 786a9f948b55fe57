"""The folder of packed models that can be rebuilt from their sources."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from outsize.checkpoint.manifest import JOURNAL_FILE, LOCK_FILE, MANIFEST_FILE, Manifest, digest
from outsize.errors import BudgetError, InputError, ModelError
from outsize.sizes import format_size


@dataclass(frozen=True)
class Entry:
    folder: Path
    source: str
    precision: str
    size: int
    complete: bool


class Cache:
    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "outsize"
        self.root = Path(root or os.environ.get("OUTSIZE_CACHE") or default).expanduser().absolute()

    def folder_for(self, source: str, precision: str) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:64]
        return self.root / "models" / f"{label}-{precision}-{digest(source)}"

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


def _describe(folder: Path) -> Entry:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            size += path.stat().st_size
    for name in MANIFEST_FILE, JOURNAL_FILE:
        with suppress(ModelError):
            manifest = Manifest.read(folder / name)
            return Entry(folder, manifest.source, manifest.precision, size, name == MANIFEST_FILE)
    return Entry(folder, folder.name, "unknown", size, complete=False)
