"""Qwen 4's n-grams, and the forms that their table takes. Other tests cover it as any family."""

import json
import random
from collections import Counter
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ranked, rewarding, tiny, tuning
from support.driving import edit_json, prompt_logprobs, signature, smallest_budget
from support.jumbling import alone, jumbled, random_requests, repetitive
from support.marks import thorough
from transformers import AutoConfig, AutoModelForCausalLM

import outsize
from outsize import LLM, OutsizeError
from outsize.engine.engine import Engine
from outsize.formats.layouts import BF16
from outsize.memory import usage
from outsize.memory.weight import Role, Weight
from outsize.models.families import build_model, read_config
from outsize.runtime.options import Options
from outsize.system.sizes import MIB

FAMILY, PLE = "qwen4_exp_text", "model.layers.0.ple.ple_embedding"
MACHINE = """cores = 16
ram = "32GiB"
disk = "8TiB"
memory_gb_s = 80
fp32_gflops = 1500
int8_gops = 6000
drive_read_gb_s = 5
drive_write_gb_s = 3
"""
GPU = '[gpu]\nvram = "8GiB"\nmemory_gb_s = 900\nbf16_tflops = 100\nbus_gb_s = 25\n'


@pytest.fixture
def folder(save):
    return save(tiny.random_model(FAMILY, num_hidden_layers=2))


def rewrite(folder, change):
    change(tensors := load_file(path := folder / "model.safetensors"))
    save_file(tensors, path, {"format": "pt"})


def shards(tensors):
    return sorted(name for name in tensors if ".shard_" in name)


def test_the_end_of_a_text_hides_the_tokens_before_it(save):
    model = tiny.random_model(FAMILY, num_hidden_layers=2, ngram_size=5, ple_embed_dim=48)
    tokens = random.Random(0).choices([tiny.EOS, 5, 6, 200, 274], k=60)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    with LLM(save(model), kv_cache="f32") as llm:
        llm._engine.scheduler.step_tokens = 3  # Fewer than an n-gram has.
        found = prompt_logprobs(llm, tokens, tiny.VOCAB_SIZE)
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-4)


def test_the_table_may_be_one_tensor_or_packed(folder, miniature, call, tmp_path):
    def join(tensors):
        parts = [tensors.pop(name) for name in shards(tensors)]
        tensors[f"{PLE}.ngram_embedding.weight"] = torch.cat(parts)

    expected = signature(folder)
    assert call("pack", folder, "--out", tmp_path / "packed").code == 0
    rewrite(folder, join)
    assert signature(folder) == signature(tmp_path / "packed") == expected


def test_a_table_in_fp8_has_one_scale_for_all_its_parts(folder):
    def store(form):
        def change(tensors):
            for name in shards(tensors):
                tensors[name] = form(codes.setdefault(name, (tensors[name].float() * 8).to(fp8)))
            tensors[f"{PLE}.ngram_embedding.weight_scale"] = torch.tensor([0.375]).bfloat16()

        rewrite(folder, change)

    codes, fp8 = {}, torch.float8_e4m3fn
    store(lambda x: x.float() * 0.375)
    expected = signature(folder)
    store(lambda x: x)
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=blocks)
    assert signature(folder) == expected


def test_the_constants_are_those_of_the_published_checkpoint():
    """Qwen3.8-Flash-Next's config has no seed."""
    stored = {"model_type": FAMILY, "hidden_size": 2560, "num_hidden_layers": 2, "num_experts": 16}
    config = read_config(stored | {"ple_layer_ids": [2], "eos_token_id": 248044})
    model = build_model(config, partial(Weight.lay_out, source=BF16, precision="original"))
    constants = {name.rpartition(".")[2]: stack.values for name, stack in model.stacks.items()}
    assert constants["layer_multipliers"] == [23703573157769, 20109073645365, 8052911324071]
    assert constants["ngram_heads_offsets"][:4] == [0, 20000003, 40000026, 60000059]


