"""A GPU that reads a share of the weights in RAM, where they lie."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support import tiny
from support.marks import thorough
from support.native_kernels import NativeKernels
from support.replies import TOKENS, least, replies
from transformers import AutoConfig

from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

OPTIONS = {"placement": "gpu", "max_model_len": 64, "speculation": "off"}
PROMPTS = TOKENS[:40], TOKENS[5:9]
GRACE_HOPPER = Path(__file__).parents[2] / "examples" / "grace-hopper.toml"


def lies_in(allocations, address):
    try:
        allocations.view(address, 1)
    except (AssertionError, ValueError):
        return False
    return True


@pytest.mark.parametrize(
    ("family", "spare"), [("llama", None), thorough("llama", 260), ("qwen3_moe", 400)]
)
def test_kernels_read_both_memories_and_nothing_is_copied_twice(
    family, spare, save, simulate, rates, monkeypatch
):
    def noting(kernels, x, prepared, pairs, *others):
        slabs = [address for matrix, _ in pairs for address in matrix.slabs]
        seen.add(frozenset(lies_in(device.locked, address) for address in slabs))
        multiply(kernels, x, prepared, pairs, *others)

    folder = save(tiny.random_model(family, dtype=torch.bfloat16))
    expected, _ = replies(folder, PROMPTS, max_model_len=64)
    simulate(), rates(bus=5e11)  # Half as fast as the GPU's own memory.
    options = OPTIONS | {"compression": "off"}
    vram = spare and least("vram", folder, monkeypatch, **options) + spare * KIB
    device, seen, multiply = simulate(size=vram or 1 << 26), set(), NativeKernels.matmul
    device.is_coherent = True
    monkeypatch.setattr(NativeKernels, "matmul", noting)
    results, engine = replies(folder, PROMPTS, vram=vram, **options)
    plan = engine.runner.plan
    assert results == expected
    assert {True, False} in seen  # Within one kernel.
    copied = engine.runner.store.weights._source.bytes_from_drive
    assert copied == plan.weights - plan.gpu.in_place.size
    assert device.used == 0


def test_it_streams_as_any_gpu_if_ram_is_short(tiny_folder, simulate, rates, monkeypatch):
    simulate(), rates(bus=5e11)
    vram = least("vram", tiny_folder, monkeypatch, **OPTIONS) + 40 * KIB
    ram = least("ram", tiny_folder, monkeypatch, vram=vram, **OPTIONS) + 40 * KIB
    simulate().is_coherent = True
    options = Options.parse(vram=vram, ram=ram, **OPTIONS)
    with closing(Engine.open(str(tiny_folder), options)) as engine:
        assert engine.runner.plan.from_disk
        assert not engine.runner.plan.gpu.in_place


@pytest.mark.thorough
def test_the_share_follows_the_bandwidths(call, tmp_path):
    AutoConfig.for_model("llama", hidden_size=8192, intermediate_size=28672).save_pretrained(
        tmp_path
    )

    def plan(text):
        (tmp_path / "machine.toml").write_text(text)
        return call("plan", tmp_path, "--hardware", tmp_path / "machine.toml", "--json")

    text = GRACE_HOPPER.read_text()
    both, one = (json.loads(plan(text.replace("true", x)).out) for x in ("true", "false"))
    best = 380 / (380 + 0.8 * 4000)
    assert both["bytes"]["read_in_ram"] / both["bytes"]["weights"] == pytest.approx(best, abs=0.03)
    gain = both["decode"]["tokens_per_second"] / one["decode"]["tokens_per_second"]
    assert 1.05 < gain < 1 / (1 - best)
    assert "coherent must be true or false" in plan(text.replace("true", "1")).err
