"""Divides a model among ranks, and predicts the speed of each way to."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean, geometric_mean
from typing import NamedTuple

from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.ops.context_parallel import Tiling
from outsize.ops.tracing import Trace
from outsize.planning.forecast import Workload
from outsize.planning.hardware import Interconnect
from outsize.planning.tiling import AttentionCosts, choose_tiling
from outsize.system.sizes import ceil_div

LOADED = Workload(batch=16)  # What a division is made for.
CHUNK_TOKENS = 128  # A pipeline's step, so that one prompt keeps several ranks busy,
FEWEST_STREAMS = 4  # and its smallest batch, below which reading the weights takes all the time.
_GRAINS = 256
# A meeting of two ranks takes a round trip, and this long in Python and sockets with cold caches.
# It is assumed: a cluster may be only described, and timing a real link warms those caches.
_MEETING_SECONDS = 400e-6
_DISPATCH_MEETINGS = 3  # Sending tokens to their experts, and back, takes as long as this many.


class Member(NamedTuple):
    """A rank. Its times are for the whole model, as if all of that fitted."""

    kind: str  # Ranks of one kind are equally fast, whatever their probes say.
    room: float  # For weights, keys and values.
    overflow_rate: float  # At which the rest arrives.
    prefill: float
    decode: float  # One sequence, then the workload's batch, and then a pipeline's share of that.
    batch: float
    micro_batch: float


class Speeds(NamedTuple):
    """A division's tokens a second."""

    prefill: float
    decode: float
    batch: float


def evened(members: Sequence[Member]) -> list[Member]:
    alike = defaultdict(list)
    for member in members:
        alike[member.kind].append(member[2:])
    return [Member(*each[:2], *map(fmean, zip(*alike[each.kind], strict=True))) for each in members]


def micro_batch(streams: int, ranks: int) -> int:
    return min(streams, max(FEWEST_STREAMS, ceil_div(streams, ranks)))


def edges_for(count: int, shares: Sequence[float]) -> list[int]:
    """Where each share of `count` things begins, and then their end."""
    return [round(count * done / sum(shares)) for done in accumulate(shares, initial=0.0)]


def deal(loads: Sequence[float], shares: Sequence[float], even: bool = False) -> list[list[int]]:
    """The things that each rank takes, in order. The heaviest go first, each to the rank that would
    finish it soonest (Graham, 1969). If `even`, their numbers follow the shares too."""
    edges, hands = edges_for(len(loads), shares), [list[int]() for _ in shares]
    totals = [0.0] * len(shares)
    for thing in sorted(range(len(loads)), key=lambda n: -loads[n]):
        ranks = [
            r for r, hand in enumerate(hands) if not even or len(hand) < edges[r + 1] - edges[r]
        ]
        _, _, rank = min(((totals[r] + loads[thing]) / shares[r], len(hands[r]), r) for r in ranks)
        hands[rank].append(thing)
        totals[rank] += loads[thing]
    return [sorted(hand) for hand in hands]


