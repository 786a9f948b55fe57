"""A run's folder: whose it is, its last checkpoint, and the files of its state."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from outsize.checkpoint import adapters
from outsize.checkpoint.manifest import LOCK_FILE
from outsize.checkpoint.records import RecordFormat
from outsize.checkpoint.safetensors_file import read_header
from outsize.checkpoint.source import Source
from outsize.errors import DamagedError, InputError, ModelError
from outsize.memory.drive import Extent
from outsize.memory.swap_files import Location, Partition, Storage
from outsize.memory.written_file import cannot_write
from outsize.options.rl import RlSettings
from outsize.options.training import Settings
from outsize.system.files import check_unused, read_json, sync_folder

VERSION = 2
RUN_FILE = "outsize-run.json"
RANK_PREFIX = ".outsize-rank-"
_RECORD = RecordFormat("run", VERSION)
_NAMES = {name: f"the {name}" for name in ("model", "teacher", "data")} | {
    "adapter": "the adapter that it starts from",
    "shuffle": "--no-shuffle",
}


@dataclass(frozen=True)
class Checkpoint:
    """Where a run resumes."""

    step: int = 0
    updates: int = 0
    locations: Mapping[Partition, Location] | None = None  # None before the first one.


class RunFolder:
    """The folder that a run writes to.

    `identity` is all that the result depends on. In it, `data` stands for the tokens and their
    labels, and `rows` for what they were made from. `device` is the last one used.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / "state"
        self.slots = [self.state / f"slot-{slot}.bin" for slot in (0, 1)]
        self.scratch = self.state / "scratch.bin"
        self._checkpoint = self.state / "checkpoint.json"
        self._relabelled: str | None = None  # The stored `data`, if it may give way to another.

    @property
    def identity(self) -> dict[str, Any]:
        """That of the run which it holds, if any."""
        return dict(self._stored().get("identity", {}))

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuses unless the folder is unused, or holds a run that agrees with `identity`."""
        stored = self.identity
        if stored:  # A run that began before an option existed had its default.
            others = {"chat_template_kwargs": None, "adapter": None, "method": "sft", "tools": None}
            stored = asdict(Settings()) | asdict(RlSettings()) | others | stored
        stored.pop("rows", None)  # The same data may be saved in many ways.
        stored.pop("device", None)  # A run may move, and then takes on the other's rounding.
        if stored.get("data") == self._relabelled:
            stored.pop("data", None)
        differences = [
            _difference(name, stored[name], value)
            for name, value in identity.items()
            if stored.get(name, value) != value
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. Repeat that run's "
                "command to resume it, or choose another --out."
            )

    def allow_other_labels(self) -> None:
        self._relabelled = self.identity["data"]

    @property
    def finished(self) -> bool:
        return bool(self._stored().get("finished"))

    @property
    def first_day(self) -> date:
        """Some templates print the date, and a resumed run must see the same rows."""
        day = self.identity.get("day")
        return date.fromisoformat(day) if day else date.today()

    def bytes_held(self) -> int:
        return sum(512 * path.stat().st_blocks for path in self.state.glob("*.bin"))

    @contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another process is training in {self.path}. Let it end.") from None
        try:
            self.check(identity)
            for draft in *self.path.glob(".*.tmp"), *self.state.glob(".*.tmp"):
                draft.unlink()
            for left in self.path.glob(f"{RANK_PREFIX}*"):
                shutil.rmtree(left, ignore_errors=True)
            if not self.finished and self.identity != identity:
                _write(self.path / RUN_FILE, {"identity": identity, "finished": False})
            self.state.mkdir(exist_ok=True)
            self.scratch.unlink(missing_ok=True)
            yield
        finally:
            self.scratch.unlink(missing_ok=True)
            lock.release()

    def checkpoint(self) -> Checkpoint:
        if not self._checkpoint.exists():
            return Checkpoint()
        stored = self._read(self._checkpoint)
        locations = {
            Partition(Storage.STATE, offset, size): Location(
                slot, Extent(offset, int(checksum, 16))
            )
            for offset, size, slot, checksum in stored["pieces"]
        }
        return Checkpoint(stored["step"], stored["updates"], locations)

    def record(self, step: int, updates: int, locations: Mapping[Partition, Location]) -> None:
        pieces = [[*p[1:], c.slot, f"{c.extent.checksum:016x}"] for p, c in locations.items()]
        _write(self._checkpoint, {"step": step, "updates": updates, "pieces": pieces})

    def finish(self, identity: Mapping[str, Any]) -> None:
        _write(self.path / RUN_FILE, {"identity": identity, "finished": True})
        self.drop_state()

    def check_result(self) -> None:
        """Refuses a finished run whose weights are gone or cut short."""
        result = Source(str(self.path), self.path)
        try:
            lora = self.identity["lora_rank"]
            read_json(self.path / (adapters.CONFIG_FILE if lora else "config.json"))
            for name in [adapters.WEIGHTS_FILE] if lora else result.shards():
                read_header(self.path / name)
        except ModelError as error:
            cause = str(error).partition(". ")[0].removesuffix(".")
            raise self.damaged(f"This run finished, but its result is lost. {cause}.") from error

    def drop_state(self) -> None:
        self._checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.state, ignore_errors=True)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{cause} Restore it from a copy, or remove {self.path} to start afresh.")

    def _stored(self) -> dict[str, Any]:
        if (self.path / RUN_FILE).exists():
            return self._read(self.path / RUN_FILE)
        check_unused(self.path)
        return {}

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return _RECORD.read(path)
        except DamagedError as error:
            raise self.damaged(str(error)) from error


class TemporaryFolder(RunFolder):
    """One in which nothing outlives the process."""

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        self.remove()
        self.state.mkdir(parents=True)
        try:
            yield
        finally:
            self.remove()

    def _stored(self) -> dict[str, Any]:
        return {}


class RankFolder(TemporaryFolder):
    """The folder of a rank other than 0."""

    def __init__(self, run: Path, rank: int) -> None:
        super().__init__(run / f"{RANK_PREFIX}{rank}")


def _write(path: Path, body: Mapping[str, Any]) -> None:
    try:
        _RECORD.write(path, body)
        sync_folder(path.parent)  # The slot that this record leaves is about to be overwritten.
    except OSError as error:
        raise cannot_write(path, error) from error


def _difference(name: str, was: Any, now: Any) -> str:
    if name in _NAMES:
        return f"{_NAMES[name]} differs"
    was, now = ("not given" if value is None else value for value in (was, now))
    return f"--{name.replace('_', '-')} was {was}, and is now {now}"
