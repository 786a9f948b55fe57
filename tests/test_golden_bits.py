"""Results are the very bits that were recorded, on every processor and under every budget.

A change of arithmetic must also change NUMERICS, since KV pages on disk depend on it. Then delete
fixtures/golden-bits.json, and run this file in one process with RECORD_GOLDEN_BITS=1.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import driving, gguf_files, rewarding, tiny, tuning
from support.marks import thorough

import outsize
from outsize import LLM, SamplingParams
from outsize.memory import weight
from outsize.system.sizes import KIB

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")

RECORD = Path(__file__).parent / "fixtures" / "golden-bits.json"
FAMILIES = {
    "dense": "llama",
    "windowed": "gemma3_text",
    "moe": "qwen3_moe",
    "biased-moe": "gpt_oss",
    "latent": "deepseek_v3",
    "recurrent": "qwen3_5_moe_text",
}


def uniform(shape, seed):
    """Within -1 and 1, from raw bits: torch's own distributions differ among processors."""
    bits = np.random.PCG64(seed).random_raw(tuple(shape)) >> np.uint64(56)
    return torch.from_numpy(bits.astype(np.float32) / 128 - 1)


def fixed_model(family, **config):
    model = tiny.random_model(family, dtype=torch.bfloat16, **config)
    buffers = [each for each in model.named_buffers() if "correction_bias" in each[0]]
    for name, values in [*model.named_parameters(), *buffers]:
        is_gain = "norm" in name and (family not in tiny.ZERO_CENTRED or "linear_attn" in name)
        centre = -2 if "A_log" in name else is_gain
        values.data.copy_((centre + uniform(values.shape, list(name.encode())) / 4).bfloat16())
    return model


def in_mxfp4(folder):
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape, seed = (experts, rows, columns // 32), list(name.encode())
        tensors[f"{name}_blocks"] = (128 * uniform((*shape, 16), seed) + 128).to(torch.uint8)
        tensors[f"{name}_scales"] = (2 * uniform(shape, seed) + 122).to(torch.uint8)
    save_file(tensors, path, {"format": "pt"})
    driving.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def in_fp8(folder):
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        scales = uniform((rows // 16, columns // 128), list(name.encode()))
        tensors[f"{name}_scale_inv"] = (3 + scales) / 512
    save_file(tensors, path, {"format": "pt"})
    quantisation = {"quant_method": "fp8", "weight_block_size": [16, 128]}
    driving.edit_json(folder / "config.json", quantization_config=quantisation)
    return folder


@pytest.fixture
def check(request):
    """Compares a result with the one that is recorded for this test."""

    def compare(result):
        name, known = request.node.name, json.loads(RECORD.read_text()) if RECORD.exists() else {}
        digest = hashlib.sha256(repr(result).encode()).hexdigest()[:24]
        if os.environ.get("RECORD_GOLDEN_BITS") and name not in known:
            RECORD.write_text(json.dumps(known := known | {name: digest}, indent=2) + "\n")
        assert digest == known[name]

    return compare


def check_generation(check, model, **options):
    options |= {"max_model_len": 128}
    least = driving.smallest_budget(lambda ram: LLM(model, ram=ram, **options))
    prompts = [driving.ids(range(3, 3 + length)) for length in (70, 37, 1)]
    params = SamplingParams(n=2, seed=1, max_tokens=8, prompt_logprobs=0, ignore_eos=True)
    for ram in None, least + 40 * KIB:
        with LLM(model, ram=ram, **options) as llm:
            results = llm.generate(prompts, params)
        scored = [row for each in results for row in each.prompt_logprobs[1:]]
        replies = [(o.token_ids, o.cumulative_logprob) for each in results for o in each.outputs]
        check([[each.logprob for row in scored for each in row.values()], replies])


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    ("weights", "kv_cache"), [("original", "f16"), ("q8", "f32"), ("q4", "q8")]
)
def test_generation(kind, weights, kv_cache, save, check):
    check_generation(check, save(fixed_model(FAMILIES[kind])), weights=weights, kv_cache=kv_cache)


@pytest.mark.parametrize("format", ["gguf", "fp8", "mxfp4", "gguf-int8"])
def test_generation_from_quantised_files(format, save, check, tmp_path, monkeypatch):
    monkeypatch.setattr(weight, "SLAB_BYTES", 32 * KIB)
    if format.startswith("gguf"):
        model = fixed_model("qwen3_moe", **gguf_files.SHAPE, moe_intermediate_size=256)
        kinds = "Q4_K", "Q8_0", "Q6_K", "Q4_0", "Q5_K"
        gguf_files.write(model, path := tmp_path / "model.gguf", kinds)
    elif format == "fp8":
        path = in_fp8(save(fixed_model("llama", **gguf_files.SHAPE, num_hidden_layers=2)))
    else:
        path = in_mxfp4(save(fixed_model("gpt_oss", hidden_size=96, intermediate_size=160)))
    check_generation(check, path, activations="auto" if "int8" in format else "fp32")


def check_run(check, run, model, tmp_path, figures, **options):
    least = driving.smallest_budget(lambda ram: run(model, tmp_path / "none", ram=ram, **options))
    for ram in None, least + 40 * KIB:
        out = run(model, tmp_path / f"out-{ram}", ram=ram, **options)
        steps = [[step[name] for name in figures] for step in tuning.metrics(out)]
        tensors = sorted(tuning.tensors(out).items())
        check([steps, [(name, x.view(torch.uint8).numpy().tobytes()) for name, x in tensors]])


@pytest.mark.parametrize(
    ("kind", "lora_rank", "weights"),
    [
        *((kind, None, None) for kind in ("dense", "moe", "latent", "recurrent")),
        ("windowed", 4, "q8"),
        ("biased-moe", 4, "q4"),
        thorough("latent", 4, None),
        thorough("recurrent", 4, "q8"),
    ],
)
def test_training(kind, lora_rank, weights, save, check, tmp_path):
    def run(model, out, **options):
        return outsize.train(model, tuning.chats(4, longest=20), out, **options)

    options = {"lora_rank": lora_rank, "weights": weights, "batch_size": 2, "max_steps": 2}
    model = save(fixed_model(FAMILIES[kind]))
    check_run(check, run, model, tmp_path, ["loss", "grad_norm"], lr=1e-2, **options)


@pytest.mark.parametrize(
    ("kind", "lora_rank"),
    [("dense", None), ("moe", 4), thorough("moe", None), thorough("latent", 4), ("recurrent", 4)],
)
def test_reinforcement_learning(kind, lora_rank, save, check, tmp_path):
    def run(model, out, **options):
        return outsize.rl(model, rewarding.PROMPTS, rewarding.varied, out, **options)

    options = rewarding.STEPS | {"max_steps": 2, "lora_rank": lora_rank, "temperature": 0.8}
    figures = ["loss", "grad_norm", "reward", "logprob_gap"]
    check_run(check, run, save(fixed_model(FAMILIES[kind])), tmp_path, figures, **options)
