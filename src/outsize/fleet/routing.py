"""Chooses a request's replica, by cached prefixes, loaded adapters and predicted wait."""

import threading
from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import NamedTuple

BLOCK_TOKENS = 32  # About what each of a prompt's `blocks` stands for.
MOST_BLOCKS = 1 << 16  # That are remembered of a replica.
STREAM_TOKENS = 64  # What a stream is taken to add to another's steps, over a usual reply.
LEAST_FETCHED_BLOCKS = 4


class ReplicaFacts(NamedTuple):
    """What a replica says of itself. Its times are those of its first model."""

    id: str
    token_seconds: float
    pass_seconds: float
    kind: str = ""  # Those of one kind are equally fast, whatever their timings say.
    arithmetic: str = ""  # Those with the same give the same bits.
    pages: str = ""  # Those with the same can use each other's keys and values.
    context: int = 0
    cache_tokens: int = 0
    adapter_seconds: float = 0  # To load one.
    loaded: Collection[str] = ()  # The names of its models, and of the adapters in its memory.


@dataclass(eq=False)
class RoutedRequest:
    """A request as the router sees it. `blocks` are hashes of its prompt's prefixes."""

    tokens: int = 0
    blocks: Sequence[int] = ()
    model: str | None = None
    arithmetic: str | None = None  # These three are wishes, from replicas that it has been to.
    least_context: int = 0
    avoided: set[str] = field(default_factory=set)


class _Replica:
    """What has been sent to one."""

    def __init__(self, facts: ReplicaFacts) -> None:
        self.facts = facts
        self.last_used = 0
        self.unread = self.streams = 0  # The tokens of prompts that have had no reply yet.
        self.models = Counter[str | None]()  # Of its streams.
        self.blocks = OrderedDict[int, None]()  # Least recently used first.

    def cached_blocks(self, request: RoutedRequest) -> int:
        return bisect_left(request.blocks, True, key=lambda block: block not in self.blocks)

    def uncached_tokens(self, request: RoutedRequest) -> int:
        cached = self.cached_blocks(request) if request.blocks else 0
        return request.tokens - cached * BLOCK_TOKENS

    def seconds(self, request: RoutedRequest) -> float:
        """How long the request would wait there, for its first token and behind other streams."""
        facts, model = self.facts, request.model
        tokens = self.unread + self.uncached_tokens(request) + STREAM_TOKENS * self.streams
        loads = model is not None and model not in facts.loaded and not self.models[model]
        loading = facts.adapter_seconds * loads
        return tokens * facts.token_seconds + STREAM_TOKENS * facts.pass_seconds + loading

    def remember(self, blocks: Sequence[int]) -> None:
        """From the end, so that a prefix outlives what follows it, as in the replica's cache."""
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > min(MOST_BLOCKS, self.facts.cache_tokens // BLOCK_TOKENS):
            self.blocks.popitem(last=False)


class Router:
    """Follows each request from `assign` to `release`. Any thread may call it."""

    def __init__(self) -> None:
        self._replicas: dict[str, _Replica] = {}
        self._assigned: dict[RoutedRequest, tuple[_Replica, int]] = {}  # With its unread tokens.
        self._lock, self._turns = threading.RLock(), count(1)

    def update(self, replicas: Iterable[ReplicaFacts]) -> None:
        """Takes all that there are now."""
        alike = defaultdict[str, list[ReplicaFacts]](list)
        for facts in replicas:
            alike[facts.kind].append(facts)
        with self._lock:
            known, self._replicas = self._replicas, {}
            for kind in alike.values():
                token_seconds = fmean(each.token_seconds for each in kind)
                pass_seconds = fmean(each.pass_seconds for each in kind)
                for facts in kind:
                    self._replicas[facts.id] = replica = known.get(facts.id) or _Replica(facts)
                    replica.facts = facts._replace(
                        token_seconds=token_seconds, pass_seconds=pass_seconds
                    )

    def assign(self, request: RoutedRequest, pages: str | None = None) -> ReplicaFacts | None:
        """The best replica, of those with such `pages` if given. Ties go to the longest unused."""
        with self._lock:
            self.release(request)
            able = [x for x in self._replicas.values() if pages in (None, x.facts.pages)]
            if not able:
                return None
            replica = min(
                _preferred(able, request), key=lambda x: (x.seconds(request), x.last_used)
            )
            self._assigned[request] = replica, (unread := replica.uncached_tokens(request))
            replica.unread += unread
            replica.streams += 1
            replica.models[request.model] += 1
            replica.remember(request.blocks)
            replica.last_used = next(self._turns)
            return replica.facts

    def holder(self, request: RoutedRequest) -> ReplicaFacts | None:
        """A replica that has more of its prompt than the one that it was assigned to."""
        with self._lock:
            own, unread = self._assigned[request]
            others = (x for x in self._replicas.values() if x is not own)
            able = [x for x in others if x.facts.pages == own.facts.pages != ""]
            best = min(able, key=lambda each: each.uncached_tokens(request), default=None)
            gain = unread - best.uncached_tokens(request) if best else 0
            return best.facts if best and gain >= LEAST_FETCHED_BLOCKS * BLOCK_TOKENS else None

    def answered(self, request: RoutedRequest) -> None:
        """It has had its first token."""
        with self._lock:
            if assigned := self._assigned.get(request):
                assigned[0].unread -= assigned[1]
                self._assigned[request] = assigned[0], 0

    def release(self, request: RoutedRequest) -> None:
        with self._lock:
            self.answered(request)
            if assigned := self._assigned.pop(request, None):
                assigned[0].streams -= 1
                assigned[0].models -= Counter([request.model])


def _preferred(replicas: list[_Replica], request: RoutedRequest) -> list[_Replica]:
    """Each wish in turn narrows the choice, unless that would leave none."""
    if request.avoided:
        replicas = [x for x in replicas if x.facts.id not in request.avoided] or replicas
    if request.least_context:
        replicas = [x for x in replicas if x.facts.context >= request.least_context] or replicas
    if request.arithmetic:
        replicas = [x for x in replicas if x.facts.arithmetic == request.arithmetic] or replicas
    return replicas
