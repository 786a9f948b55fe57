"""The KV cache manager: gives sequences their pages, for every kind of cache.

A recurrent state cannot be cut back, so a prefix can be reused only where a snapshot of it was
kept: at the last whole page of a prompt, and where prompts were seen to part (Pan et al., 2024).
Nothing is copied for one, since a step may read a state from some pages and write it to others.
"""

import secrets
from array import array
from collections import Counter
from operator import attrgetter

from outsize._native import PAGE_TOKENS, STATE_LAG
from outsize.engine.prefix import Prefix, fork_prefix, last_boundary, longest_prefix, state_keys
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import NO_PAGE, ForkPoint, Restore, SequencePages, SequenceState
from outsize.memory.kv import LEAST_CHUNK_TOKENS, UNBOUNDED, first_visible
from outsize.memory.kv_store import KVStore
from outsize.ops.batch import State
from outsize.system.sizes import ceil_div

LEAST_SHARED_TOKENS = 64  # A snapshot where prompts part ends a chunk early, so it has to pay.


class KVCacheManager:
    """Keeps the page tables of the sequences in one store.

    A sequence is admitted at a prefix, and released at its end or when it is preempted. In between,
    each of its steps follows `grow` and `begin_step`, and is followed by `update`.
    """

    def __init__(self, store: KVStore) -> None:
        self.store, self.cache, self._groups = store, PrefixCache(store), store.groups
        self._windows, self._width = store.groups.windows, len(store.groups.windows)
        self._pending: dict[int, SequenceState] = {}  # Rows that a running sequence will fill.

    @property
    def free_pages(self) -> int:
        return min(map(self.cache.room, range(len(self.store.tiers))))

    def cached_tokens(self, seq: SequenceState) -> int:
        """Of its longest prefix in memory or on disk. Any thread may ask."""
        cache, disk = self.cache, self.store.disk or ()
        return longest_prefix(self._groups, seq, lambda key: key in cache or key in disk).tokens

    def should_wait(self, seq: SequenceState) -> bool:
        """Whether a running sequence is about to do some of this one's work."""
        hashes = seq.page_hashes(seq.reusable // PAGE_TOKENS)
        if self._pending.keys().isdisjoint(hashes):
            return False
        known = longest_prefix(self._groups, seq, self.cache.__contains__).tokens
        return not self._pending.keys().isdisjoint(hashes[known // PAGE_TOKENS :])

    def find_room(self, seq: SequenceState, token_seconds: float) -> Prefix | None:
        """The prefix to admit a sequence at, if there is room. Pages that it only reads from take
        room too, so in a small cache a shorter prefix may have to do."""
        disk, cache = self.store.disk, self.cache
        # A preempted sequence swaps back in only if that beats computing its pages again.
        if disk and seq.preempted and disk.page_seconds * self._width > PAGE_TOKENS * token_seconds:
            disk = None
        stored, incoming = disk or (), seq.incoming or ()
        found = (
            fork_prefix(self._groups, seq, cache.__contains__),
            longest_prefix(self._groups, seq, lambda x: x in cache or x in stored or x in incoming),
            Prefix(),
        )
        for prefix in sorted(found, key=attrgetter("tokens", "attended"), reverse=True):
            demand = self._demand(seq, prefix)
            if all(count <= self.store.tiers[tier].count for tier, count in demand.items()):
                return prefix if self._has_room(demand, prefix) else None
        return None

    def admit(self, seq: SequenceState, prefix: Prefix) -> None:
        """Gives a sequence its pages, and starts to fetch those of the prefix that it lacks."""
        incoming, seq.incoming = seq.incoming, None
        local = self.cached_tokens(seq) if incoming else prefix.tokens
        missing = self._attach(seq, prefix)
        own, hashes = seq.kv, seq.page_hashes(len(seq.tokens) // PAGE_TOKENS)
        if own.state:
            last = last_boundary(self._groups, seq)
            parts = prefix.attended - prefix.tokens >= LEAST_SHARED_TOKENS
            wanted = {last, prefix.attended if parts else last}
            own.snapshots = sorted(each for each in wanted if each > prefix.tokens)
        self._pending |= dict.fromkeys(hashes[0 if missing else own.full_rows :], seq)
        self.store.touch(list(prefix.keys.values()))
        if missing:
            keys, pages = [prefix.keys[slot] for slot in missing], list(missing.values())
            in_memory = longest_prefix(self._groups, seq, self.cache.__contains__).tokens
            reads = self.store.restore(keys, pages, incoming)
            own.restore = Restore(keys, pages, reads, in_memory, local, incoming)
        else:
            self._count(seq)
        if incoming:
            incoming.decline()

    def adopt(self, seq: SequenceState, source: "KVCacheManager") -> bool:
        """Takes over a decoding sequence from the host's store, if it fits in this one's memory."""
        old, width = seq.kv, self._width
        if old.borrowed or len(seq.tokens) > self.store.resident_tokens:
            return False
        hashes = seq.page_hashes(old.full_rows)
        slots = (slot for slot in range(old.full_rows * width) if old.table[slot] != NO_PAGE)
        keys = {slot: hashes[slot // width] + slot % width for slot in slots}
        prefix = Prefix(seq.computed, old.state.taken if old.state else 0, keys)
        if not self._has_room(self._demand(seq, prefix), prefix):
            return False
        for slot, page in self._attach(seq, prefix).items():
            self.store.copy_from_host(page, old.table[slot])
            self.cache.insert(keys[slot], page)
        pairs = list(zip(seq.kv.table, old.table, strict=False))[old.full_rows * width :]
        if old.state and seq.kv.state:
            pairs += zip(seq.kv.state.target, old.state.target, strict=True)
        for page, original in pairs:
            self.store.copy_from_host(page, original)
        new, seq.kv = seq.kv, old
        source.release(seq)
        seq.kv, seq.computed = new, prefix.tokens
        return True

    def grow(self, seq: SequenceState, drafted: int = 0) -> bool:
        """Adds pages for a sequence's newest tokens and any draft tokens, if there is room."""
        own, length, state = seq.kv, len(seq.tokens) + drafted, seq.kv.state
        if drafted and state and (own.borrowed or length - state.taken > STATE_LAG):
            return False  # A draft runs before the step does, on the state where it lies.
        if length <= own.capacity:
            return True
        return self._extend(seq, min(length, seq.computed + LEAST_CHUNK_TOKENS), length)

    def truncate(self, seq: SequenceState) -> None:
        """Frees the pages that only rejected draft tokens needed."""
        own, rows = seq.kv, ceil_div(len(seq.tokens), PAGE_TOKENS)
        own.capacity = min(own.capacity, rows * PAGE_TOKENS)
        while len(own.table) > rows * self._width:
            if (page := own.table.pop()) != NO_PAGE:
                self.cache.release(page)

    def longest_chunk(self, seq: SequenceState) -> int:
        """The most tokens that its next step may have."""
        own = seq.kv
        end = min(len(seq.tokens), own.capacity + self.free_pages // self._width * PAGE_TOKENS)
        if own.snapshots and own.snapshots[0] + STATE_LAG < len(seq.tokens):
            end = min(end, own.snapshots[0])
        return end - seq.computed

    def begin_step(self, seq: SequenceState, end: int) -> None:
        """Gets ready for a step up to position `end`."""
        own = seq.kv
        own.stepped = True
        if end > own.capacity:
            self._extend(seq, end, end)
        if state := own.state:
            firm = end if end == len(seq.tokens) else max(state.taken, end - end % PAGE_TOKENS)
            own.state = state._replace(firm=min([firm, *own.snapshots[:1]]))
        elif end // PAGE_TOKENS > own.full_rows:
            # Others may use these in this very step: attention writes a batch before it reads.
            self._publish(seq, min(end, self.store.resident_tokens) // PAGE_TOKENS)

    def update(self, seq: SequenceState) -> bool:
        """Takes in the last step, or the pages that have arrived. It gives False if some
        of those were damaged, and the sequence must then be admitted again."""
        own = seq.kv
        if own.restore:
            return self._finish_restore(seq, own.restore)
        if own.stepped:
            self._commit(seq)
            if own.snapshots or seq.forks:
                self._take_snapshots(seq)
            if seq.output.finished() and (points := seq.request.end_points) is not None:
                pages = [own.table[slot] for slot in self._tail(seq)]
                points[seq.output.index] = self._fork_point(seq, pages, own.state)
        return True

    def release(self, seq: SequenceState) -> None:
        own = seq.kv
        if own.stepped:
            self._commit(seq)
        if (state := own.state) and state.source is state.target:
            self._save_state(seq, state)
        hashes = seq.page_hashes(len(seq.tokens) // PAGE_TOKENS)
        for each in hashes:
            if self._pending.get(each) is seq:
                del self._pending[each]
        # From the end, so that a prefix outlives what follows it.
        for page in (*own.borrowed, *(state.target if state else ()), *reversed(own.table)):
            if page != NO_PAGE:
                self.cache.release(page)
        self.store.touch(hashes[::-1])
        seq.kv, seq.computed = SequencePages(), 0

    def _tier(self, slot: int) -> int:
        return slot >= 0 and slot // self._width >= self.store.resident_pages[slot % self._width]

    def _demand(self, seq: SequenceState, prefix: Prefix) -> Counter[int]:
        """The most pages of each tier that it holds, from the prefix to its last token."""
        full = prefix.tokens // PAGE_TOKENS * self._width
        demand = Counter(self._tier(slot) for slot in prefix.keys if not 0 <= slot < full)
        demand[0] += self._groups.pages_for(min(len(seq.tokens), self.store.resident_tokens))
        if self.store.spilled:
            demand[1] += self.store.spilled.plan.pages_for(self._groups, len(seq.tokens))
        return demand

    def _has_room(self, demand: Counter[int], prefix: Prefix) -> bool:
        shared = (slot for slot, key in prefix.keys.items() if self.cache.is_held(key))
        return self._fits(demand - Counter(map(self._tier, shared)))

    def _fits(self, demand: Counter[int]) -> bool:
        return all(count <= self.cache.room(tier) for tier, count in demand.items())

    def _attach(self, seq: SequenceState, prefix: Prefix) -> dict[int, int]:
        """Starts a sequence at a prefix. Gives the new pages of the slots that were not cached."""
        cache, keys, rows = self.cache, prefix.keys, ceil_div(prefix.tokens, PAGE_TOKENS)
        pages = {slot: cache.hold(key) for slot, key in keys.items() if key in cache}
        missing = {slot: cache.allocate(self._tier(slot)) for slot in keys if slot not in pages}
        pages |= missing
        table = array("i", (pages.get(slot, NO_PAGE) for slot in range(rows * self._width)))
        seq.kv = own = SequencePages(table, self._width, prefix.tokens // PAGE_TOKENS)
        seq.computed = prefix.tokens
        if self._groups.state_pages:
            source = [page for slot, page in sorted(pages.items(), reverse=True) if slot < 0]
            own.state = State(source, source, prefix.taken, prefix.taken)
        self._copy_on_write(seq, [slot for slot in self._tail(seq) if slot in pages])
        self.grow(seq)
        return missing

    def _tail(self, seq: SequenceState) -> range:
        """The slots of the pages that are only part full."""
        rows = ceil_div(seq.computed, PAGE_TOKENS)
        return range(seq.computed // PAGE_TOKENS * self._width, rows * self._width)

    def _copy_on_write(self, seq: SequenceState, slots: list[int]) -> None:
        """Moves a sequence off the pages that it would write to: those `slots`, and its state."""
        own = seq.kv
        for slot in slots:
            own.borrowed.append(original := own.table[slot])
            own.table[slot] = self.cache.allocate(self._tier(slot))
            self.store.copy(own.table[slot], original)
        if state := own.state:
            own.borrowed += state.source
            target = [self.cache.allocate(0) for _ in range(self._groups.state_pages)]
            own.state = state._replace(source=state.source or target, target=target)

    def _extend(self, seq: SequenceState, end: int, length: int) -> bool:
        """Adds pages up to position `length`, or in windowed groups only up to `end`."""
        own, width = seq.kv, self._width
        own.table.extend([NO_PAGE] * (ceil_div(length, PAGE_TOKENS) * width - len(own.table)))
        slots = [
            row * width + group
            for group, window in enumerate(self._windows)
            for row in range(
                seq.computed // PAGE_TOKENS,
                ceil_div(length if window == UNBOUNDED else end, PAGE_TOKENS),
            )
            if own.table[row * width + group] == NO_PAGE
        ]
        if not self._fits(Counter(map(self._tier, slots))):
            return False
        for slot in slots:
            own.table[slot] = self.cache.allocate(self._tier(slot))
        covered = length if min(self._windows) == UNBOUNDED else end
        own.capacity = max(own.capacity, ceil_div(covered, PAGE_TOKENS) * PAGE_TOKENS)
        return True

    def _publish(self, seq: SequenceState, rows: int) -> list[tuple[int, int]]:
        """Offers its new pages, up to row `rows`. Gives those that were taken, with their keys."""
        own, taken = seq.kv, []
        for row in () if seq.request.bidirectional else range(own.full_rows, rows):
            self._pending.pop(base := seq.page_hash(row), None)
            for group in range(self._width):
                if self.cache.insert(base + group, page := own.table[row * self._width + group]):
                    taken.append((base + group, page))
        return taken

    def _commit(self, seq: SequenceState) -> None:
        own, rows = seq.kv, seq.computed // PAGE_TOKENS
        own.stepped = False
        while own.borrowed:
            self.cache.release(own.borrowed.pop())
        if state := own.state:
            own.state = State(state.target, state.target, state.firm, state.firm)
        if rows == own.full_rows:
            return
        for key, page in self._publish(seq, rows):
            if not seq.request.pooling:  # Documents would only wear the drive.
                self.store.save(key, page)
        for group, window in enumerate(self._windows):
            behind = (first_visible(n * PAGE_TOKENS, window) for n in (own.full_rows, rows))
            for slot in (row * self._width + group for row in range(*behind)):
                if own.table[slot] != NO_PAGE:
                    self.cache.release(own.table[slot])
                    own.table[slot] = NO_PAGE
        own.full_rows = rows

    def _take_snapshots(self, seq: SequenceState) -> None:
        """Leaves behind the state at a planned position, and all that forks need of a prompt."""
        own, state = seq.kv, seq.kv.state
        planned = bool(state and own.snapshots[:1] == [state.taken])
        forking = bool(seq.forks and seq.output.token_ids)
        if planned:
            del own.snapshots[0]
        elif not forking:
            return
        tail = list(self._tail(seq)) if forking else []
        pages = [own.table[slot] for slot in tail]
        if not seq.output.finished():  # It goes on, so it must move to other pages.
            demand = Counter(map(self._tier, tail)) + Counter({0: self._groups.state_pages})
            if not (self.grow(seq) and self._fits(demand)):
                return
            self._copy_on_write(seq, tail)
        if state and planned:
            self._save_state(seq, state)
        if forking:
            seq.request.fork_point = self._fork_point(seq, pages, state)

    def _fork_point(self, seq: SequenceState, tail: list[int], state: State | None) -> ForkPoint:
        """Offers part-full pages and a state, which the sequence will not write to again."""
        point = ForkPoint(seq.computed, secrets.randbits(255), state.taken if state else 0)
        for group, page in enumerate(tail):
            self.cache.insert(point.key + group, page)
        for part, page in enumerate(state.target if state else (), self._width):
            self.cache.insert(point.key + part, page)
        return point

    def _save_state(self, seq: SequenceState, state: State) -> None:
        """If it is at a page boundary, the only place where other prompts look for one."""
        if state.taken and state.taken % PAGE_TOKENS == 0:
            keys = state_keys(self._groups, seq.page_hash(state.taken // PAGE_TOKENS - 1))
            for key, page in zip(keys.values(), state.target, strict=True):
                if self.cache.insert(key, page):
                    self.store.save(key, page)

    def _finish_restore(self, seq: SequenceState, restore: Restore) -> bool:
        if not all(read.done() for read in restore.reads):
            return True
        seq.kv.restore = None
        sound = set(self.store.finish_restore(restore.keys, restore.pages))
        for key, page in zip(restore.keys, restore.pages, strict=True):
            if page in sound and self.cache.insert(key, page) and restore.incoming:
                self.store.save(key, page)
        if len(sound) < len(restore.pages):
            return False
        for each in seq.page_hashes(seq.kv.full_rows):
            self._pending.pop(each, None)
        self._count(seq, restore)
        return True

    def _count(self, seq: SequenceState, restore: Restore | None = None) -> None:
        export = seq.request.export
        if seq.output.index or seq.preempted or (export and not export.computes):
            return
        local = min(seq.computed, restore.local) if restore else seq.computed
        in_memory = min(local, restore.in_memory) if restore else local
        found = {"ram": in_memory, "disk": local - in_memory, "replica": seq.computed - local}
        self.cache.prompt_tokens.update(found, asked=seq.prompt_length)
        was_computed = restore and restore.incoming and not restore.incoming.was_cached
        seq.request.result.num_cached_tokens += local if was_computed else seq.computed