def test_constants_that_the_config_does_not_give_are_refused(folder):
    expected, multipliers = signature(folder), tuning.tensors(folder)[f"{PLE}.layer_multipliers"]
    edit_json(folder / "config.json", seed=5)
    with pytest.raises(OutsizeError, match=f"layer_multipliers .* is .{multipliers[0]}"):
        LLM(folder)
    edit_json(folder / "config.json", ple_layer_multipliers=multipliers.tolist())
    assert signature(folder) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"ngram_size": 9, "ple_embed_dim": 48},
        {"ngram_vocab_size_base": 1 << 40},
        {"heads_per_ngram": 4096, "ple_embed_dim": 8192},
        {"ple_head_vocab_sizes": [3, 0, 5, 7]},
        {"ple_table_rows": 10},
        {"eos_token_id": tiny.VOCAB_SIZE},
    ],
    ids=str,
)
def test_a_config_of_nonsense_is_refused(changes, call, tmp_path):
    config = tiny.SHAPE | tiny.MIXTURES[FAMILY] | {"num_hidden_layers": 2, "model_type": FAMILY}
    (path := tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert "Cannot run the model's config.json" in call("plan", path).err


@pytest.mark.parametrize(
    ("hardware", "given"),
    [(MACHINE, []), thorough(MACHINE + GPU, []), thorough(MACHINE, ["--train", "--lora-rank=8"])],
    ids=["cpu", "gpu", "lora"],
)
def test_a_plan_does_not_grow_with_the_table(hardware, given, call, tmp_path, monkeypatch):
    def plan(rows):
        config = AutoConfig.for_model(FAMILY, ngram_vocab_size_base=rows, **shape)
        config.save_pretrained(place := tmp_path / str(rows))
        (place / "machine.toml").write_text(hardware)
        done = call("plan", place, "--hardware", place / "machine.toml", "--json", *given)
        with torch.device("meta"):
            return json.loads(done.out), AutoModelForCausalLM.from_config(config).num_parameters()

    def spared(name):
        def get(weight):
            assert weight.role is not Role.TABLE, "a table's slabs were listed"
            return original.fget(weight)

        original = getattr(Weight, name)
        monkeypatch.setattr(Weight, name, property(get))

    shape = {key: value for key, value in tiny.QWEN4.items() if key.startswith("indexer")}
    shape |= {"indexer_head_dim": 256, "num_hidden_layers": 4, "num_experts": 16}
    shape |= {"ple_layer_ids": [2], "eos_token_id": 1, "dtype": "bfloat16"}
    monkeypatch.setattr(usage, "process_bytes", lambda: 300 * MIB)
    spared("slabs"), spared("sizes")
    (small, few), (large, many) = plan(10_000), plan(20_000_000)
    assert many - few > 40e9
    if not given:
        assert (small["parameters"], large["parameters"]) == (few, many)
        assert small["decode"] == large["decode"]
    varying = "tables", "on_drive"
    small, large = (
        {k: v for k, v in x["bytes"].items() if k not in varying} for x in (small, large)
    )
    assert small == large


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature", "eager")
@pytest.mark.parametrize("weights", ["original", "q4"])
def test_same_bits_under_chunking_prefix_reuse_and_speculation(weights, folder):
    rng, options, seen = random.Random(1), {"max_model_len": 640, "weights": weights}, Counter()
    requests = random_requests(rng)
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    tight = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    for varied in {"draft": folder}, {"ram": tight}:
        with closing(Engine.open(str(folder), Options.parse(**varied, **options))) as engine:
            assert jumbled(engine, requests, rng, seen) == expected
            seen += engine.speculator.draft_tokens
    assert all(seen[x] for x in ("batched", "cached", "accepted", "rejected")), seen


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("mode", ["pipeline", "tensor", "expert"])
def test_same_bits_over_ranks(mode, save):
    folder = save(tiny.random_model(FAMILY, ple_layer_ids=[1, 3]))
    options, requests = {"max_model_len": 640}, random_requests(random.Random(0))[:4]
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    each = folder, options | {"parallel": mode}, requests
    assert ranked.succeed(ranked.generate, each, each)[0] == expected


@pytest.mark.usefixtures("miniature", "fixed_rates")
@pytest.mark.parametrize("lora", [thorough({}), thorough({"lora_rank": 3})], ids=["full", "lora"])
def test_a_trainer_and_its_sampler_agree(lora, folder, tmp_path):
    """Completions are branches, whose first n-grams reach back into their prompt."""
    job, options = (folder, rewarding.PROMPTS, rewarding.varied), rewarding.STEPS | {"beta": 0.1}
    least = smallest_budget(
        lambda ram: outsize.rl(*job, tmp_path / "no", ram=ram, **options | lora)
    )
    runs = [outsize.rl(*job, tmp_path / str(x), ram=x, **options | lora) for x in (None, least)]
    assert rewarding.signature(runs[0]) == rewarding.signature(runs[1])
    assert {step["logprob_gap"] for step in tuning.metrics(runs[0])} == {0}
