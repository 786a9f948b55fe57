"""A checkpoint's layer for multi-token prediction drafts as it should, and changes no bit."""

import itertools
import random
import shutil
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import draft_layers, images, jumbling, quantising, ranked, tiny, vision
from support.adapters import save_adapter
from support.draft_layers import FAMILIES, Oracle, watching
from support.driving import flip_byte, greedy, smallest_budget
from support.marks import thorough

from outsize.engine.engine import Engine
from outsize.memory import weight
from outsize.ops.batch import Grid, InputEmbeddings
from outsize.planning import self_draft
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options

FEW_TOKENS = dict.fromkeys([5, 6], 20)  # So that a random layer is often right.
WHOLE_GROUPS = {"linear_value_head_dim": 16, "linear_key_head_dim": 16, "linear_num_value_heads": 8}
QUICK = "deepseek_v3", "deepseek_v4", "qwen3_5_text", "qwen4_exp_text"
EVERY_FAMILY = [each if each in QUICK else thorough(each) for each in FAMILIES]


@pytest.fixture(autouse=True)
def always_drafts(miniature, eager, monkeypatch):
    monkeypatch.setattr(self_draft, "LEAST_LAYER_GAIN", 0)
    monkeypatch.setattr(weight, "SLAB_BYTES", 16384)  # For matrices as wide as all the streams.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return draft_layers.save(tmp_path_factory.mktemp("layered"), "qwen3_5_moe_text")


def opened(model, **options):
    return closing(Engine.open(str(model), Options.parse(**options)))


def finish(engine, *prompts, count=10, **options):
    params = greedy(count, logit_bias=FEW_TOKENS, logprobs=1)
    requests = [engine.submit(prompt, params, **options) for prompt in prompts]
    while engine.busy:
        engine.step()
    return [request.result for request in requests]


def drafted(model, **options):
    """A reply, and the first logits of the layer, if it drafted."""
    with opened(model, **options) as engine, watching() as seen:
        (result,) = finish(engine, range(3, 40))
    return result.outputs, seen[0][2].tolist() if seen else None


def tight_budget(folder, **options):
    """About the least with which the layer drafts."""

    def drafts(ram):
        (planner := ModelPlanner.open(str(folder), Options.parse(ram=ram, **options))).plan()
        return planner.draft

    return next(filter(drafts, itertools.count(smallest_budget(drafts), 60_000)))


def assert_matches(oracle, seen, inputs=lambda tokens: ()):
    assert {0, 1, 2} <= {depth for _, depth, _ in seen}
    for tokens, depth, logits in [each for each in seen if each[1] < 3][::2]:
        expected = oracle.logits(tokens, depth, *inputs(tokens))
        torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_logits_match_transformers(family, tmp_path):
    """In a batch, after chunks of a prompt, after rejected tokens, and from the prefix cache."""
    folder, rng = draft_layers.save(tmp_path / "model", family), random.Random(0)
    prompts = [rng.choices(range(3, 200), k=length) for length in (70, 1)]
    with opened(folder, kv_cache="f32") as engine, watching() as seen:
        engine.scheduler.step_tokens = 29
        finish(engine, *prompts, count=8)
        assert finish(engine, [*prompts[0], 9, 9], count=5)[0].num_cached_tokens == 64
        assert min(engine.speculator.draft_tokens.values()) > 0
    assert_matches(draft_layers.oracle_for(folder, family), seen)


def test_it_sees_an_image_in_a_long_step(folder):
    oracle, rows = Oracle(folder), torch.randn(21, tiny.SHAPE["hidden_size"])

    def inputs(tokens):
        values = oracle.model.get_input_embeddings()(torch.tensor([tokens])).detach()
        values[0, :9], values[0, 128:140] = rows[:9], rows[9:]
        grid = [(128, 128 + row, 128 + column) for row in range(3) for column in range(4)]
        text = [(position,) * 3 for position in range(len(tokens) - 8)]
        return values, torch.tensor([*text[:128], *grid, *text[132:]]).T[:, None]

    with opened(folder, kv_cache="f32") as engine, watching() as seen:
        request = engine.input_processor.prepare(range(3, 145), greedy(6, logit_bias=FEW_TOKENS))
        request.embeddings = (
            InputEmbeddings(0, rows[:9], b"a"),
            InputEmbeddings(128, rows[9:], b"b"),
        )
        request.grids = [Grid(128, 3, 4)]
        engine.add(request)
        finish(engine)
    assert_matches(oracle, seen, inputs)


def test_beside_a_vision_tower(tmp_path):
    """The published checkpoints hold all three, and the layer's names lack the text half's."""
    vision.tiny_vlm(folder := tmp_path / "whole", "qwen3_5")
    layered = draft_layers.save(tmp_path / "text", "qwen3_5_text")
    layer = {n: x for n, x in load_file(layered / "model.safetensors").items() if "mtp" in n}
    save_file(load_file(path := folder / "model.safetensors") | layer, path)
    replies = []
    for speculation in "off", "auto":
        with opened(folder, speculation=speculation) as engine, watching() as seen:
            request = images.submit(engine, [images.asking("Look", vision.picture(50, 37))])
            finish(engine)
        replies.append(request.result.outputs)
    assert replies[0] == replies[1]
    assert seen


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("qwen3_5_text", 3),
        *(thorough(family, 7) for family in ("deepseek_v4", "nemotron_h", "qwen4_exp_text")),
        *(thorough(family, 5) for family in ("deepseek_v3", "glm5_next_text", "glm_moe_dsa")),
    ],
)
def test_same_bits_in_disorder(family, count, tmp_path):
    """Also at the least budget that drafts, and with the prompt cache on disk."""
    folder, rng = draft_layers.save(tmp_path / "model", family), random.Random(3)
    requests, seen = jumbling.random_requests(rng)[:count], Counter()
    alone = [*requests, *map(jumbling.repetitive, (0, 0.9))]
    expected = [jumbling.alone(folder, {}, *request) for request in alone]
    for given in {}, {"ram": tight_budget(folder), "prompt_cache": True}:
        with opened(folder, **given) as engine:
            assert jumbling.jumbled(engine, requests, rng, seen) == expected
            assert min(engine.speculator.draft_tokens.values()) > 0
            assert engine.runner.draft_layer
            assert bool(engine.runner.plan.streamed) == bool(given)
    assert seen["batched"]
    assert seen["cached"]


