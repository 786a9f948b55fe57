"""Features compose: any combination of them gives the bits of a plain run, or is one of three that
are refused."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import pytest
import torch
from support import ranked, tiny
from support.adapters import save_adapter
from support.driving import greedy
from support.jumbling import outcome, repetitive
from support.marks import thorough

from outsize import OutsizeError, SamplingParams
from outsize.engine.engine import Engine
from outsize.engine.request import NO_PAGE
from outsize.errors import BudgetError
from outsize.memory import kv
from outsize.planning import self_draft
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import lead_or_follow
from outsize.system.sizes import KIB, MIB

pytestmark = pytest.mark.usefixtures("miniature")

FAMILIES = {
    "full": ["llama", "qwen3_moe"],
    "windowed": ["gemma3_text", "gpt_oss"],
    "latent": ["deepseek_v3"],
    "recurrent": ["qwen3_5_text", "qwen3_5_moe_text"],
}
PLACEMENTS = "gpu", "hybrid", "dynamic"
BUDGETS = [int(8 * MIB * 0.95**n) for n in range(90)]
USUAL_SEEDS = 7, 9, 10, 25, 33, 91, 108


class Combination(NamedTuple):
    cache: str
    family: str
    weights: str
    kv_cache: str
    streams: bool  # Whether the budget is too small for the weights,
    spills: bool  # and for the keys and values.
    placement: str | None
    speculation: str | None
    adapter: bool
    disk: bool
    parallel: str | None

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        while True:
            cache, placement = rng.choice(list(FAMILIES)), rng.choice([None, None, *PLACEMENTS])
            speculation = rng.choice([None, "lookup", "own q4", "other model"])
            family, drafts_itself = rng.choice(FAMILIES[cache]), speculation == "own q4"
            modes = ["pipeline", "tensor"] + ["expert"] * (family in tiny.MIXTURES)
            drawn = cls(
                cache,
                family,
                "original" if drafts_itself else rng.choice(["original", "q8", "q4"]),
                rng.choice(["f16", "f32", "q8"]),
                drafts_itself or placement == "hybrid" or rng.random() < 0.5,
                rng.random() < 0.5,
                placement,
                speculation,
                rng.random() < 0.5,
                rng.random() < 0.5,
                rng.choice([None, None, *modes]),
            )
            # Half of a tiny gpt_oss is mostly biases, so no budget would suit its draft.
            too_small = drafts_itself and family == "gpt_oss" and drawn.parallel in modes[:2]
            # Nor would any suit one beside a tiny recurrent mixture's spilled pages.
            too_small |= (
                drafts_itself
                and drawn.spills
                and family == "qwen3_5_moe_text"
                and drawn.parallel == "expert"
            )
            if not (drawn.is_refused or too_small):
                return drawn

    @property
    def is_refused(self):
        """docs/parallel.md has the reasons. The third concerns a model that is already packed."""
        cpu_helps = self.placement in ("hybrid", "dynamic")
        return (cpu_helps and self.parallel in ("tensor", "expert")) or (
            self.leaves_weights_to_cpu and self.speculation == "own q4"
        )

    @property
    def leaves_weights_to_cpu(self):
        return self.placement == "hybrid"

    @property
    def moves_sequences(self):
        """Pages spill only if RAM cannot hold a whole sequence for the CPU."""
        return self.placement == "dynamic" and not self.spills

    @property
    def context(self):
        return 4096 if self.spills else 256

    def is_met_by(self, planner, plan):
        follows_experts = self.parallel == "expert" and not planner.files.options.ranks.leads
        on_cpu = bool(plan.cpu and plan.cpu.names)
        crowded = not plan.gpu and plan.weights + plan.kv_bytes(1, 200) > plan.capacity
        streams = on_cpu or plan.streamed or (crowded and not self.spills)
        if on_cpu != self.leaves_weights_to_cpu or (self.streams and not streams):
            return False
        if self.speculation == "own q4" and not planner.draft:
            return False
        if self.moves_sequences and plan.kv_groups.tokens_in(plan.kv_pages) > self.context + 60:
            return False
        if plan.spill and plan.spill.resident_pages > (96 if planner.draft else 32):
            return False  # The prompt would take too long.
        return follows_experts or bool(plan.spill) == self.spills


def plan_within_largest_budgets(drawn):
    """Makes each rank find the largest budgets under which it plans for the drawn features."""
    plan = ModelPlanner.plan

    def searching(planner):
        budgets = product([None], BUDGETS)
        if drawn.placement:
            spills_from_ram = drawn.placement == "dynamic" and drawn.spills
            budgets = product(BUDGETS[::2], BUDGETS[20::3] if spills_from_ram else [64 * MIB])
        for vram, ram in budgets:
            planner.files.options = replace(planner.files.options, ram=ram)
            if planner.accelerator:
                planner.accelerator.vram = vram
            try:
                if drawn.is_met_by(planner, found := plan(planner)):
                    return found
            except BudgetError:
                continue
        raise AssertionError(f"No budget gives {drawn}")

    ModelPlanner.plan = searching


def waves(drawn, longest):
    """Lists of requests that arrive together, each a prompt, its parameters and its adapter."""
    text = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=longest)
    sampled = SamplingParams(n=2, seed=1, max_tokens=5, logprobs=1, ignore_eos=True)
    plain, own = replace(sampled, n=3, logprobs=None), "own" if drawn.adapter else None
    short = [(text[:70], sampled, own), (text[:70], sampled, None)]
    long = [
        (text, sampled, own),
        (text[:150] + text[:9], plain, own),
        (text[1:100], plain, None),
        (text[2:34], greedy(3, prompt_logprobs=1), own),
    ]
    return [[(*repetitive(0.9), own)], short, long, short]


def answer(engine, requests, seen):
    submitted = [engine.submit(tokens, params, adapter=name) for tokens, params, name in requests]
    while engine.busy:
        engine.step()
        seen["model drafted"] += engine.runner.draft_is_loaded
        for seq in engine.scheduler.running:
            seen["on host"] += seq.on_host
            seen["freed a window"] += NO_PAGE in seq.kv.table[: seq.kv.full_rows * seq.kv.groups]
    seen["reused"] += sum(request.result.num_cached_tokens for request in submitted)
    return list(map(outcome, submitted))


def run(drawn, folder, options):
    """On each rank. Gives the outcomes, and counts of what happened on the way."""
    found, seen = [], Counter()
    self_draft.LEAST_GAIN = 0 if drawn.speculation == "own q4" else float("inf")
    plan_within_largest_budgets(drawn)

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            spill = engine.runner.plan.spill
            seen["longest"] = max(230, 16 * spill.resident_pages + 60 if spill else 0)
            *first, last = waves(drawn, seen["longest"])
            found.extend(answer(engine, requests, seen) for requests in first)
            assert not engine.scheduler.cache.in_use
            engine._stepper.reset()  # So that only the disk has the last prompts.
            found.append(answer(engine, last, seen))
            runner, store = engine.runner, engine.runner.store
            seen["streamed"] = store.weights.streamed_bytes + store.experts.misses
            seen["shared"] = bool(runner.plan.cpu and runner.plan.cpu.shared)
            seen["cpu's weights"] = bool(runner.plan.cpu and runner.plan.cpu.names)
            seen["spilled"] = store.spilled.read_bytes if store.spilled else 0
            seen["restored"] = engine.scheduler.cache.prompt_tokens["disk"]
            seen["drafted"] = engine.speculator.draft_tokens.total() if engine.speculator else 0
            seen["ranks"] = runner.ranks.size > 1
            seen["gpu"] = bool(runner.plan.gpu)

    lead_or_follow(str(folder), Options.parse(**options), lead)
    return found, seen


def chosen(family, placement, parallel, weights="original", cache="recurrent", **others):
    """For a family that no seed draws."""
    usual = "f16", True, False, placement, "lookup", True, True, parallel
    drawn = Combination(cache, family, weights, *usual)._replace(**others)
    return pytest.param(drawn, marks=pytest.mark.thorough, id=f"{family}-{placement}-{parallel}")


CHOSEN = [
    chosen("nemotron_h", "gpu", "expert"),
    chosen("nemotron_h", "dynamic", None),
    chosen("nemotron_h", "hybrid", None, "q8"),
    chosen("nemotron_h", None, "pipeline"),
    chosen("kimi_linear", "dynamic", "pipeline"),
    chosen("deepseek_v4", "gpu", "expert", adapter=False),
    chosen("deepseek_v4", "hybrid", None, "q8", adapter=False),
    chosen("deepseek_v4", None, "pipeline", adapter=False, kv_cache="q8"),
    chosen("deepseek_v4", None, "tensor", adapter=False, speculation="other model"),
    # These GPUs hold one state, so most sequences run in RAM, whose pages are not kept on disk.
    chosen("glm5_next_text", "dynamic", None, disk=False),
    chosen("qwen4_moe_text", "dynamic", "pipeline", disk=False),
    chosen("glm5_next_text", None, "expert", speculation="other model"),
    chosen("glm5_next_text", "gpu", "tensor", "q4"),
    chosen("glm_moe_dsa", "gpu", "pipeline", cache="latent", spills=True),
    chosen("deepseek_v32", None, "expert", cache="latent", spills=True, kv_cache="q8"),
    chosen("qwen4_exp_text", None, "expert", "q4"),
    chosen("minimax_m2", "hybrid", None, cache="full"),
    chosen("qwen3_5_moe_text", None, "context", spills=True, speculation="other model"),
    chosen("gpt_oss", "gpu", "context", cache="windowed", spills=True, kv_cache="q8"),
    chosen("llama", None, "context", cache="full", speculation="own q4"),
    chosen("deepseek_v4", "gpu", "context", adapter=False),
]


@pytest.mark.parametrize(
    "seed", [n if n in USUAL_SEEDS else thorough(n) for n in range(120)] + CHOSEN
)
def test_the_bits_of_a_plain_run(seed, save, tmp_path, monkeypatch):
    print(drawn := seed if isinstance(seed, Combination) else Combination.draw(seed))
    shape = {"num_hidden_layers": 4, "intermediate_size": 104, "max_position_embeddings": 4096}
    if drawn.weights != "original":  # Or there would be too little of it to stream.
        shape |= {"intermediate_size": 184, "moe_intermediate_size": 184}
    folder = save(model := tiny.random_model(drawn.family, **shape))
    options = {"weights": drawn.weights, "kv_cache": drawn.kv_cache, "max_model_len": drawn.context}
    if drawn.adapter:
        save_adapter(model, tmp_path / "own", target_modules=["o_proj"])
        options["lora"] = {"own": tmp_path / "own"}
    varied = {"placement": drawn.placement, "parallel": drawn.parallel, "threads": 1}
    varied |= {"prompt_cache": drawn.disk, "speculation": "auto" if drawn.speculation else "off"}
    if drawn.speculation == "other model":
        varied["draft"] = save(tiny.random_model(**shape | {"num_hidden_layers": 1}))

    each = [(drawn, folder, options | varied)] * (2 if drawn.parallel else 1)
    found, seen = ranked.succeed(run, *each)

    monkeypatch.setattr(kv, "MOST_GROUPS", 0)  # So the plain run frees no window.
    plain = Options.parse(**options, speculation="off", threads=1)
    with closing(Engine.open(str(folder), plain)) as engine:
        expected = [
            [answer(engine, [request], Counter())[0] for request in requests]
            for requests in waves(drawn, seen["longest"])
        ]
    assert found == expected
    adapted, bare = found[-1]
    assert (adapted != bare) == drawn.adapter
    events = {
        "freed a window": drawn.cache == "windowed",
        "cpu's weights": drawn.leaves_weights_to_cpu,
        "gpu": bool(drawn.placement),
        "spilled": drawn.spills,
        "restored": drawn.disk,
        "drafted": bool(drawn.speculation),
        "model drafted": drawn.speculation in ("own q4", "other model"),
        "ranks": bool(drawn.parallel),
    }
    assert {event: bool(seen[event]) for event in events} == events
    assert seen["on host"] or not drawn.moves_sequences
    assert seen["streamed"] or seen["shared"] or drawn.leaves_weights_to_cpu or not drawn.streams


def test_the_usual_seeds_draw_every_feature():
    usual, many = (
        zip(*map(Combination.draw, seeds), strict=True) for seeds in (USUAL_SEEDS, range(120))
    )
    for name, some, every in zip(Combination._fields, usual, many, strict=True):
        assert name == "family" or set(some) >= set(filter(None, every)), name


@pytest.mark.parametrize("parallel", ["tensor", "expert", "context"])
@pytest.mark.parametrize("placement", ["hybrid", "dynamic"])
def test_ranks_that_share_a_block_must_round_alike(parallel, placement, monkeypatch):
    for name, value in ("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", ""), ("MASTER_PORT", ""):
        monkeypatch.setenv(name, value)
    with pytest.raises(OutsizeError, match="needs GPUs alone"):
        Options.parse(parallel=parallel, placement=placement)


def test_compressed_rows_cannot_be_cut(save, tmp_path):
    folder, packed = save(tiny.random_model(dtype=torch.bfloat16)), tmp_path / "packed"
    pack(ModelFiles(str(folder), Options.parse(ram=500 * KIB, max_model_len=64)), packed)
    each = [(packed, {"parallel": "tensor"}, [None], greedy())] * 2
    assert all("rows cannot be cut" in str(x) for x in ranked.outcomes(ranked.complete, *each))
