"""Chooses each step's tokens: one for every stream, and then as much prefill as time allows."""

from bisect import insort
from collections import Counter, defaultdict
from operator import attrgetter
from typing import NamedTuple

from outsize.engine.fair_share import RequestGroup
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import SequenceState
from outsize.engine.step_time import QUIET_FACTOR, StepTimeModel
from outsize.memory.adapters import AdapterPool
from outsize.planning.cluster import micro_batch

# Under a latency target, this many prompts may be part-read, so a short one can pass a long one.
OPEN_PROMPTS = 8
_turn = attrgetter("turn")


class ScheduledTokens(NamedTuple):
    seq: SequenceState
    start: int
    end: int


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        adapters: AdapterPool | None,
        step_time: StepTimeModel,
        step_tokens: int,
        far: PrefixCache | None = None,
        lane_tokens: int = 0,
        depth: int = 1,
    ) -> None:
        """Beside a GPU, choices that `cache` has no room for may go to the `far` one, and come back
        when it has. With `lane_tokens`, those have steps of their own, of that size. Streams are
        spread over as many steps as may be under way at once, which is `depth`."""
        self._lane_tokens, self._depth = lane_tokens, depth
        self.busy: set[SequenceState] = set()  # They await the scores of such a step.
        self.cache, self._caches = cache, [cache, *([far] if far else [])]
        self.far_is_busy = False  # Those are left alone while their step is under way.
        self.step_time = step_time
        self.step_tokens = step_tokens
        self.waiting: list[SequenceState] = []  # Both are in order of turn.
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._adapters = adapters
        self._steps = 0

    def add(self, seq: SequenceState) -> None:
        insort(self.waiting, seq, key=_turn)

    def cache_of(self, seq: SequenceState) -> PrefixCache:
        return self._caches[seq.far]

    def write_behind(self) -> None:
        for cache in self._caches:
            cache.write_behind()

    def schedule(self) -> list[ScheduledTokens]:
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
        work = [self._take(seq, 1) for seq in streams[:most]]
        if len(work) == len(self.running) and not self.waiting:
            return work
        far_room = (self._lane_tokens or self.step_tokens) - sum(c.far for c in streams)
        tokens, passed, prompted = len(work), set(decoding), set[RequestGroup]()
        seconds = self.step_time.allowance(
            sum(self.step_time.cost(start, end) for _, start, end in work)
        )
        while tokens < self.step_tokens and (seq := self._next_prompt(passed, not crowded)):
            most = min(self.cache_of(seq).longest_chunk(seq), self.step_tokens - tokens)
            most = min(most, far_room) if seq.far else most
            if seq.unscored and self.step_time.target:
                most = min(most, seq.request.group.scored_in(seconds))
            count = self.step_time.chunk(seq.computed, most, seconds, tokens)
            if tokens <= len(streams):  # Prefill never stops altogether.
                count = max(count, min(most, 1))
            if count:
                work.append(self._take(seq, count))
            far_room -= count * seq.far
            if count < seq.left and not (seq.far and self._lane_tokens):
                break
            passed.add(seq)
            seconds -= self.step_time.cost(seq.computed, seq.computed + count)
            # One sample is small beside a prompt's work, but a group's many need not be.
            seconds -= (group := seq.request.group).sample_seconds * (group in prompted)
            prompted.add(group)
            tokens += count
        return work

    def drop_finished(self, also_waiting: bool = False) -> None:
        for seq in self.running:
            if seq.output.finished():
                self._release(seq)
        self.running = [seq for seq in self.running if not seq.output.finished()]
        if also_waiting:
            self.waiting = [seq for seq in self.waiting if not seq.output.finished()]

    def _fair_share(self, streams: list[SequenceState]) -> list[SequenceState]:
        """Those that get a token in this step. A group's streams take turns if together they would
        take longer than the latency target."""
        groups = {seq.request.group for seq in streams}
        if not self.step_time.target or len(groups) == len(streams):
            return streams
        limit = self.step_time.reachable_target * (QUIET_FACTOR if len(groups) == 1 else 1)
        spent, chosen = defaultdict[RequestGroup, float](float), set()
        for seq in sorted(streams, key=lambda seq: len(seq.output.token_ids)):
            if spent[group := seq.request.group] < limit:
                spent[group] += self.step_time.cost(seq.computed, len(seq.tokens))
                spent[group] += group.sample_seconds
                chosen.add(seq)
        return [seq for seq in streams if seq in chosen]

    def _at_hand(self) -> list[SequenceState]:
        if self.far_is_busy or self.busy:
            return [seq for seq in self.running if not self._is_busy(seq)]
        return self.running

    def _is_busy(self, seq: SequenceState) -> bool:
        return seq in self.busy or (seq.far and self.far_is_busy)

    def _take(self, seq: SequenceState, count: int) -> ScheduledTokens:
        self.cache_of(seq).begin_step(seq, seq.computed + count)
        return ScheduledTokens(seq, seq.computed, seq.computed + count)

    def _grow(self) -> bool | None:
        """Gives each sequence room for its newest token, and says whether any had to leave. None
        means that one has to, once its step is over."""
        before, place = self.preemptions, 0
        while place < len(self.running):
            cache = self.cache_of(seq := self.running[place])
            cache.absorb(seq)
            if self._is_busy(seq) or cache.grow(seq):
                place += 1
                continue
            if (last := next(c for c in reversed(self.running) if c.far == seq.far)) in self.busy:
                return None
            self._preempt(last)
        return self.preemptions > before

    def _bring_near(self) -> None:
        for seq in self._at_hand():
            if seq.far and seq.output.token_ids and seq.left == 1:
                if not self.cache.adopt(seq, self.cache_of(seq)):
                    return
                seq.far = False

    def _yield_to_priority(self) -> None:
        while self.waiting and self.running:
            first, last = self.waiting[0], self.running[-1]
            outranks = first.request.priority < last.request.priority and first.turn < last.turn
            if not outranks or self._find_room(first) or self._is_busy(last):
                break
            self._preempt(last)

    def _next_prompt(self, passed: set[SequenceState], may_admit: bool) -> SequenceState | None:
        """Every other step is for the first in turn, so nothing starves behind short prompts."""
        prompts = [seq for seq in self._at_hand() if seq not in passed]
        ready = [seq for seq in prompts if seq.ready]
        opened = Counter(seq.request.group for seq in prompts)
        while may_admit and len(prompts) < OPEN_PROMPTS and (self.step_time.target or not ready):
            full = {group for group, count in opened.items() if count >= OPEN_PROMPTS // 2}
            if (seq := self._admit(full if self.step_time.target else set())) is None:
                break
            prompts.append(seq)
            opened[seq.request.group] += 1
            ready += [seq] * seq.ready
        if self.step_time.target and self._steps % 2:
            return min(
                ready,
                key=lambda c: (c.request.priority, opened[c.request.group] > 1, c.left),
                default=None,
            )
        return min(ready, key=_turn, default=None)

    def _find_room(self, seq: SequenceState) -> bool:
        """Also chooses its cache."""
        adapter = seq.request.adapter
        if len(self.running) >= self.step_tokens or (
            adapter and self._adapters and not self._adapters.has_room(adapter)
        ):
            return False
        seq.far = len(self._caches) > 1 and not self.cache.has_room(seq)
        if seq.far and self._lane_tokens:
            # Its step takes a pass over the weights from the GPU, so it must give more tokens.
            far = sum(each.far for each in self.running)
            pays = far + len(self.waiting) > len(self.running) - far
            if self.far_is_busy or far >= self._lane_tokens or not pays:
                return False
        return self.cache_of(seq).has_room(seq)

    def _admit(self, full: set[RequestGroup]) -> SequenceState | None:
        """Passes over only those that wait for another sequence's work, or whose group has its
        share of the open prompts."""
        following = None
        for place, seq in enumerate(self.waiting):
            if (
                seq.request is following
                or seq.request.group in full
                or seq.awaits_scores
                or any(cache.is_promised(seq) for cache in self._caches)
            ):
                following = seq.request
                continue
            if not self._find_room(seq):
                break
            insort(self.running, self.waiting.pop(place), key=_turn)
            if seq.request.adapter and self._adapters:
                seq.adapter_arrival = self._adapters.hold(seq.request.adapter)
            self.cache_of(seq).admit(seq, self.step_time.token_seconds)
            return seq
        return None

    def _preempt(self, seq: SequenceState) -> None:
        """It keeps its tokens. By its turn, its pages are in memory, on disk or recomputed."""
        self.running.remove(seq)
        self._release(seq)
        seq.preempted = True
        self.add(seq)
        self.preemptions += 1

    def _release(self, seq: SequenceState) -> None:
        self.cache_of(seq).release(seq)
        if seq.request.adapter and self._adapters:
            self._adapters.release(seq.request.adapter)
