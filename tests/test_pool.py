"""The pool's division of a tier, and the executor over a Runner that is made from parts."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from outsize.engine.engine import Engine
from outsize.memory.arena import Arena
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.space import Suballocator
from outsize.ops.batch import Batch, InputEmbeddings, Segment
from outsize.planning.planner import make_plan
from outsize.runtime.backends import CpuBackend
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner

TOKENS = [5, 9, 4, 7, 3]


class Recorded:
    """A cache that notes the most that it and its `peers` ever held together."""

    def __init__(self, least, total, peers):
        self.least_bytes, self.total_bytes, self._peers = least, total, peers
        self.size = self.peak = 0
        peers.append(self)

    def evict(self, room):
        self.size = min(self.size, room)

    def fill(self, room, on_read):
        self.size = room
        self.peak = max(self.peak, sum(each.size for each in self._peers))


def test_idle_caches_give_way_oldest_first_and_before_any_memory_is_touched():
    pool, members = Pool(100), [client := SimpleNamespace(size=10)]
    pool.add_client(client, 40)
    caches = a, b, c = [Recorded(5, total, members) for total in (40, 30, 45)]
    for cache in caches:
        assert pool.add_cache(cache) == (5, cache.total_bytes)
    for turn, sizes in (a, [40, 0, 0]), (b, [40, 30, 0]), (c, [15, 30, 45]), (a, [40, 5, 45]):
        pool.settle([turn])
        assert [cache.size for cache in caches] == sizes
    client.size = 40
    assert (pool.shortfall([a, b]), pool.spare([a, b], growth=20)) == (10, 30)
    pool.settle([b, a])
    assert [cache.size for cache in caches] == [30, 30, 0]
    assert max(cache.peak for cache in caches) == 100


def test_in_a_space_that_cannot_shrink_everyone_keeps_its_room():
    pool, client = Pool(100, Suballocator(Arena(100))), Recorded(0, 0, [])
    pool.add_client(client, 40)
    draft, model = Recorded(25, 25, []), Recorded(5, 90, [])
    assert [pool.add_cache(cache) for cache in (draft, model)] == [(25, 25), (35, 35)]
    for caches in [draft, model], [model]:
        pool.settle(caches)
        assert (draft.size, model.size, pool.shortfall(caches, growth=40)) == (25, 35, 0)


def logprobs(runner, tokens=TOKENS, embeddings=()):
    pages = [runner.store.kv.allocate()]
    batch = Batch([Segment(tokens, 0, pages, embeddings=embeddings)])
    rows = [row.logprobs.tolist() for row in runner.run(batch, range(len(tokens)))]
    runner.store.kv.free(*pages)
    return rows


def test_ready_embeddings_stand_for_their_tokens(tiny_folder):
    table = load_file(tiny_folder / "model.safetensors")["model.embed_tokens.weight"]
    with closing(Engine.open(str(tiny_folder), Options.parse())) as engine:
        expected = logprobs(engine.runner)
        for first, end in (1, 3), (0, 5):
            others = [0 if first <= place < end else token for place, token in enumerate(TOKENS)]
            given = [InputEmbeddings(first, table[TOKENS[first:end]], b"")]
            assert (
                logprobs(engine.runner, others, given)
                == expected
                != logprobs(engine.runner, others)
            )


@pytest.mark.usefixtures("miniature")
def test_slabs_that_their_owner_holds_are_used_where_they_lie(tiny_folder):
    with closing(Engine.open(str(tiny_folder), Options.parse())) as engine:
        expected = logprobs(engine.runner)
    planner = ModelPlanner.open(str(tiny_folder), Options.parse())
    model, source = planner.files.model, planner.files.open_file()
    slabs = [slab for weight in model.weights for slab in weight.slabs]
    held = {slab: Arena(slab.size) for slab in slabs[::2]}
    for slab, arena in held.items():
        source.read(slab, arena.address)

    pins = PinOrder(model.weights, lambda slab: held[slab].address if slab in held else None)
    needs, cpu = replace(planner.needs(), pins=pins), planner.files.options.processor.start()
    plan = make_plan(needs, planner.files.budget())
    runner = Runner(model, needs, plan, Pool(plan.capacity), source, CpuBackend(cpu))
    with closing(runner):
        assert logprobs(runner) == expected
        assert runner.store.weights.size == sum(slab.size for slab in slabs[1::2])
        runner.forget_weights()
        assert runner.store.weights.size == 0
        assert logprobs(runner) == expected
        for arena in held.values():
            arena.keep_first(0)
        assert logprobs(runner) != expected
