"""A mixture whose experts stream reads each of them once for a long prompt."""

from contextlib import closing

import pytest
import torch
from support import tiny
from support.driving import greedy
from transformers import AutoConfig

from outsize.engine.engine import Engine
from outsize.formats.layouts import BF16, F16
from outsize.memory.weight import Weight
from outsize.models.families import build_model, read_config
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget
from outsize.planning.planner import make_plan
from outsize.runtime.options import Options
from outsize.system.sizes import GIB, MIB

LAYERS, EXPERTS, TOKENS = 12, 48, 1024


@pytest.fixture(scope="module")
def needs():
    """Qwen3-30B-A3B with half of its layers, and without its values."""
    shape = {"num_hidden_layers": 24, "head_dim": 128, "max_position_embeddings": 32768}
    config = read_config(AutoConfig.for_model("qwen3_moe", **shape).to_dict())
    return Needs.of(build_model(config, lambda *what: Weight.lay_out(*what, BF16, "original")), F16)


def plan_for(needs, gibibytes, long_steps=True, disk=100 * GIB):
    return make_plan(needs, Budget(int(gibibytes * GIB), 350 * MIB, 8, spill_disk=disk), long_steps)


def test_a_step_grows_with_what_is_absent_as_far_as_the_budget_allows(needs):
    steps = {size: plan_for(needs, size).step_tokens for size in (40, 28, 24, 8, 3.5)}
    assert steps[40] == steps[28] == 512 < steps[24] < steps[8] > steps[3.5]
    assert plan_for(needs, 8, long_steps=False).step_tokens == 512
    assert plan_for(needs, 1, long_steps=False).step_tokens < plan_for(needs, 1).step_tokens <= 512


@pytest.mark.parametrize("disk", [0, 100 * GIB])
@pytest.mark.parametrize("size", [1, 1.5, 2.25, 3])
def test_it_costs_no_context(needs, size, disk):
    long, short = (plan_for(needs, size, each, disk) for each in (True, False))
    assert (long.max_model_len, bool(long.spill)) == (short.max_model_len, bool(short.spill))


def prefill(engine, seed):
    """Gives the reply, and how many experts were read for it."""
    prompt = torch.randint(tiny.VOCAB_SIZE, [TOKENS], generator=torch.manual_seed(seed))
    before = engine.runner.store.experts.loads
    request = engine.submit(prompt.tolist(), greedy(1))
    while engine.busy:
        engine.step()
    return request.result.outputs[0].cumulative_logprob, engine.runner.store.experts.loads - before


def test_a_prompt_reads_only_the_absent_experts_and_those_once(save, miniature):
    shape = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 64}
    model = tiny.random_model(
        "granitemoe", num_hidden_layers=LAYERS, max_position_embeddings=2 * TOKENS, **shape
    )
    options = {"ram": "32MiB", "prompt_cache": False}
    with closing(Engine.open(str(save(model)), Options.parse(**options))) as engine:
        cache = engine.runner.store.experts
        engine.step_time.target = 1e-6  # As a server has, which cuts no step while nobody streams.
        for seed in range(3):
            _, reads = prefill(engine, seed)
            absent = LAYERS * EXPERTS - cache.slots
            # The first layers find no earlier one to take room from.
            assert absent // 2 < reads <= absent + 3 * EXPERTS < LAYERS * EXPERTS
        engine.scheduler.step_tokens = TOKENS // 4
        assert prefill(engine, 4)[1] > 2 * reads
