"""An engine's latest steps: how fast they went, and what held them back."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from outsize.engine.engine import Engine

RECENT_SECONDS = 3
WAITING_SHARE = 0.2  # Of a step, from which its reads count as the limit.
PASSES = 1.5  # A step of up to so many one-token passes is still bound by reading the weights.


class _Step(NamedTuple):
    ended: float
    seconds: float
    idle: float  # The part of that in which the engine's thread slept.
    read_bytes: int
    tokens: int


class Throughput(NamedTuple):
    """`limit` is "drive", "bus", "memory" or "compute", and None without a recent step."""

    tokens_per_second: float = 0  # Of prompts and of replies.
    read_bytes_per_second: float = 0
    limit: str | None = None


class StepRecord:
    """The engine's thread writes it, and any may read it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps = engine, deque[_Step](maxlen=512)

    @contextmanager
    def timing(self) -> Iterator[None]:
        started, worked = time.monotonic(), time.thread_time()
        read, tokens = self._read_bytes(), self._engine.step_time.tokens
        yield
        ended, tokens = time.monotonic(), self._engine.step_time.tokens - tokens
        idle = ended - started - (time.thread_time() - worked)
        self._steps.append(_Step(ended, ended - started, idle, self._read_bytes() - read, tokens))

    def throughput(self) -> Throughput:
        """A step that is under way does not make those before it old."""
        steps, engine = list(self._steps), self._engine
        until = steps[-1].ended if steps and engine.busy else time.monotonic()
        if not (steps := [step for step in steps if step.ended > until - RECENT_SECONDS]):
            return Throughput()
        _, seconds, idle, read, tokens = map(sum, zip(*steps, strict=True))
        span = steps[-1].ended - steps[0].ended + steps[0].seconds
        gpu = engine.runner.plan.gpu
        if read and (gpu or idle > WAITING_SHARE * seconds):
            limit = "bus" if gpu and not gpu.from_disk else "drive"
        elif tokens <= len(steps) or seconds < PASSES * len(steps) * engine.step_time.pass_seconds:
            limit = "memory"
        else:
            limit = "compute"
        return Throughput(tokens / span, read / span, limit)

    def _read_bytes(self) -> int:
        store = self._engine.runner.store
        spilled = store.spilled.read_bytes if store.spilled else 0
        return store.weights.read_bytes + store.experts.bytes_read + spilled