def test_drafts_are_the_same_whatever_streams_or_spills(tmp_path):
    folder = draft_layers.save(tmp_path / "model", "glm4_moe", num_key_value_heads=6)

    def logits(**options):
        with opened(folder, **options) as engine, watching() as seen:
            finish(engine, [n % 200 for n in range(300)], count=6)
            return [each.tolist() for *_, each in seen], engine.runner.plan

    ram = tight_budget(folder, kv_cache="f32")
    (expected, _), (tight, plan) = logits(kv_cache="f32"), logits(ram=ram, kv_cache="f32")
    assert plan.streamed
    assert plan.spill.resident_pages * 16 < 300
    assert tight == expected != []


def test_under_an_adapter(tmp_path):
    folder = draft_layers.save(tmp_path / "model", "glm4_moe")
    model = tiny.random_model("glm4_moe", num_hidden_layers=draft_layers.BLOCKS)
    save_adapter(model, tmp_path / "a", target_modules=["v_proj", "lm_head"])
    replies = []
    for speculation in "off", "auto":
        with opened(folder, lora=tmp_path / "a", speculation=speculation) as engine:
            replies.append([x.outputs for x in finish(engine, [4, 5], [9], adapter="a")])
    assert replies[0] == replies[1]
    assert engine.speculator.draft_tokens["accepted"]


@pytest.mark.parametrize("kind", ["fp8-block-128", thorough("modelopt-nvfp4"), thorough("awq-g64")])
def test_quantised_checkpoints(kind, tmp_path, monkeypatch):
    """Their config does not say that the layer's first projection is left in floats."""
    monkeypatch.setattr(weight, "SLAB_BYTES", 1 << 16)
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_attention_heads": 4}
    folder = draft_layers.save(tmp_path / "model", "qwen3_5_text", **sizes, **WHOLE_GROUPS)
    quantised, twin = quantising.quantise(folder, tmp_path, *quantising.KINDS[kind][:2])
    assert drafted(quantised, activations="fp32") == (expected := drafted(twin))
    assert expected[1]


def test_gguf(tmp_path):
    folder = draft_layers.save(tmp_path / "model", "glm4_moe", use_qk_norm=True)
    (reply,), logits = drafted(draft_layers.glm_as_gguf(folder, tmp_path / "model.gguf"))
    (expected,), expected_logits = drafted(folder)
    assert (reply.token_ids, logits) == (
        expected.token_ids,
        pytest.approx(expected_logits, abs=1e-3),
    )


@pytest.mark.parametrize("weights", ["original", "q4"])
def test_a_pack_keeps_the_layer(weights, folder, tmp_path, cache_dir, caplog):
    out = pack(ModelFiles(str(folder), Options.parse(weights=weights)), tmp_path / "packed")
    reply, logits = drafted(folder, weights=weights)
    assert logits
    assert drafted(out) == (reply, logits)
    assert len(list(cache_dir.glob("models/*"))) == (weights == "q4")
    assert not list(out.glob("*/tokenizer.json"))

    flip_byte(out / "mtp" / "weights.outsize", 10)
    assert drafted(out) == (reply, None)
    assert "fails its checksum" in caplog.text
    caplog.clear()
    shutil.rmtree(out / "mtp")  # As an earlier release packed it.
    assert drafted(out) == (reply, None)
    assert not caplog.text


@pytest.mark.parametrize("fault", ["absent", "incomplete", "misshapen"])
def test_a_model_runs_without_a_layer_that_is_not_sound(fault, folder, tmp_path, caplog):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    if fault == "misshapen":
        tensors["mtp.fc.weight"] = torch.zeros(3, 3)
    else:
        missing = "mtp." if fault == "absent" else "mtp.norm"
        tensors = {name: x for name, x in tensors.items() if not name.startswith(missing)}
    save_file(tensors, copy / "model.safetensors")
    assert drafted(copy) == (drafted(folder)[0], None)
    assert ("multi-token prediction" in caplog.text) == (fault != "absent")
    assert not (pack(ModelFiles(str(copy), Options.parse()), tmp_path / "out") / "mtp").exists()


@pytest.mark.parametrize("mode", ["pipeline", "tensor", "expert"])
@pytest.mark.thorough
def test_ranks_go_without_it(mode, folder):
    work = [None, None], greedy(6, logprobs=1)
    both = [(folder, {"parallel": mode}, *work)] * 2
    assert ranked.succeed(ranked.complete, *both) == ranked.complete(folder, {}, *work)


def test_another_draft_or_none_may_be_asked_for(folder, save):
    for options in {"speculation": "off"}, {"draft": save(tiny.random_model())}:
        assert drafted(folder, **options)[1] is None
