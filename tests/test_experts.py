"""The cache of experts: what it keeps, what it prefetches, and that it changes no bit."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.bench import Bench
from support.driving import edit_json, flip_byte, greedy, signature

from outsize import LLM, OutsizeError
from outsize.engine.engine import Engine
from outsize.formats.layouts import BF16, Q4Z
from outsize.memory.arena import footprint
from outsize.ops.layers import Linear, MoE
from outsize.runtime.options import Options

pytestmark = pytest.mark.usefixtures("miniature")


@pytest.fixture
def folder(save):
    return save(tiny.random_model("granitemoe"))


def opened(folder, experts):
    """With room for about so many of the 18."""
    with closing(Engine.open(str(folder), Options.parse())) as whole:
        plan, size = whole.runner.plan, whole.runner.store.experts.size // 18
    ram = plan.weights - (18 - experts) * size + 200_000
    return closing(Engine.open(str(folder), Options.parse(ram=ram, max_model_len=64)))


def cached(cache):
    return set(filter(cache.slot, range(len(cache.scores))))


def reply(engine, tokens=20):
    request = engine.submit([5, 6, 7], greedy(tokens, ignore_eos=True))
    while engine.busy:
        engine.step()
        store = engine.runner.store
        held = footprint(store.weights.pinned_bytes) + store.experts.size + store.kv.size
        assert held + store.workspace.size <= store.pool.capacity
    return request.result.outputs[0].token_ids, request.result.outputs[0].cumulative_logprob


def test_any_number_of_experts_in_memory_gives_the_same_bits(folder):
    with opened(folder, 30) as engine:
        expected, cache = reply(engine), engine.runner.store.experts
        assert (cache.slots, cache.misses) == (18, 0)
    slots, misses = [], []
    for experts in -1, 4, 12:
        with opened(folder, experts) as engine:
            assert reply(engine) == expected
            cache = engine.runner.store.experts
            slots.append(cache.slots)
            misses.append(cache.misses)
            assert cache.prefetched or experts < 4
    assert slots[0] < 3  # Fewer than one token needs, so a layer takes several waves.
    assert misses[0] > misses[1] > misses[2]


def test_the_cache_is_warm_after_a_restart(folder, cache_dir):
    with opened(folder, 6) as engine:
        reply(engine, 40)
        scores = engine.runner.store.experts.scores.copy()
    with opened(folder, 6) as engine:
        cache = engine.runner.store.experts
        assert cached(cache) == set(scores.argsort()[-cache.slots :].tolist())
    (path,) = cache_dir.glob("experts/*.json")
    shutil.copy(Path(__file__).parent / "fixtures/experts-v1.json", path)
    with opened(folder, 3) as engine:
        assert {13, 17} <= cached(engine.runner.store.experts)
    for damage in {"version": 2}, {"version": 1, "scores": [1, "x"]}:
        edit_json(path, **damage)
        with opened(folder, 3) as engine:
            assert not engine.runner.store.experts.scores.any()


def test_a_damaged_expert_is_never_used(folder, cache_dir, call):
    call("pack", folder)
    (path,) = cache_dir.glob("models/*/weights.outsize")
    with opened(folder, 2) as engine:
        for offset in range(0, path.stat().st_size, 4096):
            flip_byte(path, offset)
        with pytest.raises(OutsizeError, match="fails its checksum"):
            reply(engine)


def test_a_stack_in_shards_and_one_that_is_missing(save, folder):
    sharded = save(tiny.random_model("granitemoe"), max_shard_size="100KB")
    assert signature(sharded) == signature(folder)
    tensors = load_file(path := folder / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.output_linear.weight"]
    save_file(tensors, path)
    with pytest.raises(OutsizeError, match=r"lacks model.layers.1.block_sparse_moe.output_linear"):
        LLM(folder)


@pytest.mark.parametrize("format", [BF16, Q4Z])
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_operation_against_its_reference(format, tokens):
    torch.manual_seed(tokens)
    bench = Bench()

    def matrices(*shape):
        return [Linear(bench.matrix(torch.randn(shape), format)) for _ in range(5)]

    router = torch.randn(5, 40)
    router[3] = router[1]  # A tie.
    scorer = Linear(bench.matrix(router, BF16))
    layer = MoE(scorer, matrices(70, 40), matrices(70, 40), matrices(40, 70), 3, tokens == 1)
    x = torch.randn(tokens, 40) / 8
    bench.check(lambda ops: ops.moe(x, layer), tolerance=5e-3 if format.takes_int8 else 2e-5)


def test_a_prompt_is_scored_under_a_latency_target_while_experts_stream(folder):
    with opened(folder, 6) as engine:
        engine.step_time.target = 1e-3
        request = engine.submit(list(range(20)), greedy(1, prompt_logprobs=0))
        while engine.busy:
            engine.step()
    assert len(request.result.prompt_logprobs) == 20
