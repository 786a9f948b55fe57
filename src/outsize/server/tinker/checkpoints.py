"""The folder of `--train-dir`. Clients name what is in it by `tinker://` URIs, never by paths."""

import re
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout

from outsize.checkpoint.manifest import LOCK_FILE
from outsize.checkpoint.records import RecordFormat
from outsize.engine.input_processor import InputProcessor
from outsize.errors import DamagedError, InputError
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.system.files import check_unused

STATE, SAMPLER = "weights", "sampler_weights"  # With the optimiser's state, and without.
SNAPSHOT = "snapshots"  # A sampling client's own, which ends with its session.
SCHEME = "tinker://"
MAX_OPEN = 64  # The engine holds the header of each adapter that it knows.
_RECORD = RecordFormat("tinker", 1)
_RECORD_FILE = "outsize-tinker.json"  # In the folder itself, in each run and in each checkpoint.
_RUN = r"[0-9a-f]{32}:train:[0-9]{1,18}"
_NAME = r"\w[\w.=+-]{0,127}"
_URI = re.compile(rf"{SCHEME}({_RUN})/({STATE}|{SAMPLER}|{SNAPSHOT})/({_NAME})", re.ASCII)


class Checkpoint(NamedTuple):
    """The name of a saved adapter."""

    run: str
    kind: str
    name: str

    @classmethod
    def parse(cls, uri: str) -> Self:
        if not (match := _URI.fullmatch(uri)):
            raise InputError(
                f"{uri[:200]!r} is not a checkpoint. Give the {SCHEME} path that saving returned."
            )
        return cls(*match.groups())

    @classmethod
    def named(cls, run: str, kind: str, name: str) -> Self:
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise InputError(
                f"{name[:200]!r} cannot name a checkpoint. Use up to 128 letters, digits and "
                "_.=+-, and begin with a letter or a digit."
            )
        return cls(run, kind, name)

    @property
    def uri(self) -> str:
        return f"{SCHEME}{self.run}/{self.kind}/{self.name}"


@contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Makes the folder this process's own."""
    if (root / _RECORD_FILE).exists():
        _RECORD.read(root / _RECORD_FILE)
    else:
        check_unused(root)
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another server uses {root}. Choose another --train-dir.") from None
    with lock:
        _RECORD.write(root / _RECORD_FILE, {})
        for left in root.glob(f"*-train-*/{SNAPSHOT}"):
            shutil.rmtree(left)
        yield


class Checkpoints:
    """The runs and their checkpoints, each a PEFT folder. Any thread may use it."""

    def __init__(self, root: Path, inputs: InputProcessor, names: list[str]) -> None:
        """`names` are those that the model is served under."""
        self._root, self._inputs, self._names = root, inputs, names
        self._open = OrderedDict[str, None]()  # Least recently used first.
        self._lock = threading.Lock()

    def add_run(self, run: str, rank: int, metadata: Json | None) -> None:
        record = {"base_model": self._names[0], "rank": rank, "user_metadata": metadata}
        (folder := self._run_folder(run)).mkdir(exist_ok=True)
        _RECORD.write(folder / _RECORD_FILE, record | {"time": time.time()})

    def run(self, run: str) -> Json:
        if not (path := self._run_folder(run) / _RECORD_FILE).exists():
            raise ApiError(404, f"There is no training run {run[:200]!r} here.")
        return _RECORD.read(path)

    def runs(self) -> list[str]:
        """The newest first."""
        records = self._root.glob(f"*-train-*/{_RECORD_FILE}")
        ordered = sorted(records, key=lambda path: -path.stat().st_mtime)
        names = (path.parent.name.replace("-", ":") for path in ordered)
        return [name for name in names if re.fullmatch(_RUN, name)]

    def of_run(self, run: str) -> list[Checkpoint]:
        folders = (path for kind in (STATE, SAMPLER) for path in self._folders(run, kind))
        return [Checkpoint(run, path.parent.name, path.name) for path in folders]

    def folder(self, checkpoint: Checkpoint) -> Path:
        return self._run_folder(checkpoint.run) / checkpoint.kind / checkpoint.name

    def find(self, checkpoint: Checkpoint) -> Path:
        """The folder of one that exists, and was trained on this model."""
        self.record(checkpoint)
        if (base := self.run(checkpoint.run)["base_model"]) not in self._names:
            raise InputError(
                f"{checkpoint.uri} was trained on {base!r}. If that is this model, serve it with "
                "that as a --served-model-name."
            )
        return self.folder(checkpoint)

    def record(self, checkpoint: Checkpoint) -> Json:
        if not (folder := self.folder(checkpoint)).is_dir():
            raise ApiError(404, f"There is no checkpoint {checkpoint.uri}. It may have expired.")
        with suppress(DamagedError):  # The weights are whole without it.
            return _RECORD.read(folder / _RECORD_FILE)
        return {"time": folder.stat().st_mtime, "expires": None, "user_metadata": None}

    def describe(self, checkpoint: Checkpoint, ttl: int | None, **facts: object) -> None:
        """Adds to its record. It expires `ttl` seconds from now."""
        record = self.record(checkpoint) | facts | {"expires": ttl and time.time() + ttl}
        _RECORD.write(self.folder(checkpoint) / _RECORD_FILE, record)

    def open(self, name: str) -> None:
        """If `name` is a checkpoint's URI, has the engine know an adapter by it."""
        if not name.startswith(SCHEME):
            return
        with self._lock:
            if name not in self._open:
                self._inputs.add_adapter(name, self.find(Checkpoint.parse(name)))
            self._open[name] = None
            self._open.move_to_end(name)
            if len(self._open) > MAX_OPEN:
                self._inputs.remove_adapter(self._open.popitem(last=False)[0])

    def delete(self, checkpoint: Checkpoint) -> None:
        with self._lock:
            if checkpoint.uri in self._open:
                del self._open[checkpoint.uri]
                self._inputs.remove_adapter(checkpoint.uri)
            folder = self.folder(checkpoint)
            with suppress(FileNotFoundError):  # Renamed first, so that no part of it is ever seen.
                shutil.rmtree(folder.rename(folder.with_name(f".{time.time_ns()}.tmp")))

    def expire(self) -> None:
        for checkpoint in (each for run in self.runs() for each in self.of_run(run)):
            with suppress(ApiError):
                if (expires := self.record(checkpoint)["expires"]) and expires < time.time():
                    self.delete(checkpoint)

    def _run_folder(self, run: str) -> Path:
        if not re.fullmatch(_RUN, run):
            raise ApiError(404, f"There is no training run {run[:200]!r} here.")
        return self._root / run.replace(":", "-")

    def _folders(self, run: str, kind: str) -> list[Path]:
        paths = (self._run_folder(run) / kind).glob("*/")
        return [path for path in paths if re.fullmatch(_NAME, path.name, re.ASCII)]
