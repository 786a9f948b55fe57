"""A mixture with memory for half its experts: the cache against plain LRU with no prefetch."""

import argparse
import heapq
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import count
from unittest import mock

from benchmarks import mt_bench, setting
from outsize._native import ExpertLayer, Routing
from outsize.engine.engine import Engine
from outsize.runtime import backends
from outsize.runtime.options import Options

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
Trace = list[tuple[int, bool]]  # Each use of an expert, and whether it was for decoding.


def run(arguments: argparse.Namespace, lru: bool) -> tuple[mt_bench.Replies, float]:
    options = Options.parse(weights=arguments.weights, speculation="off")
    no_replays = mock.patch.object(backends, "MOST_STREAMS", 0)  # They would bypass `noted`.
    with no_replays, closing(Engine.open(arguments.model, options)) as engine:
        store, plan = engine.runner.store, engine.runner.plan
        cache, trace, counts, decoding, clock = store.experts, Trace(), Counter(), [False], count(1)
        cache.resize(0)
        # Held at half, whatever the keys and values take, so that the optimum has one size.
        slots, resize, request = plan.experts // 2, cache.resize, cache.request
        cache.resize = lambda wanted: resize(min(wanted, slots))
        cache.scores[:] = 0

        def noted(layer: ExpertLayer, routing: Routing, skipped: Sequence[int] = ()) -> None:
            known = layer.numbers
            numbers = [known[expert] for expert in routing.used()]
            trace.extend((number, decoding[0]) for number in numbers)
            if lru:
                cache.scores[numbers] = next(clock)
            request(layer, routing, skipped)

        def switch(begins: bool) -> None:
            decoding[0] = begins
            for name in "hits", "prefetched", "misses", "bytes_read":
                counts[name] += getattr(cache, name) * (-1 if begins else 1)

        cache.request = noted
        if lru:
            cache.observe = cache.prefetch = lambda *_: None
        replies = mt_bench.answer(engine, arguments, switch)
        cache.scores[:] = 0  # So that none are saved for the next run.
    uses = counts["hits"] + counts["prefetched"] + counts["misses"]
    per_token = counts["bytes_read"] / sum(map(len, replies.tokens)) / 1e6
    print(
        f"  {'LRU' if lru else 'Outsize'}: {replies.tokens_per_second:.1f} tokens/s, "
        f"{counts['hits'] / uses:.1%} hits, {counts['prefetched'] / uses:.1%} prefetched, "
        f"{per_token:.0f} MB read a token",
        flush=True,
    )
    return replies, optimal_hit_rate(trace, slots)


def optimal_hit_rate(trace: Trace, slots: int) -> float:
    """Of the cache that evicts what is needed last (Belady, 1966), with no prefetch."""
    later, next_use = {}, [0] * len(trace)
    for place in reversed(range(len(trace))):
        next_use[place] = later.get(trace[place][0], len(trace))
        later[trace[place][0]] = place
    held: dict[int, int] = {}
    queue: list[tuple[int, int]] = []
    hits = 0
    for (expert, counted), due in zip(trace, next_use, strict=True):
        hits += counted and expert in held
        while expert not in held and len(held) == slots:
            latest, victim = heapq.heappop(queue)
            if held.get(victim) == -latest:
                del held[victim]
        held[expert] = due
        heapq.heappush(queue, (-due, expert))
    return hits / sum(counted for _, counted in trace)


def main() -> None:
    parser = mt_bench.parser(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    setting.print_machine()
    ratios = []
    for _ in range(arguments.rounds):
        (plain, _), (ours, optimum) = run(arguments, lru=True), run(arguments, lru=False)
        assert ours[:2] == plain[:2]
        ratios.append(plain.seconds / ours.seconds)
    ratio, rounds = sum(ratios) / len(ratios), ", ".join(f"{r:.2f}" for r in ratios)
    print(f"An optimal cache hits {optimum:.1%} of the same trace.")
    print(f"{ratio:.2f} times LRU ({rounds}). Target 1.3: {setting.verdict(ratio >= 1.3)}")


if __name__ == "__main__":
    main()
