"""The prefix cache of a model with recurrent layers, whose states cannot be cut back.

A prefix can be reused only where a snapshot of the state was kept: at the last whole page of a
prompt, and where prompts were seen to part (Pan et al., 2024). Snapshots are idle pages like any
others. Nothing is copied for them, since a step may read a state from some pages and write others.
"""

from dataclasses import dataclass

from outsize._native import PAGE_TOKENS, STATE_LAG
from outsize.engine.prefix_cache import PrefixCache, page_key, pages_for
from outsize.engine.request import SequenceState
from outsize.memory.kv import KVPages
from outsize.ops.batch import State

LEAST_SHARED_TOKENS = 64  # A snapshot where prompts part ends a chunk early, so it has to pay.


@dataclass
class _Course:
    stops: list[int]  # The positions ahead at which to keep a snapshot.
    stepped: bool = False  # Whether a step has been planned since the state was last settled.


class StateCache(PrefixCache):
    """Each state takes `state_pages`."""

    def __init__(self, kv: KVPages, state_pages: int) -> None:
        super().__init__(kv, None)
        self._state_pages, self._memory = state_pages, self._tiers[0]
        self._courses: dict[SequenceState, _Course] = {}
        self._awaited: dict[
            bytes, SequenceState
        ] = {}  # Snapshots that a running sequence will leave.

    def is_promised(self, seq: SequenceState) -> bool:
        ahead = range(len(self._known(seq)), seq.reusable // PAGE_TOKENS)
        return super().is_promised(seq) or any(
            page_key(seq, index) in self._awaited for index in ahead
        )

    def has_room(self, seq: SequenceState) -> bool:
        known = self._known(seq)
        snapshot = self._snapshot(seq, len(known))
        shared = sum(page in self._memory.holders for page in (*known, *snapshot))
        return pages_for(seq) + self._state_pages + len(snapshot) <= self._memory.room + shared

    def longest_chunk(self, seq: SequenceState) -> int:
        stops = self._courses[seq].stops
        far = stops and stops[0] + STATE_LAG < len(seq.tokens)
        return stops[0] - seq.computed if far else seq.left

    def begin_step(self, seq: SequenceState, end: int) -> None:
        super().begin_step(seq, end)
        state, course = seq.state, self._courses[seq]
        assert state
        firm = end if end == len(seq.tokens) else max(state.taken, end - end % PAGE_TOKENS)
        firm = min([firm, *course.stops[:1]])
        seq.state, course.stepped = state._replace(firm=firm), True

    def absorb(self, seq: SequenceState) -> None:
        """Takes in what the last step did to the state."""
        state, course = seq.state, self._courses[seq]
        assert state
        if not course.stepped:
            return
        if state.source is not state.target:
            self._let_go(state.source)
        course.stepped, pages = False, state.target
        if course.stops[:1] == [state.firm]:
            self._stop_awaiting(seq, course.stops.pop(0))
            if self._memory.room >= self._state_pages:
                self._offer(seq, state.firm, pages)
                pages = self._new_state()
        seq.state = State(state.target, pages, state.firm, state.firm)

    def grow(self, seq: SequenceState, guessed: int = 0) -> bool:
        """A draft runs before the step does, on the state where it lies."""
        if guessed and (state := seq.state):
            lag = len(seq.tokens) + guessed - state.taken
            if lag > STATE_LAG or state.source is not state.target:
                return False
        return super().grow(seq, guessed)

    def release(self, seq: SequenceState) -> None:
        state, course = seq.state, self._courses.pop(seq)
        assert state
        for stop in course.stops:
            self._stop_awaiting(seq, stop)
        if state.firm % PAGE_TOKENS == 0 and (course.stepped or state.source is state.target):
            self._offer(seq, state.firm, state.target)
        if state.source is not state.target:
            self._let_go(state.source)
        self._let_go(state.target)
        seq.state = None
        super().release(seq)

    def _hold(self, seq: SequenceState) -> int:
        shared = len(super()._known(seq)) * PAGE_TOKENS
        snapshot = self._snapshot(seq, len(self._known(seq)))
        for page in snapshot:
            self._memory.hold(page)
        known = super()._hold(seq)
        pages, start = self._new_state(), seq.computed
        seq.state = State(snapshot or pages, pages, start, start)
        history = None if seq.output.token_ids else seq.request.history_length
        last = (history or len(seq.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS
        stops = {last, shared if shared - start >= LEAST_SHARED_TOKENS else last}
        self._courses[seq] = course = _Course(sorted(stop for stop in stops if stop > start))
        self._awaited |= {_key_at(seq, stop): seq for stop in course.stops}
        return known

    def _known(self, seq: SequenceState) -> list[int]:
        if pages_for(seq) + 2 * self._state_pages > self._kv.count:
            return []
        known = super()._known(seq)
        while known and not self._snapshot(seq, len(known)):
            known.pop()
        return known

    def _snapshot(self, seq: SequenceState, pages: int) -> list[int]:
        """Of the state after so many pages of tokens, if all of it is there."""
        found = []
        for part in range(self._state_pages if pages else 0):
            if (page := self._pages.get(_part_key(seq, pages * PAGE_TOKENS, part))) is None:
                return []
            found.append(page)
        return found

    def _offer(self, seq: SequenceState, position: int, pages: list[int]) -> None:
        for part, page in enumerate(pages if position else ()):
            if self._pages.setdefault(key := _part_key(seq, position, part), page) == page:
                self._keys[page] = key

    def _stop_awaiting(self, seq: SequenceState, position: int) -> None:
        if self._awaited.get(key := _key_at(seq, position)) is seq:
            del self._awaited[key]

    def _new_state(self) -> list[int]:
        return [self._allocate(self._memory) for _ in range(self._state_pages)]

    def _let_go(self, pages: list[int]) -> None:
        for page in pages:
            self._drop(self._memory, page)


def _key_at(seq: SequenceState, position: int) -> bytes:
    return page_key(seq, position // PAGE_TOKENS - 1)


def _part_key(seq: SequenceState, position: int, part: int) -> bytes:
    return _key_at(seq, position) + part.to_bytes(4)
