"""Layers that a pass goes through several times: their streaming, its forecast, and training."""

from contextlib import closing

import pytest
from support import tiny, tuning
from support.driving import greedy, smallest_budget
from support.marks import thorough

import outsize
from outsize.engine.engine import Engine
from outsize.formats.layouts import F16
from outsize.memory.pin_order import scan_order
from outsize.memory.ring import SlabRing
from outsize.memory.weight import Role
from outsize.planning.demand import Demand
from outsize.planning.training import Search
from outsize.planning.training_plan import ActivationPolicy
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

FAMILY = "inkling2_loop_text"


@pytest.mark.usefixtures("miniature")
def test_the_ring_follows_the_loop_and_the_planner_counts_each_turn(save, monkeypatch):
    wide = {"head_dim": 30, "swa_head_dim": 44, "hidden_size": 90}
    folder = save(tiny.random_model(FAMILY, loop_num_passes=3, **wide))
    options = {"max_model_len": 32}
    ram = smallest_budget(lambda ram: outsize.LLM(folder, ram=ram, **options))
    taken, take = [], SlabRing.take
    monkeypatch.setattr(SlabRing, "take", lambda ring, slab: taken.append(slab) or take(ring, slab))
    with closing(Engine.open(str(folder), Options.parse(ram=ram, **options))) as engine:
        engine.submit([5] * 16, greedy(1))
        while engine.busy:
            engine.step()
        model, cache = engine.runner.model, engine.runner.store.weights
        assert taken == [slab for slab in scan_order(model.weights) if not cache.find(slab)]
        assert max(map(taken.count, taken)) == 3
        pinned = sum(bool(cache.find(slab)) for slab in model.pins.slabs)
        assert model.pins.streamed_bytes(pinned) == sum(slab.size for slab in taken)


def test_a_loop_is_pinned_first_and_costs_each_turn_s_arithmetic(save):
    def load(passes):
        folder = save(tiny.random_model(FAMILY, loop_num_passes=passes))
        return ModelFiles(str(folder), Options.parse()).model

    once, thrice = load(1), load(3)
    looped = [w for w in once.weights if ".layers.1." in w.name or ".layers.2." in w.name]
    more = Demand.of(thrice, F16).token_bytes - Demand.of(once, F16).token_bytes
    assert more == pytest.approx(2 * sum(once.use(w) * w.size for w in looped))
    names = {w.name for w in looped if w.role in (Role.PROJECTION, Role.LATENT)}
    scanned = set(scan_order(thrice.weights))
    claims = [slab.name in names for slab in thrice.pins.slabs if slab in scanned]
    assert claims == sorted(claims, reverse=True)


@pytest.mark.thorough
@pytest.mark.usefixtures("fixed_rates")
@pytest.mark.parametrize("lora_rank", [None, thorough(3)])
def test_gradients_do_not_depend_on_the_size_of_a_pass(lora_rank, save, monkeypatch, tmp_path):
    folder, rows = save(tiny.random_model(FAMILY)), tuning.chats(3, longest=6)
    found = []
    for sequences in 1, 3:

        def ample(search, sequences=sequences):
            return search.place(ActivationPolicy(sequences * search._needs.step.longest, 16, 0))

        monkeypatch.setattr(Search, "ample", ample)
        options = {"batch_size": 3, "max_steps": 2, "lr": 1e-2, "lora_rank": lora_rank}
        out = outsize.train(folder, rows, tmp_path / str(sequences), **options)
        found.append(tuning.signature(out))
    assert found[0] == found[1]
