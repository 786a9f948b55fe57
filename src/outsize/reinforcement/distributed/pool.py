"""The workers as the leader sees them: which are free, and which weights each has."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from outsize.errors import InputError, OutsizeError, brief
from outsize.reinforcement.distributed.slabs import TrainedSlabs
from outsize.reinforcement.distributed.worker import Changes, Opened, Spec, Worker
from outsize.reporting.progress import log

POLL_SECONDS = 0.1
GATHER_SECONDS = 30  # How long the first worker that is ready waits for the others.
MOST_FAILED_STARTS = 3  # Of one worker, in a row.


class Task:
    """A call to a worker. It gets a reference to each result, and then one of the other two."""

    def take(self, reference: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        pass

    def lose(self) -> None:
        """Its worker has died."""


@dataclass(eq=False)
class Member:
    """One worker. Until it has opened, it has no `checksums`."""

    number: int
    actor: Any
    checksums: list[int] | None = None
    task: Task | None = None
    results: Any = None
    failed_starts: int = 0


class _Opening(Task):
    def __init__(self, member: Member, numerics: set[str]) -> None:
        self._member, self._numerics = member, numerics

    def take(self, reference: Any) -> None:
        self._opened: Opened = ray.get(reference)

    def finish(self) -> None:
        self._member.checksums, self._member.failed_starts = self._opened.checksums, 0
        self._numerics.add(self._opened.numerics)
        if len(self._numerics) > 1:
            raise InputError(
                "The workers' GPUs round differently, so one could not train on another's "
                "rollouts exactly. Use GPUs of one kind, or --device cpu."
            )

    def lose(self) -> None:
        self._member.failed_starts += 1
        if self._member.failed_starts == MOST_FAILED_STARTS:
            raise OutsizeError("A worker keeps dying as it starts. See Ray's logs, and --ram.")


class WorkerPool:
    """Ray starts an actor that has died again, and it is then opened afresh."""

    def __init__(self, spec: Spec, count: int, slabs: TrainedSlabs) -> None:
        actor = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **spec.share.resources)(
            Worker
        )
        self.members = [Member(number, actor.remote()) for number in range(count)]
        self.sent_bytes = 0  # Of weights, so far.
        self._spec, self._slabs, self._numerics = spec, slabs, set[str]()
        self._checksums, self._references = slabs.checksums(), dict[int, Any]()
        for member in self.members:
            self._open(member)

    @property
    def free(self) -> list[Member]:
        return [each for each in self.members if not each.task]

    def gather(self, between: Callable[[], None]) -> None:
        """Waits for them to open, or for as many as soon will. `between` may raise."""
        deadline = float("inf")
        while len(self.free) < len(self.members) and time.monotonic() < deadline:
            between()
            self.poll()
            deadline = min(deadline, time.monotonic() + GATHER_SECONDS) if self.free else deadline

    def publish(self) -> None:
        """Follows an update of the weights."""
        before, self._checksums = self._checksums, self._slabs.checksums()
        self._references = {
            n: x for n, x in self._references.items() if before[n] == self._checksums[n]
        }

    def start(self, member: Member, task: Task, method: str, *arguments: Any) -> None:
        """The call brings along the weights that this worker lacks."""
        assert member.checksums is not None
        changes: Changes = dict(self._changes(member.checksums))
        member.checksums, member.task = self._checksums, task
        member.results = getattr(member.actor, method).remote(changes, *arguments)

    def poll(self) -> None:
        """Hands any results that come soon to their tasks."""
        busy = {each.results: each for each in self.members if each.task}
        for results in ray.wait(list(busy), timeout=POLL_SECONDS, fetch_local=False)[0]:
            member = busy[results]
            task = member.task
            assert task
            try:
                if (reference := next(results, None)) is not None:
                    task.take(reference)
                    continue
                ray.get(results.completed())
                task.finish()
            except RayError as error:
                _raise_own(error)
                if member.checksums is not None:
                    log.warning("Worker %s was lost, and is starting again.", member.number)
                task.lose()
                self._open(member)
            else:
                member.task = member.results = None

    def close(self) -> None:
        """Those that are free remove their scratch files first."""
        with suppress(RayError):
            ray.get([each.actor.close.remote() for each in self.free], timeout=10)
        for member in self.members:
            ray.kill(member.actor)

    def _open(self, member: Member) -> None:
        member.checksums, member.task = None, _Opening(member, self._numerics)
        # With retries, the call waits for an actor that is starting again.
        opening = member.actor.open.options(max_task_retries=MOST_FAILED_STARTS)
        member.results = opening.remote(self._spec)

    def _changes(self, known: list[int]) -> Iterator[tuple[int, Any]]:
        for number, (theirs, ours) in enumerate(zip(known, self._checksums, strict=True)):
            if theirs != ours:
                if number not in self._references:
                    self._references[number] = ray.put(self._slabs.values(number).copy())
                self.sent_bytes += self._slabs.size(number)
                yield number, self._references[number]


def _raise_own(error: Exception) -> None:
    """Unless it is a death, which another try may outlive."""
    if isinstance(error, RayTaskError):
        if isinstance(error.cause, OutsizeError):
            raise error.cause from None
        raise OutsizeError(f"A worker failed: {brief(error.cause)}.") from error
