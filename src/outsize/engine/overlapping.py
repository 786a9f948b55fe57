"""Steps that are under way while others run: on other ranks, or in the CPU's lane."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from outsize.engine.model_input import ModelInput
from outsize.engine.request import Request
from outsize.engine.scheduler import ScheduledTokens
from outsize.engine.speculation import Speculator
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.runtime.backends import Scores
from outsize.runtime.runner import Runner


class PipelineStepper(Stepper):
    """Keeps a step in flight for each rank, with different sequences in each."""

    def __init__(self, runner: Runner, writer: ReplyWriter, speculation: bool) -> None:
        super().__init__(runner, writer, speculation)
        # Each with what waits for its scores, and the time of its start.
        self._flights: deque[tuple[ModelInput, Callable[[], Scores], float]] = deque()

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._flights)

    def reset(self, keep_memory: bool = False) -> None:
        self._flights.clear()
        super().reset(keep_memory)

    def advance(self, speculator: Speculator | None) -> list[TokenUpdate]:
        work = self._schedule()
        if self._flights or self._leaves_more(work):
            return self._relay(work)
        return self._run(work, speculator)

    def _leaves_more(self, work: list[ScheduledTokens]) -> bool:
        """Whether another step could start before this one is over."""
        whole = sum(end == len(seq.tokens) for seq, _, end in work)
        return bool(work) and whole < len(self.scheduler.running)

    def _relay(self, work: list[ScheduledTokens]) -> list[TokenUpdate]:
        """Starts a step for each rank that has none, and takes in the oldest."""
        while work:
            self._launch(work)
            work = self._schedule() if len(self._flights) < self.runner.depth else []
        step, finish, started = self._flights.popleft()
        self.scheduler.busy -= {item.seq for item in step.work}
        updates, _ = self._take_in(step, finish())
        self.step_time.observe(step.spans, time.perf_counter() - started, 0)
        return updates

    def _launch(self, work: list[ScheduledTokens]) -> None:
        self._name_phase(work)
        step = ModelInput(work, {})
        self._make_room(len(step.batch), len(step.rows))
        started, scored, awaited = time.perf_counter(), {seq for seq, *_ in step.scored}, []
        finish = self.runner.start(step.batch, step.rows, step.draws() if self._on_gpu else ())
        for item in work:
            if item.seq in scored or item.end == len(item.seq.tokens):
                awaited.append(item)
                self.scheduler.busy.add(item.seq)
            else:  # No scores come back for this chunk of a prompt, so its next need not wait.
                item.seq.computed = item.end
        step.work = awaited
        self._flights.append((step, finish, started))


class _LaneStep(NamedTuple):
    step: ModelInput
    scores: Future[Scores]


class LaneStepper(Stepper):
    """Gives the sequences whose pages are in RAM steps of their own, beside the GPU's."""

    _aside: _LaneStep | None = None

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._aside)

    def cancel(self, *requests: Request) -> None:
        if self._aside and any(seq.request in requests for seq, *_ in self._aside.step.work):
            wait([self._aside.scores])  # It is still using their memory.
        super().cancel(*requests)

    def reset(self, keep_memory: bool = False) -> None:
        if self._aside:
            wait([self._aside.scores])
        self._aside = None
        super().reset(keep_memory)

    def advance(self, speculator: Speculator | None) -> list[TokenUpdate]:
        updates = []
        if (aside := self._aside) and aside.scores.done():
            self._aside, self.scheduler.host_is_busy = None, False
            updates += self._take_in(aside.step, aside.scores.result())[0]
        work = self._schedule()
        if on_host := [item for item in work if item.seq.on_host]:
            step = ModelInput(on_host, {})
            self._aside = _LaneStep(
                step, self.runner.run_aside(step.batch, step.rows, step.draws())
            )
            work, self.scheduler.host_is_busy = work[: -len(on_host)], True
        if work:
            return updates + self._run(work, speculator)
        if not updates:
            self._await_transfers(*[self._aside.scores] if self._aside else [])
        return updates