class Cluster:
    """A model and the ranks that share it. `kv_bytes` is their room for keys and values, in all."""

    def __init__(self, model: Model, members: Sequence[Member], kv_bytes: int) -> None:
        self._model, self.members, self._kv = model, evened(members), kv_bytes
        self.traces = [Trace.of(block, model.residual_size) for block in model.blocks]
        inner = [w for trace in self.traces for w in trace.weights if w.role is not Role.TABLE]
        self._size = model.total_held(lambda weight: weight.size)
        self._ends = self._size - sum(weight.size for weight in set(inner))
        self._experts = sum(w.size for w in set(inner) if w.role is Role.EXPERT)
        work = {w: model.use(w) * w.uses * w.parameters for w in model.weights}
        self._work = whole = sum(work.values())
        self._end_work = 1 - sum(work[weight] for weight in set(inner)) / whole
        self._expert_work = sum(n for w, n in work.items() if w.role is Role.EXPERT) / whole
        self._touched = sum(model.use(weight) * weight.size for weight in work) / self._size

    def refusal(self, mode: str) -> str | None:
        if mode == "expert" and not self._model.moe_layers:
            return "this model has no experts"
        if mode == "pipeline" and len(self.members) > len(self.traces):
            return f"this model has only {len(self.traces)} blocks"
        return None

    def counts(self, mode: str) -> list[int]:
        """Each rank's blocks, or its share of the rows, the experts or the tokens. They are handed
        out one at a time, to the rank whose step would then be shortest."""
        total, counts = self._units(mode), [1] * len(self.members)

        def offer(rank: int) -> tuple[float, int]:
            return self._seconds(mode, rank, counts[rank] + 1, "batch", LOADED.batch), -rank

        offers = sorted(map(offer, range(len(counts))))
        for _ in range(total - len(counts)):
            counts[rank := -heapq.heappop(offers)[1]] += 1
            heapq.heappush(offers, offer(rank))
        return counts

    def fits(self, mode: str) -> bool:
        pairs = zip(enumerate(self.counts(mode)), self.members, strict=True)
        return all(self._part(mode, *pair, self._kv)[1] <= each.room for pair, each in pairs)

    def held(self, mode: str) -> list[int]:
        """Each rank's bytes of weights."""
        return [int(self._part(mode, *pair, 0)[1]) for pair in enumerate(self.counts(mode))]

    def tiling(self, link: Interconnect, tokens: int, workload: Workload) -> Tiling:
        """For `context`, and prompts of up to so many tokens. The members were timed on the
        `workload`, and attention is taken to run at the rate of their matmuls."""
        rate = 2 * self._work * workload.prompt_tokens / max(x.prefill for x in self.members)
        costs = AttentionCosts.of(self.traces)
        return choose_tiling(costs, len(self.members), tokens, rate, link.rate)

    def speeds(self, mode: str, link: Interconnect, workload: Workload) -> Speeds:
        counts, model = self.counts(mode), self._model
        size, prompt, batch = len(counts), workload.prompt_tokens, workload.batch

        def times(work: str, tokens: int) -> list[float]:
            return [self._seconds(mode, rank, n, work, tokens) for rank, n in enumerate(counts)]

        def sending(meetings: float, floats: float) -> float:
            return meetings * (2 * link.latency + _MEETING_SECONDS) + 4 * floats / link.rate

        if mode == "pipeline":
            chunks, micro = ceil_div(prompt, CHUNK_TOKENS), micro_batch(batch, size)
            each, stages = times("prefill", prompt), times("micro_batch", micro)
            hop = sending(1, micro * model.residual_size)
            round_trip = max(sum(stages) + size * hop, batch / micro * (max(stages) + hop))
            prefill = (sum(each) + (chunks - 1) * max(each)) / chunks
            return Speeds(
                prompt / (prefill + sending(size * chunks, prompt * model.residual_size)),
                1 / (sum(times("decode", 1)) + size * sending(1, model.residual_size)),
                batch / round_trip,
            )

        if mode == "context":  # In decoding, every rank does all the work.
            moved = AttentionCosts.of(self.traces).moved_bytes(Tiling(size), prompt) / size
            meetings = 2 * len(self.traces) * (size - 1)
            one, many = (
                max(self._seconds(mode, rank, _GRAINS, *work) for rank in range(size))
                for work in (("decode", 1), ("batch", batch))
            )
            prefill = max(times("prefill", prompt)) + sending(meetings, moved / 4)
            return Speeds(
                prompt / prefill, 1 / (one + sending(1, 0)), batch / (many + sending(1, 0))
            )

        top_k = model.moe_layers[0].top_k if model.moe_layers else 0
        gathers, floats = len(model.moe_layers), len(model.moe_layers) * top_k * model.hidden_size
        gathers *= _DISPATCH_MEETINGS
        if mode == "tensor":
            by_head = {w for t in self.traces for own in t.by_head.values() for w in own}
            closing = [x.weight for t in self.traces for x in t.layers if x.weight not in by_head]
            closing = [weight for weight in closing if weight.shape[0] == model.hidden_size]
            gathers += 2 * len(closing)
            floats += sum(sum(weight.shape) for weight in closing)

        def rate(work: str, tokens: int) -> float:
            seconds = max(times(work, tokens))
            if mode == "expert":  # The others wait for rank 0's dense layers.
                seconds += (1 - self._expert_work) * getattr(self.members[0], work)
            meetings = gathers * (size - 1)
            return tokens / (seconds + sending(meetings, tokens * floats * (size - 1) / size))

        return Speeds(rate("prefill", prompt), rate("decode", 1), rate("batch", batch))

    def _units(self, mode: str) -> int:
        return len(self.traces) if mode == "pipeline" else _GRAINS

    def _part(self, mode: str, rank: int, count: int, kv: int) -> tuple[float, float]:
        """A rank's share of the work that they do side by side, and its bytes."""
        share, leads = count / self._units(mode), rank == 0
        if mode == "tensor":
            return share, share * (self._size + kv)
        if mode == "context":
            return share, self._size + kv
        if mode == "expert":
            dense = self._size - self._experts + kv
            return share * self._expert_work, leads * dense + share * self._experts
        work, size = self._end_work, self._ends
        return leads * work + share * (1 - work), leads * size + share * (self._size + kv - size)

    def _seconds(self, mode: str, rank: int, count: int, work: str, tokens: int) -> float:
        member, (share, size) = self.members[rank], self._part(mode, rank, count, self._kv)
        streamed = max(0, size - member.room) * (1 - (1 - self._touched) ** tokens)
        return float(share * getattr(member, work) + streamed / member.overflow_rate)


def fastest(speeds: Mapping[str, Speeds]) -> str:
    return max(speeds, key=lambda mode: geometric_mean(speeds[mode]))
