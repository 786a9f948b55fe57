"""Several engines in one thread and one budget. They take steps in turn."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from outsize.engine.engine import Engine, OpenedModel
from outsize.engine.group_member import GroupMember
from outsize.engine.writer import TokenUpdate
from outsize.errors import BudgetError, InputError
from outsize.memory.arena import footprint
from outsize.runtime.loading import load
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.shared_budget import SharedBudget
from outsize.system.sizes import format_size

MAX_MODELS = 64
ModelToOpen = tuple[str, Options]
BeforePlan = Callable[[ModelPlanner], None]


class EngineGroup:
    """Busy models get equal time. Their weights get equal shares of the pool, and a quiet model's
    share falls by halves. KV pages go to sequences in order of turn, whatever their model."""

    def __init__(self, first: Engine, budget: SharedBudget | None = None) -> None:
        if budget is None:
            (budget := SharedBudget()).divide(first.planner, [])
        budget.begin(first.planner, first.runner)
        self.budget, self.pool = budget, budget.pool
        # It is replaced and never changed, so that any thread may go through it.
        self.members: dict[Engine, GroupMember] = {}
        self._seconds = 0.0  # What the model that stepped last had had before.
        self._enrol(first)

    @classmethod
    def open(
        cls,
        models: Sequence[ModelToOpen],
        open_first: Callable[[BeforePlan], Engine] | None = None,
    ) -> Self:
        """Only the first model's weights are read now. `open_first` may open it in its own way."""
        budget, others = SharedBudget(), list[OpenedModel]()
        _check_count(len(models))

        def before_plan(first: ModelPlanner) -> None:
            others.extend(OpenedModel.of(ModelPlanner.open(*x), grammars=True) for x in models[1:])
            budget.divide(first, [each.planner for each in others])

        if open_first:
            group = cls(open_first(before_plan), budget)
        else:
            group = cls(Engine.open(*models[0], grammars=True, before_plan=before_plan), budget)
        try:
            for each in others:
                budget.assign(each.planner)
                group.load(each)
        except BaseException:
            group.close()
            raise
        return group

    @property
    def busy(self) -> bool:
        return any(engine.busy for engine in self.members)

    def next_engine(self) -> Engine:
        """The busy one whose turn it is, with room made for its step."""
        busy = [each for each in self.members.values() if each.engine.busy]
        for each in busy:  # Time that it spent idle is not owed to it.
            each.seconds = max(each.seconds, self._seconds)
        chosen = next(x for x in sorted(busy, key=lambda x: x.seconds) if self._make_way(x))
        chosen.engine.step_time.has_rivals, self._seconds = len(busy) > 1, chosen.seconds
        return chosen.engine

    def step(self, engine: Engine) -> list[TokenUpdate]:
        """Follows `next_engine`."""
        member, started = self.members[engine], time.monotonic()
        with member.steps.timing():
            updates = engine.step()
        member.used_at = time.monotonic()
        member.seconds += member.used_at - started
        return updates

    def take(self, size: int) -> None:
        """Takes memory out of the pool, as for opening a model. `budget.give_back` returns it."""
        self.pool.capacity -= size
        try:
            self.fit()
        except BudgetError:
            self.pool.capacity += size
            raise

    def vacate(self, size: int) -> None:
        """Frees so much of the pool, or all of it, until the next step."""
        for each in self._in_pool():
            if self.pool.spare([]) < size:
                while each.engine.scheduler.running:
                    each.preempt_last()
                each.shed()
        self.pool.capacity -= (size := min(size, self.pool.spare([])))
        self.pool.settle([])
        self.pool.capacity += size

    def fit(self) -> None:
        """Follows a fall in the pool's capacity, and hands memory back at once. It refuses one that
        would leave a model without room for its context."""
        in_pool = self._in_pool()
        for each in in_pool:
            if lacking := each.lacking_for_context:
                raise BudgetError(
                    f"{each.engine.planner.files.source.name} would be {format_size(lacking)} "
                    "short of the memory for its context. Remove a model, or start the server with "
                    "more --ram or a lower --max-model-len."
                )
        if not in_pool and self.pool.capacity < 0:
            raise BudgetError("No RAM is left for another model. Start the server with both.")
        if in_pool:
            self._make_way(in_pool[0], at_once=True)
        self.pool.settle([])

    def load(self, opened: OpenedModel) -> Engine:
        """For a model that is prepared, and has been assigned its share."""
        _check_count(len(self.members) + 1)
        engine = Engine(load(opened.planner, pool=self.pool), opened)
        self._enrol(engine)
        return engine

    def remove(self, engine: Engine) -> None:
        """Its requests must have ended."""
        self.members = {own: each for own, each in self.members.items() if own is not engine}
        engine.claim_room = lambda: None
        engine.close()
        self.budget.release(engine.planner)
        self.pool.is_shared = len(self._in_pool()) > 1

    def make_adapter_room(self, engine: Engine, size: int) -> None:
        """For one that the plan did not know. Adapters take memory only while they are in it."""
        adapters, size = engine.runner.store.adapters, footprint(size)
        if size <= (before := adapters.limit):
            return
        if not self.members[engine].in_pool:
            raise BudgetError(
                f"The adapter takes {format_size(size)}, and the GPU has {format_size(before)} for "
                "adapters. Start the server with it in --lora."
            )
        for limit in before + 2 * size, size:
            adapters.limit = limit
            if not self.members[engine].lacking_for_context:
                return
        try:
            self.fit()
        finally:
            adapters.limit = before

    def warm(self, engine: Engine) -> None:
        """Starts to bring a model's weights back."""
        if engine in self.members and not engine.busy:
            engine.settle()

    def unload(self, engine: Engine) -> None:
        """Hands back the memory of a model that is idle, as if others had wanted it."""
        if (member := self.members.get(engine)) and member.in_pool and not engine.busy:
            member.used_at = -math.inf
            member.shed()
            for cache in engine.runner.caches:
                self.pool.invalidate(cache)

    def close(self) -> None:
        for engine in reversed(list(self.members)):
            self.remove(engine)

    def _enrol(self, engine: Engine) -> None:
        member = GroupMember(engine, self.pool, self.budget.trainer_bytes)
        self.members = {**self.members, engine: member}
        self.pool.is_shared = len(self._in_pool()) > 1
        engine.claim_room = partial(self._claim_room, member)

    def _claim_room(self, member: GroupMember) -> None:
        self._make_way(member, at_once=True)
        member.used_at = time.monotonic()

    def _in_pool(self) -> list[GroupMember]:
        return [each for each in self.members.values() if each.in_pool]

    def _make_way(self, member: GroupMember, at_once: bool = False) -> bool:
        """Has the others give up what its next step needs. Unless that is needed `at_once`, it
        waits where an earlier request of theirs is in the way."""
        if not member.in_pool:
            return True
        others = sorted((x for x in self._in_pool() if x is not member), key=lambda x: x.used_at)
        for cache in member.engine.runner.caches:  # A draft that it has put aside has no claim.
            self.pool.weigh(cache, 0)
        if not (others or member.deficit > 0):
            return member.leave(0)
        for each in others:
            for cache in (runner := each.engine.runner).caches:
                self.pool.weigh(cache, each.weight * (cache in runner.store.in_use))
            if self.pool.shortfall(member.engine.runner.store.in_use) > 0:
                each.shed(each.weight)

        def held() -> int:
            return sum(each.held_bytes for each in others)

        def fits() -> bool:
            """With nothing else in the pool, its plan and `fit` promise that it does."""
            return (not held() or member.has_room(held())) and member.leave(held())

        for each in others:
            if held() and (member.is_crowded(held()) or not fits()):
                each.shed()
        while not fits():
            running = [each for each in (*others, member) if each.engine.scheduler.running]
            last = max(running, key=lambda each: each.engine.scheduler.running[-1].turn)
            first, victim = member.first, last.engine.scheduler.running[-1]
            is_earlier = last is not member and first and victim.turn < first.turn
            if is_earlier and not at_once:
                return False
            if victim is first and running != [member] and not at_once:
                return False
            last.preempt_last()
            if last is not member:
                last.shed()
        return True


def _check_count(models: int) -> None:
    if models > MAX_MODELS:
        raise InputError(f"A server may have up to {MAX_MODELS} models. Remove one.")
