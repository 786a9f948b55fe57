"""Steps that are under way while others run: on other ranks, or in the CPU's lane."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from outsize.engine.assembly import Wanted, assemble, draws
from outsize.engine.request import Request
from outsize.engine.scheduler import ScheduledTokens
from outsize.engine.speculation import Speculator
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.runtime.backends import Scores
from outsize.runtime.runner import Runner


class _Flight(NamedTuple):
    work: list[ScheduledTokens]  # Without the chunks of prompts that no scores come back for.
    wanted: Wanted
    finish: Callable[[], Scores]
    spans: list[tuple[int, int]]
    started: float


class PipelineStepper(Stepper):
    """Keeps a step in flight for each rank, with different sequences in each."""

    def __init__(self, runner: Runner, writer: ReplyWriter, speculation: bool) -> None:
        super().__init__(runner, writer, speculation)
        self._flights: deque[_Flight] = deque()

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._flights)

    def reset(self) -> None:
        self._flights.clear()
        super().reset()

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
        flight = self._flights.popleft()
        self.scheduler.busy -= {item.seq for item in flight.work}
        updates, _ = self._take_in(flight.work, flight.wanted, flight.finish(), {})
        self.scheduler.step_time.observe(flight.spans, time.perf_counter() - flight.started, 0)
        return updates

    def _launch(self, work: list[ScheduledTokens]) -> None:
        self._name_phase(work)
        batch, wanted, rows = assemble(work, {})
        self._make_room(len(batch), len(rows))
        started, scored, awaited = time.perf_counter(), {seq for seq, *_ in wanted}, []
        finish = self.runner.start(batch, rows, self._draws(wanted))
        for item in work:
            if item.seq in scored or item.end == len(item.seq.tokens):
                awaited.append(item)
                self.scheduler.busy.add(item.seq)
            else:
                item.seq.computed = item.end
        spans = [(start, end) for _, start, end in work]
        self._flights.append(_Flight(awaited, wanted, finish, spans, started))


class _Aside(NamedTuple):
    work: list[ScheduledTokens]
    wanted: Wanted
    scores: Future[Scores]


class LaneStepper(Stepper):
    """Gives the sequences whose pages are in RAM steps of their own, beside the GPU's."""

    _aside: _Aside | None = None

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._aside)

    def cancel(self, *requests: Request) -> None:
        if self._aside and any(seq.request in requests for seq, *_ in self._aside.work):
            wait([self._aside.scores])  # It is still using their memory.
        super().cancel(*requests)

    def reset(self) -> None:
        if self._aside:
            wait([self._aside.scores])
        self._aside = None
        super().reset()

    def advance(self, speculator: Speculator | None) -> list[TokenUpdate]:
        updates = []
        if (aside := self._aside) and aside.scores.done():
            self._aside, self.scheduler.host_is_busy = None, False
            updates += self._take_in(aside.work, aside.wanted, aside.scores.result(), {})[0]
        work = self._schedule()
        if on_host := [item for item in work if item.seq.on_host]:
            batch, wanted, rows = assemble(on_host, {})
            self._aside = _Aside(on_host, wanted, self.runner.run_aside(batch, rows, draws(wanted)))
            work, self.scheduler.host_is_busy = work[: -len(on_host)], True
        if work:
            return updates + self._run(work, speculator)
        if not updates:
            self._await_transfers(*[self._aside.scores] if self._aside else [])
        return updates
