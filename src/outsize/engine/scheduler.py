"""Chooses each step's tokens: one for each decoding sequence, then what prefill time allows."""

import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from outsize._native import PAGE_TOKENS
from outsize.engine.fair_share import RequestGroup
from outsize.engine.kv_cache_manager import KVCacheManager
from outsize.engine.prefix import Prefix
from outsize.engine.request import SequenceState
from outsize.engine.step_time import QUIET_FACTOR, StepTimeModel
from outsize.planning.cluster import micro_batch
from outsize.runtime.runner import Runner

# Under a latency target, this many prompts may be part-read, so a short one can pass a long one.
OPEN_PROMPTS = 8
_turn = attrgetter("turn")


class ScheduledTokens(NamedTuple):
    """A sequence's positions in a step."""

    seq: SequenceState
    start: int
    end: int


class Scheduler:
    """The waiting and running sequences, and the choice of each step's work.

    Beside a GPU there may be a second store, on the host. Sequences that the first has no room for
    go there, and come back when it has. If the runner has a lane, those have steps of their
    own. Streams are spread over as many steps as the runner may have under way at once.
    """

    def __init__(
        self, runner: Runner, step_time: StepTimeModel, managers: Sequence[KVCacheManager] = ()
    ) -> None:
        self._lane_tokens = runner.plan.cpu.lane_tokens if runner.plan.cpu else 0
        self._adapters, self._depth = runner.store.adapters, runner.depth
        self._managers = managers or [KVCacheManager(store) for store in runner.kv_stores]
        self.cache = self._managers[0].cache
        self._managers[-1].cache.prompt_tokens = self.cache.prompt_tokens
        self.busy: set[SequenceState] = set()  # They await the scores of a step that is under way.
        self.host_is_busy = False  # Whether the lane's step is.
        self.step_time, self.step_tokens = step_time, runner.plan.step_tokens
        self.waiting: list[SequenceState] = []  # Both are in order of turn.
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self.steps = 0
        self._kept_tokens = 0  # Of the next step, for an image that found no room beside streams.

    @property
    def sequences(self) -> list[SequenceState]:
        """All that are running or waiting, also for a fork."""
        return [each for seq in (*self.running, *self.waiting) for each in (seq, *seq.forks)]

    def add(self, *sequences: SequenceState) -> None:
        """Of each request, the first sequence computes the prompt, and the others fork from it.
        One that was begun on another replica goes on as if it had been preempted."""
        for seq in sequences:
            if seq.preempted and not seq.output.finished():
                insort(self.waiting, seq, key=_turn)
        fresh = (seq for seq in sequences if not seq.preempted)
        for _, (first, *others) in groupby(fresh, attrgetter("request")):
            first.forks = others
            insort(self.waiting, first, key=_turn)

    def manager_of(self, seq: SequenceState) -> KVCacheManager:
        return self._managers[seq.on_host]

    def sampling(self, seq: SequenceState, position: int) -> Iterator[SequenceState]:
        """The sequences that take in the logits after a position: at the end of a prompt, its forks
        too. Those that a latency target leaves no time for compute that last token again."""
        yield seq
        if seq.forks and position == seq.prompt_length - 1:
            for count, fork in enumerate(seq.forks, 1):
                if count * seq.request.group.sample_seconds > (self.step_time.target or math.inf):
                    return
                yield fork

    def preempt_last(self) -> bool:
        """Unless its step is under way."""
        if is_free := not self._is_busy(self.running[-1]):
            self._preempt(self.running[-1])
        return is_free

    def write_behind(self) -> None:
        self._managers[0].store.flush(only_if_due=self.cache.in_use)

    def schedule(self) -> list[ScheduledTokens]:
        self.steps += 1
        if self.waiting or self._managers[0].free_pages < len(self.running):
            for running in self._available():
                self.manager_of(running).truncate(running)
        if (crowded := self._grow()) is None:
            return []
        if not crowded:
            self._move_to_device()
            self._yield_to_priority()
        decoding = [
            seq for seq in self._available() if seq.output.token_ids and seq.left == 1 and seq.ready
        ]
        streams = self._fair_share(decoding)
        room, self._kept_tokens = self.step_tokens - self._kept_tokens, 0
        most = min(room, micro_batch(len(streams) + len(self.busy), self._depth))
        work = [self._take(seq, 1) for seq in streams[:most]]
        if len(work) == len(self.running) and not self.waiting:
            return work
        host_room = (self._lane_tokens or self.step_tokens) - sum(seq.on_host for seq in streams)
        tokens, passed, prompted = len(work), set(decoding), set[RequestGroup]()
        seconds = self.step_time.allowance(
            sum(self.step_time.cost(start, end) for _, start, end in work)
        )
        while tokens < self.step_tokens and (seq := self._next_prompt(passed, not crowded)):
            most = min(self.manager_of(seq).longest_chunk(seq), self.step_tokens - tokens)
            most = min(most, host_room) if seq.on_host else most
            if seq.unscored and seconds < math.inf:
                most = min(most, seq.request.group.scored_in(seconds))
            count = self.step_time.chunk(seq.computed, most, seconds, tokens)
            if tokens <= len(streams):  # Prefill never stops altogether.
                count = max(count, min(most, 1))
            if seq.request.bidirectional and count < seq.left:
                count = seq.left * (not tokens)
            if count and seq.request.images:
                count = self._with_images(seq, count, tokens, is_first=tokens <= len(streams))
            if count:
                work.append(self._take(seq, count))
            host_room -= count * seq.on_host
            if count < seq.left and not (seq.on_host and self._lane_tokens):
                break
            passed.add(seq)
            seconds -= self.step_time.cost(seq.computed, seq.computed + count)
            # One sample is small beside a prompt's work, but a group's many need not be.
            seconds -= (group := seq.request.group).sample_seconds * (group in prompted)
            prompted.add(group)
            tokens += count
        return work

    def drop_finished(self, also_waiting: bool = False) -> None:
        """Follows each step. It also queues the forks of the prompts that the step finished."""
        for seq in self.running:
            if seq.kv.stepped and not self._is_busy(seq):
                self.manager_of(seq).update(seq)
            if seq.forks and seq.output.token_ids:
                self._queue_forks(seq)
            if seq.output.finished():
                self._release(seq)
        self.running = [seq for seq in self.running if not seq.output.finished()]
        if also_waiting:
            self.waiting = [seq for seq in self.waiting if not seq.output.finished()]

    def _with_images(self, seq: SequenceState, count: int, tokens: int, is_first: bool) -> int:
        """A chunk ends before an image whose rows are missing, and never among tokens that see one
        another. So a step's first chunk may be longer than its time allows."""
        count = min(count, seq.embedded)
        if not (span := seq.span_at(seq.computed + count)):
            return count
        if span.start > seq.computed or not is_first:
            return max(0, span.start - seq.computed)
        if tokens + (count := span.stop - seq.computed) > self.step_tokens:
            self._kept_tokens = count
            return 0
        while self.manager_of(seq).longest_chunk(seq) < count:
            if tokens or self.running[-1] is seq or not self.preempt_last():
                return 0
        return count

    def _queue_forks(self, seq: SequenceState) -> None:
        hashes = seq.page_hashes(seq.prompt_length // PAGE_TOKENS)
        for fork in seq.forks:
            if not fork.output.finished():
                fork.hashes = list(hashes)
                insort(self.waiting, fork, key=_turn)
        seq.forks = []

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

    def _available(self) -> list[SequenceState]:
        if self.host_is_busy or self.busy:
            return [seq for seq in self.running if not self._is_busy(seq)]
        return self.running

    def _is_busy(self, seq: SequenceState) -> bool:
        return seq in self.busy or (seq.on_host and self.host_is_busy)

    def _take(self, seq: SequenceState, count: int) -> ScheduledTokens:
        self.manager_of(seq).begin_step(seq, seq.computed + count)
        return ScheduledTokens(seq, seq.computed, seq.computed + count)

    def _grow(self) -> bool | None:
        """Gives each sequence room for its newest token, and says whether any had to leave. None
        means that one has to, once its step is over."""
        before, place = self.preemptions, 0
        while place < len(self.running):
            manager = self.manager_of(seq := self.running[place])
            if not (is_busy := self._is_busy(seq)) and not manager.update(seq):
                self._requeue(seq)
            elif is_busy or manager.grow(seq):
                place += 1
            else:
                last = next(each for each in reversed(self.running) if each.on_host == seq.on_host)
                if last in self.busy:
                    return None
                self._preempt(last)
        return self.preemptions > before

    def _move_to_device(self) -> None:
        for seq in self._available() if len(self._managers) > 1 else ():
            if seq.on_host and seq.output.token_ids and seq.left == 1:
                if not self._managers[0].adopt(seq, self.manager_of(seq)):
                    return
                seq.on_host = False

    def _yield_to_priority(self) -> None:
        while self.waiting and self.running:
            first, last = self.waiting[0], self.running[-1]
            outranks = first.request.priority < last.request.priority and first.turn < last.turn
            if not outranks or self._find_room(first) or self._is_busy(last):
                break
            self._preempt(last)

    def _next_prompt(self, passed: set[SequenceState], may_admit: bool) -> SequenceState | None:
        """Every other step is for the first in turn, so nothing starves behind short prompts."""
        prompts = [seq for seq in self._available() if seq not in passed]
        # Those that another replica is reading must not keep short ones out.
        prompts = [seq for seq in prompts if not (seq.kv.restore and seq.kv.restore.incoming)]
        ready = [seq for seq in prompts if seq.ready]
        opened = Counter(seq.request.group for seq in prompts)
        while may_admit and len(prompts) < OPEN_PROMPTS and (self.step_time.target or not ready):
            full = {group for group, count in opened.items() if count >= OPEN_PROMPTS // 2}
            if (seq := self._admit(full if self.step_time.target else set())) is None:
                break
            prompts.append(seq)
            opened[seq.request.group] += 1
            ready += [seq] * seq.ready
        if self.step_time.target and self.steps % 2:
            return min(
                ready,
                key=lambda seq: (seq.request.priority, opened[seq.request.group] > 1, seq.left),
                default=None,
            )
        return min(ready, key=_turn, default=None)

    def _find_room(self, seq: SequenceState) -> Prefix | None:
        """The prefix that it can be admitted at, if any. This also chooses its store."""
        adapter = seq.request.adapter
        if len(self.running) >= self.step_tokens or (
            adapter and not self._adapters.has_room(adapter)
        ):
            return None
        prefix = self._managers[0].find_room(seq, self.step_time.token_seconds)
        seq.on_host = prefix is None and len(self._managers) > 1
        if not seq.on_host:
            return prefix
        if self._lane_tokens and any(image.spans for image in seq.request.images):
            return None  # A lane's steps are too short for them.
        if self._lane_tokens and seq.request.pooling:
            return None  # A lane gives only logits.
        if self._lane_tokens:
            # Its step takes a pass over the weights from the GPU, so it must give more tokens.
            on_host = sum(each.on_host for each in self.running)
            pays = on_host + len(self.waiting) + len(seq.forks) > len(self.running) - on_host
            if self.host_is_busy or on_host >= self._lane_tokens or not pays:
                return None
        return self._managers[1].find_room(seq, self.step_time.token_seconds)

    def _admit(self, full: set[RequestGroup]) -> SequenceState | None:
        """Passes over only those that wait for another sequence's work, or whose group has its
        share of the open prompts."""
        following = None
        for place, seq in enumerate(self.waiting):
            if (
                seq.request is following
                or seq.request.group in full
                or any(manager.should_wait(seq) for manager in self._managers)
            ):
                following = seq.request
                continue
            if not (prefix := self._find_room(seq)):
                break
            insort(self.running, self.waiting.pop(place), key=_turn)
            if seq.request.adapter:
                seq.adapter_arrival = self._adapters.hold(seq.request.adapter)
            self.manager_of(seq).admit(seq, prefix)
            return seq
        return None

    def _preempt(self, seq: SequenceState) -> None:
        """It keeps its tokens. By its turn, its pages are in memory, on disk or recomputed."""
        self._requeue(seq)
        seq.preempted = True
        self.preemptions += 1

    def _requeue(self, seq: SequenceState) -> None:
        self.running.remove(seq)
        self._release(seq)
        insort(self.waiting, seq, key=_turn)

    def _release(self, seq: SequenceState) -> None:
        self.manager_of(seq).release(seq)
        if seq.request.adapter:
            self._adapters.release(seq.request.adapter)
