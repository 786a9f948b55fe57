"""Chooses each step's tokens: one for every stream, and then as much prefill as time allows."""

from bisect import insort
from operator import attrgetter
from typing import NamedTuple

from outsize.engine.pace import Pace
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import Choice
from outsize.memory.adapters import AdapterPool

# Under a latency target, this many prompts may be part-read, so a short one can pass a long one.
OPEN_PROMPTS = 8
_turn = attrgetter("turn")


class Work(NamedTuple):
    choice: Choice
    start: int
    end: int


class Scheduler:
    def __init__(
        self, cache: PrefixCache, adapters: AdapterPool, pace: Pace, step_tokens: int
    ) -> None:
        self.cache = cache
        self.pace = pace
        self.step_tokens = step_tokens
        self.waiting: list[Choice] = []  # Both are in order of turn.
        self.running: list[Choice] = []
        self.preemptions = 0
        self._adapters = adapters
        self._steps = 0

    def add(self, choice: Choice) -> None:
        insort(self.waiting, choice, key=_turn)

    def schedule(self) -> list[Work]:
        self._steps += 1
        if self.waiting or self.cache.free_pages < len(self.running):
            for running in self.running:
                self.cache.trim(running)
        crowded = self._grow()
        if not crowded:
            self._yield_to_priority()
        streams = [c for c in self.running if c.output.token_ids and c.left == 1 and c.ready]
        work = [self._take(choice, 1) for choice in streams[: self.step_tokens]]
        tokens, passed = len(work), set(streams)
        seconds = self.pace.allowance(sum(self.pace.cost(start, end) for _, start, end in work))
        while tokens < self.step_tokens and (choice := self._next_prompt(passed, not crowded)):
            most = min(choice.left, self.step_tokens - tokens)
            count = self.pace.chunk(choice.computed, most, seconds, tokens)
            if tokens <= len(streams):  # Prefill never stops altogether.
                count = max(count, 1)
            if count:
                work.append(self._take(choice, count))
            if count < choice.left:
                break
            passed.add(choice)
            seconds -= self.pace.cost(choice.computed, choice.computed + count)
            tokens += count
        return work

    def drop_finished(self, also_waiting: bool = False) -> None:
        for choice in self.running:
            if choice.output.finished():
                self._release(choice)
        self.running = [choice for choice in self.running if not choice.output.finished()]
        if also_waiting:
            self.waiting = [choice for choice in self.waiting if not choice.output.finished()]

    def _take(self, choice: Choice, count: int) -> Work:
        self.cache.publish(choice, choice.computed + count)
        return Work(choice, choice.computed, choice.computed + count)

    def _grow(self) -> bool:
        """Gives each choice room for its newest token, and says whether any had to leave."""
        before, place = self.preemptions, 0
        while place < len(self.running):
            self.cache.absorb(self.running[place])
            if self.cache.grow(self.running[place]):
                place += 1
            else:
                self._preempt_last()
        return self.preemptions > before

    def _yield_to_priority(self) -> None:
        while self.waiting and self.running:
            first, last = self.waiting[0], self.running[-1]
            outranks = first.request.priority < last.request.priority and first.turn < last.turn
            if not outranks or self._has_room(first):
                break
            self._preempt_last()

    def _next_prompt(self, passed: set[Choice], may_admit: bool) -> Choice | None:
        """Every other step is for the first in turn, so nothing starves behind short prompts."""
        prompts = [choice for choice in self.running if choice not in passed]
        ready = [choice for choice in prompts if choice.ready]
        while may_admit and len(prompts) < OPEN_PROMPTS and (self.pace.target or not ready):
            if (choice := self._admit()) is None:
                break
            prompts.append(choice)
            ready += [choice] * choice.ready
        if self.pace.target and self._steps % 2:
            return min(ready, key=lambda c: (c.request.priority, c.left), default=None)
        return min(ready, key=_turn, default=None)

    def _has_room(self, choice: Choice) -> bool:
        adapter = choice.request.adapter
        return (
            len(self.running) < self.step_tokens
            and (adapter is None or self._adapters.has_room(adapter))
            and self.cache.has_room(choice)
        )

    def _admit(self) -> Choice | None:
        """Passes over only those that wait for another choice's work."""
        following = None
        for place, choice in enumerate(self.waiting):
            if (
                choice.request is following
                or choice.awaits_scores
                or self.cache.is_promised(choice)
            ):
                following = choice.request
                continue
            if not self._has_room(choice):
                break
            insort(self.running, self.waiting.pop(place), key=_turn)
            if choice.request.adapter:
                choice.adapter_arrival = self._adapters.hold(choice.request.adapter)
            self.cache.admit(choice, self.pace.token_seconds)
            return choice
        return None

    def _preempt_last(self) -> None:
        """It keeps its tokens. By its turn, its pages are in memory, on disk or recomputed."""
        self._release(choice := self.running.pop())
        choice.preempted = True
        self.add(choice)
        self.preemptions += 1

    def _release(self, choice: Choice) -> None:
        self.cache.release(choice)
        if choice.request.adapter:
            self._adapters.release(choice.request.adapter)
