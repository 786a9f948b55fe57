"""Chooses each step's tokens: one for every stream, and then as much prefill as time allows."""

from bisect import insort
from collections import Counter, defaultdict
from operator import attrgetter
from typing import NamedTuple

from outsize.engine.fair_share import RequestGroup
from outsize.engine.pace import QUIET_FACTOR, Pace
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import Choice
from outsize.memory.adapters import AdapterPool
from outsize.planning.cluster import micro_batch

# Under a latency target, this many prompts may be part-read, so a short one can pass a long one.
OPEN_PROMPTS = 8
_turn = attrgetter("turn")


class Work(NamedTuple):
    choice: Choice
    start: int
    end: int


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        adapters: AdapterPool | None,
        pace: Pace,
        step_tokens: int,
        far: PrefixCache | None = None,
        lane_tokens: int = 0,
        depth: int = 1,
    ) -> None:
        """Beside a GPU, choices that `cache` has no room for may go to the `far` one, and come back
        when it has. With `lane_tokens`, those have steps of their own, of that size. Streams are
        spread over as many steps as may be under way at once, which is `depth`."""
        self._lane_tokens, self._depth = lane_tokens, depth
        self.busy: set[Choice] = set()  # They await the scores of such a step.
        self.cache, self._caches = cache, [cache, *([far] if far else [])]
        self.far_is_busy = False  # Those are left alone while their step is under way.
        self.pace = pace
        self.step_tokens = step_tokens
        self.waiting: list[Choice] = []  # Both are in order of turn.
        self.running: list[Choice] = []
        self.preemptions = 0
        self._adapters = adapters
        self._steps = 0

    def add(self, choice: Choice) -> None:
        insort(self.waiting, choice, key=_turn)

    def cache_of(self, choice: Choice) -> PrefixCache:
        return self._caches[choice.far]

    def write_behind(self) -> None:
        for cache in self._caches:
            cache.write_behind()

    def schedule(self) -> list[Work]:
        self._steps += 1
        if self.waiting or self.cache.free_pages < len(self.running):
            for running in self._at_hand():
                self.cache_of(running).trim(running)
        if (crowded := self._grow()) is None:
            return []
        if not crowded:
            self._bring_near()
            self._yield_to_priority()
        decoding = [c for c in self._at_hand() if c.output.token_ids and c.left == 1 and c.ready]
        streams = self._fair_share(decoding)
        most = min(self.step_tokens, micro_batch(len(streams) + len(self.busy), self._depth))
        work = [self._take(choice, 1) for choice in streams[:most]]
        if len(work) == len(self.running) and not self.waiting:
            return work
        far_room = (self._lane_tokens or self.step_tokens) - sum(c.far for c in streams)
        tokens, passed, prompted = len(work), set(decoding), set[RequestGroup]()
        seconds = self.pace.allowance(sum(self.pace.cost(start, end) for _, start, end in work))
        while tokens < self.step_tokens and (choice := self._next_prompt(passed, not crowded)):
            most = min(self.cache_of(choice).longest_chunk(choice), self.step_tokens - tokens)
            most = min(most, far_room) if choice.far else most
            if choice.unscored and self.pace.target:
                most = min(most, choice.request.group.scored_in(seconds))
            count = self.pace.chunk(choice.computed, most, seconds, tokens)
            if tokens <= len(streams):  # Prefill never stops altogether.
                count = max(count, min(most, 1))
            if count:
                work.append(self._take(choice, count))
            far_room -= count * choice.far
            if count < choice.left and not (choice.far and self._lane_tokens):
                break
            passed.add(choice)
            seconds -= self.pace.cost(choice.computed, choice.computed + count)
            # One sample is small beside a prompt's work, but a group's many need not be.
            seconds -= (group := choice.request.group).sample_seconds * (group in prompted)
            prompted.add(group)
            tokens += count
        return work

    def drop_finished(self, also_waiting: bool = False) -> None:
        for choice in self.running:
            if choice.output.finished():
                self._release(choice)
        self.running = [choice for choice in self.running if not choice.output.finished()]
        if also_waiting:
            self.waiting = [choice for choice in self.waiting if not choice.output.finished()]

    def _fair_share(self, streams: list[Choice]) -> list[Choice]:
        """Those that get a token in this step. A group's streams take turns if together they would
        take longer than the latency target."""
        groups = {choice.request.group for choice in streams}
        if not self.pace.target or len(groups) == len(streams):
            return streams
        limit = self.pace.reachable_target * (QUIET_FACTOR if len(groups) == 1 else 1)
        spent, chosen = defaultdict[RequestGroup, float](float), set()
        for choice in sorted(streams, key=lambda choice: len(choice.output.token_ids)):
            if spent[group := choice.request.group] < limit:
                spent[group] += self.pace.cost(choice.computed, len(choice.tokens))
                spent[group] += group.sample_seconds
                chosen.add(choice)
        return [choice for choice in streams if choice in chosen]

    def _at_hand(self) -> list[Choice]:
        if self.far_is_busy or self.busy:
            return [choice for choice in self.running if not self._is_busy(choice)]
        return self.running

    def _is_busy(self, choice: Choice) -> bool:
        return choice in self.busy or (choice.far and self.far_is_busy)

    def _take(self, choice: Choice, count: int) -> Work:
        self.cache_of(choice).begin_step(choice, choice.computed + count)
        return Work(choice, choice.computed, choice.computed + count)

    def _grow(self) -> bool | None:
        """Gives each choice room for its newest token, and says whether any had to leave. None
        means that one has to, once its step is over."""
        before, place = self.preemptions, 0
        while place < len(self.running):
            cache = self.cache_of(choice := self.running[place])
            cache.absorb(choice)
            if self._is_busy(choice) or cache.grow(choice):
                place += 1
                continue
            if (
                last := next(c for c in reversed(self.running) if c.far == choice.far)
            ) in self.busy:
                return None
            self._preempt(last)
        return self.preemptions > before

    def _bring_near(self) -> None:
        for choice in self._at_hand():
            if choice.far and choice.output.token_ids and choice.left == 1:
                if not self.cache.adopt(choice, self.cache_of(choice)):
                    return
                choice.far = False

    def _yield_to_priority(self) -> None:
        while self.waiting and self.running:
            first, last = self.waiting[0], self.running[-1]
            outranks = first.request.priority < last.request.priority and first.turn < last.turn
            if not outranks or self._find_room(first) or self._is_busy(last):
                break
            self._preempt(last)

    def _next_prompt(self, passed: set[Choice], may_admit: bool) -> Choice | None:
        """Every other step is for the first in turn, so nothing starves behind short prompts."""
        prompts = [choice for choice in self._at_hand() if choice not in passed]
        ready = [choice for choice in prompts if choice.ready]
        opened = Counter(choice.request.group for choice in prompts)
        while may_admit and len(prompts) < OPEN_PROMPTS and (self.pace.target or not ready):
            full = {group for group, count in opened.items() if count >= OPEN_PROMPTS // 2}
            if (choice := self._admit(full if self.pace.target else set())) is None:
                break
            prompts.append(choice)
            opened[choice.request.group] += 1
            ready += [choice] * choice.ready
        if self.pace.target and self._steps % 2:
            return min(
                ready,
                key=lambda c: (c.request.priority, opened[c.request.group] > 1, c.left),
                default=None,
            )
        return min(ready, key=_turn, default=None)

    def _find_room(self, choice: Choice) -> bool:
        """Also chooses its cache."""
        adapter = choice.request.adapter
        if len(self.running) >= self.step_tokens or (
            adapter and self._adapters and not self._adapters.has_room(adapter)
        ):
            return False
        choice.far = len(self._caches) > 1 and not self.cache.has_room(choice)
        if choice.far and self._lane_tokens:
            # Its step takes a pass over the weights from the GPU, so it must give more tokens.
            far = sum(each.far for each in self.running)
            pays = far + len(self.waiting) > len(self.running) - far
            if self.far_is_busy or far >= self._lane_tokens or not pays:
                return False
        return self.cache_of(choice).has_room(choice)

    def _admit(self, full: set[RequestGroup]) -> Choice | None:
        """Passes over only those that wait for another choice's work, or whose group has its share
        of the open prompts."""
        following = None
        for place, choice in enumerate(self.waiting):
            if (
                choice.request is following
                or choice.request.group in full
                or choice.awaits_scores
                or any(cache.is_promised(choice) for cache in self._caches)
            ):
                following = choice.request
                continue
            if not self._find_room(choice):
                break
            insort(self.running, self.waiting.pop(place), key=_turn)
            if choice.request.adapter and self._adapters:
                choice.adapter_arrival = self._adapters.hold(choice.request.adapter)
            self.cache_of(choice).admit(choice, self.pace.token_seconds)
            return choice
        return None

    def _preempt(self, choice: Choice) -> None:
        """It keeps its tokens. By its turn, its pages are in memory, on disk or recomputed."""
        self.running.remove(choice)
        self._release(choice)
        choice.preempted = True
        self.add(choice)
        self.preemptions += 1

    def _release(self, choice: Choice) -> None:
        self.cache_of(choice).release(choice)
        if choice.request.adapter and self._adapters:
            self._adapters.release(choice.request.adapter)
