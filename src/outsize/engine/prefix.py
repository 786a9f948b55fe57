"""What a sequence needs in order to resume at a position, and the search for the furthest one.

Every kind of cache resumes in the same way, from pages that are found by key: each group's pages
that are still in its window, and a snapshot of the recurrent state, if the model has one.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from outsize._native import PAGE_TOKENS
from outsize.engine.request import SequenceState
from outsize.memory.kv import KVGroups, first_visible
from outsize.system.sizes import ceil_div

Lookup = Callable[[int], bool]  # Whether there is a page with a key.


class Prefix(NamedTuple):
    """A position at which a sequence can resume, and the keys of the pages that it needs."""

    tokens: int = 0
    taken: int = 0  # How many of them the recurrent state has taken in.
    keys: Mapping[int, int] = {}  # By slot of the page table, or ~n for page n of a state.
    attended: int = 0  # How far there are keys and values, with or without a state.


def state_keys(groups: KVGroups, base: int) -> dict[int, int]:
    """The keys of a position are consecutive: one for each group, then one for each state page."""
    return {~part: base + len(groups.windows) + part for part in range(groups.state_pages)}


def page_keys(groups: KVGroups, hashes: list[int], position: int) -> dict[int, int]:
    """Of the pages that the token at `position` sees. `hashes` has a base key for each row."""
    width, rows = len(groups.windows), ceil_div(position, PAGE_TOKENS)
    return {
        row * width + group: hashes[row] + group
        for group, window in enumerate(groups.windows)
        for row in range(first_visible(position, window), rows)
    }


def keys_at(groups: KVGroups, seq: SequenceState, position: int) -> dict[int, int]:
    """Of all that a sequence needs in order to resume at a page boundary."""
    hashes = seq.page_hashes(position // PAGE_TOKENS)
    return page_keys(groups, hashes, position) | state_keys(groups, hashes[-1])


def keys_between(groups: KVGroups, seq: SequenceState, known: int, position: int) -> dict[int, int]:
    """The same, for one that can already resume at `known`."""
    first = known // PAGE_TOKENS * len(groups.windows)
    return {
        slot: key for slot, key in keys_at(groups, seq, position).items() if not 0 <= slot < first
    }


def last_boundary(groups: KVGroups, seq: SequenceState) -> int:
    """The furthest at which others will be able to resume, once its tokens have been computed. A
    state is kept where the next turn will want it."""
    history = groups.state_pages and not seq.output.token_ids and seq.request.history_length
    return (history or len(seq.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS


def longest_prefix(groups: KVGroups, seq: SequenceState, has: Lookup) -> Prefix:
    """The furthest page boundary at which a sequence can resume."""
    hashes = seq.page_hashes(seq.reusable // PAGE_TOKENS)
    reaches = [ceil_div(window - 1, PAGE_TOKENS) for window in groups.windows]
    ends, blocked = [], 0  # A missing page rules out the boundaries up to `blocked`.
    for row, base in enumerate(hashes):
        for group, reach in enumerate(reaches):
            if not has(base + group):
                blocked = max(blocked, row + reach)
        if blocked <= row:
            ends.append(row + 1)
        elif blocked >= len(hashes):
            break
    attended = max(ends, default=0) * PAGE_TOKENS
    for end in reversed(ends):
        first_part = hashes[end - 1] + len(reaches)
        if all(map(has, range(first_part, first_part + groups.state_pages))):
            tokens = end * PAGE_TOKENS
            return Prefix(tokens, tokens, keys_at(groups, seq, tokens), attended)
    return Prefix(attended=attended)


def fork_prefix(groups: KVGroups, seq: SequenceState, has: Lookup) -> Prefix:
    """Its request's fork point, if the sequence has a token after that."""
    if not (point := seq.request.fork_point) or point.tokens > seq.reusable:
        return Prefix()
    hashes = [*seq.page_hashes(point.tokens // PAGE_TOKENS), point.key]
    keys = page_keys(groups, hashes, point.tokens) | state_keys(groups, point.key)
    return Prefix(point.tokens, point.taken, keys) if all(map(has, keys.values())) else Prefix()
