"""Sends a run's metrics to experiment trackers, each through its own library."""

import math
import os
import re
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from outsize.errors import InputError
from outsize.reporting.progress import log
from outsize.system.files import read_text, write_atomically
from outsize.system.sizes import MIB

PROJECT = "outsize"  # Unless the tracker's own environment variable names another.
ID_FILE = "tracking-id.txt"


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run."""

    folder: Path
    settings: Mapping[str, Any]
    first_step: int  # The first that this process will report.

    @cached_property
    def id(self) -> str:
        """It is kept in the folder, so that a resumed run continues the same tracked one."""
        path = self.folder / ID_FILE
        if not path.exists():
            write_atomically(path, f"{uuid.uuid4().hex[:12]}\n".encode())
        return read_text(path).strip()


class Tracker(ABC):
    """A run in one tracker."""

    module: ClassVar[str]
    reserve: ClassVar[int]  # The memory that it takes once its module has been imported.

    @abstractmethod
    def __init__(self, library: Any, run: TrackedRun) -> None: ...

    @abstractmethod
    def add(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None: ...


class TensorBoard(Tracker):
    module, reserve = "torch.utils.tensorboard", 0

    def __init__(self, library: Any, run: TrackedRun) -> None:
        self._writer = library.SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self, finished: bool) -> None:
        self._writer.close()


class Trackio(Tracker):
    module, reserve = "trackio", 16 * MIB

    def __init__(self, library: Any, run: TrackedRun) -> None:
        self._run = library.init(
            os.environ.get("TRACKIO_PROJECT") or PROJECT,
            name=f"{run.folder.name}-{run.id}",  # It resumes by name.
            config=dict(run.settings),
            resume="allow",
            embed=False,
        )

    def add(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self, finished: bool) -> None:
        self._run.finish()


class Mlflow(Tracker):
    module, reserve = "mlflow", 96 * MIB  # A local store imports SQLAlchemy.

    def __init__(self, library: Any, run: TrackedRun) -> None:
        self._entities = library.entities
        self._client = client = library.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        begun = client.search_runs([experiment], f"tags.outsize_id = '{run.id}'")
        tags = {"outsize_id": run.id}
        own = begun[0] if begun else client.create_run(experiment, None, tags, run.folder.name)
        self._id, self._last_step = own.info.run_id, own.data.metrics.get("step", -1)
        client.update_run(self._id, "RUNNING")
        new = run.settings.keys() - own.data.params.keys()  # A parameter cannot be set again.
        params = [self._entities.Param(key, str(run.settings[key])) for key in new]
        client.log_batch(self._id, params=params)

    def add(self, step: int, values: dict[str, float]) -> None:
        if step > self._last_step:  # After a kill, it has some steps that are taken again.
            now = time.time_ns() // 10**6
            metrics = [
                self._entities.Metric(_mlflow_name(name), value, now, step)
                for name, value in (values | {"step": step}).items()
            ]
            self._client.log_batch(self._id, metrics)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


class WeightsAndBiases(Tracker):
    module, reserve = "wandb", 128 * MIB  # It starts a process of its own.

    def __init__(self, library: Any, run: TrackedRun) -> None:
        self._run = library.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            name=os.environ.get("WANDB_NAME") or run.folder.name,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            id=run.id,
            config=dict(run.settings),
            resume="allow",
            reinit="create_new",  # Any run of the caller's goes on.
            settings={"console": "off"},
        )

    def add(self, step: int, values: dict[str, float]) -> None:
        if step >= self._run.step:  # After a kill, it has some steps that are taken again.
            self._run.log(values, step=step, commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "trackio": Trackio,
    "mlflow": Mlflow,
    "wandb": WeightsAndBiases,
}


def import_trackers(names: Sequence[str]) -> int:
    """Comes before the plan, which then measures their libraries. Gives the bytes yet to come."""
    for name in names:
        try:
            import_module(TRACKERS[name].module)
        except ImportError as error:
            raise InputError(
                f"--report-to {name} needs its library ({error}). Install it with "
                f"`pip install {name}`."
            ) from error
    return sum(TRACKERS[name].reserve for name in names)


class Trackers:
    """The trackers of a run. One that fails is dropped with a warning, and the run goes on."""

    def __init__(self, names: Sequence[str], run: TrackedRun) -> None:
        self.finished = False
        self._open: dict[str, Tracker] = {}
        for name in names:
            with self._guarded(name):
                self._open[name] = TRACKERS[name](import_module(TRACKERS[name].module), run)

    def add(self, record: Mapping[str, float]) -> None:
        values = {name: float(x) for name, x in record.items() if math.isfinite(x)}
        step = int(values.pop("step"))
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.add(step, dict(values))

    def close(self) -> None:
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(self.finished)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:500]
            log.warning("Reporting to %s has stopped (%s). metrics.jsonl is whole.", name, cause)
            if failed := self._open.pop(name, None):
                with suppress(Exception):
                    failed.close(finished=False)


def _mlflow_name(name: str) -> str:
    """A reward's name may have any character, and MLflow refuses most."""
    return "/".join(re.sub(r"[^\w\- :]", "_", part) or "_" for part in name.split("/"))[:250]
