"""A replica in simulated time: the real scheduler, over the planner's costs."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

from outsize._native import PAGE_TOKENS
from outsize.engine.fair_share import RequestGroup
from outsize.engine.prefix import Prefix
from outsize.engine.request import SequencePages
from outsize.engine.scheduler import Scheduler
from outsize.engine.step_time import StepTimeModel
from outsize.fleet.routing import RoutedRequest
from outsize.measuring.load import RequestTiming
from outsize.planning.demand import StepShape
from outsize.planning.forecast import Timing
from outsize.planning.plan import Plan

Spans = Sequence[tuple[int, int]]


class StepCosts:
    """The time of a step of any sequences. The planner times batches of equal ones, so a mixed step
    is their matmuls together, and then what each part's context adds."""

    def __init__(self, plan: Plan, timing: Timing) -> None:
        self.plan, self.pages_for = plan, cache(plan.kv_groups.pages_for)
        self._seconds = cache(lambda *shape: sum(timing(StepShape(*shape)).values()))

    def of(self, spans: Spans, later: int = 0) -> tuple[float, float]:
        """The seconds, and those of them for contexts, once each has `later` more tokens."""
        streams = [start for start, end in spans if end - start == 1]
        parts = [(1, end - start, start) for start, end in spans if end - start > 1]
        parts += [(len(streams), 1, sum(streams) // len(streams) + later)] if streams else ()
        rows, seconds = sum(count * tokens for count, tokens, _ in parts), self._seconds
        attending = sum(
            seconds(n, t, _rounded(context)) - seconds(n, t, 0) for n, t, context in parts
        )
        return seconds(len(spans), rows / len(spans), 0) + attending, attending


def _rounded(context: int) -> int:
    """To within 2%, so that few shapes have to be timed."""
    unit = 1 << max(0, context.bit_length() - 6)
    return (context + unit // 2) // unit * unit


class SimulatedSequence:
    """As much of a sequence, its request and its output as the scheduler reads."""

    ready, on_host, bidirectional, preempted = True, False, False, False
    adapter, priority, images, unscored, forks = None, 0, (), (), ()
    kv = SequencePages()

    def __init__(self, timing: RequestTiming, routed: RoutedRequest) -> None:
        self.timing, self.routed, self.turn = timing, routed, timing.due
        self.tokens, self.token_ids = range(timing.prompt_tokens), range(0)
        self.computed = self.pages = self.capacity = 0
        self.left, self.group = timing.prompt_tokens, RequestGroup()
        self.request = self.output = self

    @property
    def unsaid(self) -> int:
        return self.timing.wanted_tokens - len(self.token_ids)

    def finished(self) -> bool:
        return not self.unsaid

    def advance(self, end: int, steps: int) -> None:
        """Takes in a step up to `end`, and perhaps more of one token each."""
        if end == len(self.tokens):
            self.tokens = range(end + steps)
            self.token_ids = range(len(self.token_ids) + steps)
        self.computed = end + steps - 1
        self.left = len(self.tokens) - self.computed


class _PageCounter:
    """A KVCacheManager for prompts that share nothing."""

    def __init__(self, costs: StepCosts) -> None:
        plan, self._pages_for = costs.plan, costs.pages_for
        self.free_pages = plan.kv_pages + (plan.spill.pages if plan.spill else 0)
        self.free_pages += plan.cpu.kv_pages if plan.cpu else 0
        self.cache = SimpleNamespace(prompt_tokens=Counter())

    def find_room(self, seq: SimulatedSequence, _: float) -> Prefix | None:
        return Prefix() if self._pages_for(len(seq.tokens)) <= self.free_pages else None

    def grow(self, seq: SimulatedSequence, *_: object) -> bool:
        if len(seq.tokens) > seq.capacity:
            capacity = -(-len(seq.tokens) // PAGE_TOKENS) * PAGE_TOKENS
            if (more := self._pages_for(capacity) - seq.pages) > self.free_pages:
                return False
            self.free_pages -= more
            seq.pages, seq.capacity = seq.pages + more, capacity
        return True

    admit = grow

    def release(self, seq: SimulatedSequence) -> None:
        self.free_pages += seq.pages
        seq.pages = seq.capacity = seq.computed = 0
        seq.left = len(seq.tokens)

    def longest_chunk(self, seq: SimulatedSequence) -> int:
        return seq.left

    def update(self, *_: object) -> bool:
        return True

    def should_wait(self, *_: object) -> bool:
        return False

    truncate = begin_step = update


class SimulatedReplica:
    """It takes a run of equal steps at once, while it only decodes. `due` is when that ends."""

    def __init__(self, costs: StepCosts, target_tpot: float) -> None:
        plan, self._costs, self._pages = costs.plan, costs, _PageCounter(costs)
        self.step_time = StepTimeModel(target_tpot, plan.cached_experts < plan.experts)
        for spans in [(0, 1)], [(0, 32)], [(32, 33)]:  # As a server does when it starts.
            self.step_time.observe(spans, *costs.of(spans))
        runner = SimpleNamespace(plan=plan, store=SimpleNamespace(adapters=None), depth=1)
        self.scheduler: Any = Scheduler(cast(Any, runner), self.step_time, cast(Any, [self._pages]))
        self.context, self.due, self.busy_seconds = plan.max_model_len, math.inf, 0.0
        self._began, self._seconds, self._steps = 0.0, 0.0, 0  # Of the run, and of each step in it.

    def add(self, seq: SimulatedSequence, now: float) -> None:
        """A run is cut short after the step that is under way."""
        self.scheduler.add(seq)
        if self.due == math.inf:
            self._begin(now)
        else:
            self._steps = min(self._steps, int((now - self._began) / self._seconds) + 1)
            self.due = self._began + self._steps * self._seconds

    def finish_run(self) -> list[SimulatedSequence]:
        """Begins the next. Gives the sequences that have had their first token or their last."""
        now, changed = self.due, []
        self.busy_seconds += now - self._began
        for seq, _, end in self._work:
            seq.advance(end, self._steps)
            if seq.token_ids and (seq.timing.first is None or seq.finished()):
                changed.append(seq)
        self.scheduler.steps += self._steps - 1
        self.scheduler.drop_finished()
        self._begin(now)
        return changed

    def _begin(self, now: float) -> None:
        self._preemptions = self.scheduler.preemptions
        self._work = work = self.scheduler.schedule()
        if not work and self.scheduler.waiting:  # It has just preempted its only sequence.
            self._work = work = self.scheduler.schedule()
        if not work:
            self.due = math.inf
            return
        spans, self._steps = [(start, end) for _, start, end in work], self._equal_steps()
        self._seconds, attending = self._costs.of(spans, self._steps // 2)
        self.step_time.observe(spans, self._seconds, attending)
        self._began, self.due = now, now + self._steps * self._seconds

    def _equal_steps(self) -> int:
        """How many the scheduler would choose alike: until a stream ends, or pages may run out."""
        streams = [seq for seq, _, _ in self._work if seq.token_ids and seq.left == 1]
        is_crowded = self.scheduler.preemptions > self._preemptions  # Then it admits nobody, once.
        if is_crowded or len(streams) < len(self.scheduler.running):
            return 1
        rows = self._pages.free_pages // (len(streams) * len(self._costs.plan.kv_groups.windows))
        return int(max(1, min(rows * PAGE_TOKENS, *(seq.unsaid for seq in streams))))
