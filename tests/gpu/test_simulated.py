"""The engine on a simulated accelerator, whose kernels are the CPU's: the bits must be too."""

import json
import re

import pytest
import torch
from support import tiny
from support.adapters import save_adapter
from support.driving import greedy, signature
from support.marks import thorough
from support.native_kernels import NativeKernels
from support.replies import TOKENS, least, replies

from outsize import LLM, OutsizeError
from outsize.gpu import cuda
from outsize.kernels.interface import KERNEL_NAMES
from outsize.memory import weight
from outsize.planning import forecast
from outsize.system.sizes import KIB

COPYING = {"device": "cuda", "placement": "gpu"}


@pytest.mark.parametrize(
    ("family", "dtype", "weights", "kv_cache"),
    [
        thorough("qwen3", torch.bfloat16, "original", "f16"),
        thorough("granite", torch.float32, "q4", "q8"),
        thorough("gpt_oss", torch.bfloat16, "original", "f16"),
        thorough("deepseek_v3", torch.float16, "q8", "f32"),
        thorough("deepseek_v32", torch.bfloat16, "original", "q8"),
        thorough("ministral3", torch.bfloat16, "original", "f16"),
        thorough("minimax_m2", torch.bfloat16, "original", "f16"),
        thorough("muse_glimmer_text", torch.bfloat16, "original", "f16"),
    ],
)
def test_the_same_bits_within_any_budgets(
    family, dtype, weights, kv_cache, save, simulate, monkeypatch
):
    folder = save(tiny.random_model(family, dtype=dtype, tie_word_embeddings=family == "granite"))
    options = {"weights": weights, "kv_cache": kv_cache, "max_model_len": 640}
    expected, _ = replies(folder, **options)
    simulate()
    vram = least("vram", folder, monkeypatch, **options | COPYING) + 40 * KIB
    ram = least("ram", folder, monkeypatch, vram=vram, **options | COPYING) + 60 * KIB
    settings = [
        {},
        {"vram": vram},
        {"vram": vram, "ram": ram},
        {"vram": vram, "placement": "hybrid"},
    ]
    plans = []
    for seed, varied in enumerate(settings):
        device = simulate(size=varied.get("vram", 1 << 26), seed=seed)
        results, engine = replies(folder, **options | COPYING | varied)
        assert results == expected
        assert device.used == 0
        assert device.replays > 0 or varied
        plans.append(engine.runner.plan)
    ample, copying, from_disk, hybrid = plans
    assert not ample.streamed
    assert copying.streamed > 0 == copying.from_disk
    assert copying.spill.ram_pages == copying.spill.pages
    assert from_disk.from_disk > 0
    assert from_disk.spill.ram_pages < from_disk.spill.pages
    assert hybrid.cpu.weights > 0


@pytest.mark.parametrize("family", ["qwen3_5_text", thorough("inkling2_loop_text")])
def test_recurrent_states_lie_on_the_device_and_are_replayed(family, save, simulate):
    folder, device = save(tiny.random_model(family)), simulate()
    assert replies(folder, max_model_len=640, **COPYING)[0] == replies(folder, max_model_len=640)[0]
    assert device.replays > 0


def test_ram_spares_the_drive_and_compression_the_bus(save, simulate, monkeypatch):
    monkeypatch.setattr(weight, "SLAB_BYTES", 64 * KIB)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
    folder, sent = save(tiny.random_model(dtype=torch.bfloat16, **shape)), {}
    for compression in "auto", "off":
        device = simulate()
        options = {"vram": "900KiB", "compression": compression, "max_model_len": 64}
        _, engine = replies(folder, [TOKENS[:4]], **options | COPYING)
        sent[compression] = device.uploaded
        assert engine.runner.store.weights._source.bytes_from_drive <= engine.runner.plan.weights
    assert 4 * engine.runner.plan.streamed < sent["off"] > 1.2 * sent["auto"]


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("placement", [thorough("gpu"), "hybrid", thorough("dynamic")])
def test_adapters_a_draft_and_the_prompt_cache(
    placement, tiny_folder, save, simulate, rates, tmp_path
):
    if placement == "dynamic":  # It needs the bus's rate, whose probe is larger than this GPU.
        rates(bus=1e9)
    save_adapter(tiny.random_model(), tmp_path / "a", target_modules="all-linear")
    options = {"lora": tmp_path / "a", "adapter": "a", "max_model_len": 640}
    expected, _ = replies(tiny_folder, **options)
    options |= {"device": "cuda", "placement": placement, "vram": "1200KiB", "prompt_cache": True}
    options["draft"] = save(tiny.random_model(num_hidden_layers=1))
    for restarted in False, True:
        simulate(size=1200 * KIB)
        results, engine = replies(tiny_folder, **options)
        assert results == expected
        assert engine.runner.plan.spill or len(engine.runner.kv_stores) > 1
        assert engine.speculator.draft_tokens.total() > 0
        if placement != "dynamic":  # Pages in RAM are not kept.
            assert (engine.runner.store.kv_store.disk.read_bytes > 0) == restarted


@pytest.mark.thorough
@pytest.mark.parametrize("stream", ["uploads", "downloads"])
def test_a_missing_wait_is_noticed(stream, tiny_folder, simulate, monkeypatch):
    """Which shows that the tests above can fail."""
    expected, device = signature(tiny_folder), simulate(delays=0.5)
    monkeypatch.setattr(getattr(device, stream), "wait_for", lambda mark: None)
    with LLM(tiny_folder, vram="400KiB", max_model_len=64, **COPYING) as llm:
        try:
            (output,) = llm.generate("Why?", greedy(ignore_eos=True, logprobs=0))[0].outputs
        except OutsizeError as error:
            complaint = str(error)
        else:
            assert (output.token_ids, output.cumulative_logprob) != expected
            return
    assert "not finite" in complaint


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["wrong", "raises"])
@pytest.mark.parametrize("kernel", ["matmul", "attention"])
def test_the_reference_stands_in_for_a_kernel_that_fails(
    kernel, fault, save, simulate, monkeypatch, caplog
):
    def broken(*_):
        if fault == "raises":
            raise RuntimeError("out of resources")

    folder = save(tiny.random_model("olmoe"))
    tokens, logprob = signature(folder, kv_cache="f32")
    monkeypatch.setattr(NativeKernels, kernel, broken)
    simulate(checked=True)
    assert signature(folder, kv_cache="f32", device="cuda") == (
        tokens,
        pytest.approx(logprob, abs=1e-3),
    )
    reason = "does not run .out of resources." if fault == "raises" else "is wrong by"
    assert re.search(f"the kernel {kernel} {reason}", caplog.text)
    assert "rms_norm" not in caplog.text


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_reference_alone_runs_a_model(family, save, simulate):
    folder, device = save(tiny.random_model(family)), simulate()
    device.kernels = lambda *_: device.reference_kernels()
    tokens, logprob = signature(folder, kv_cache="f32")
    assert signature(folder, kv_cache="f32", device="cuda") == (
        tokens,
        pytest.approx(logprob, abs=1e-3),
    )


@pytest.mark.parametrize(("bus", "best"), [(1e10, "hybrid"), (1e11, "gpu")])
def test_the_plan_shows_each_placement_and_hybrid_takes_the_faster(
    bus, best, tiny_folder, simulate, rates, call, monkeypatch
):
    for name in "BLOCK_SECONDS", "LAUNCH_SECONDS":  # They would be all of a tiny model's time.
        monkeypatch.setattr(forecast, name, 0)
    simulate(), rates(bus)
    arguments = "plan", tiny_folder, "--device", "cuda", "--vram", "500KiB"
    report = json.loads(call(*arguments, "--json").out)
    assert report["decode"] == report["placements"][best]["decode"]
    assert (report["bytes"]["on_cpu"] > 0) == (best == "hybrid")
    own = "the CPU's" if best == "hybrid" else "bus"
    rows = rf"if gpu .* limited by bus\n +if hybrid .* {own}.*\n +if dynamic .* {own}"
    assert re.search(rows, call(*arguments).out)


@pytest.mark.thorough
def test_doctor(simulate, rates, call, monkeypatch):
    rates(1e10)
    if not torch.cuda.is_available():
        assert re.search("GPU +none in use", call("doctor").out)
    monkeypatch.setattr(NativeKernels, "rope", lambda *_: None)
    device = simulate(checked=True)
    ours, reference = device.kernels(), device.reference_kernels()
    kernels = {name: getattr(ours if name == "rope" else reference, name) for name in KERNEL_NAMES}
    device.kernels = lambda *_: type("Mixed", (), {n: staticmethod(k) for n, k in kernels.items()})
    done = call("doctor")
    assert done.code == 1
    assert re.search("bus +10.0 GB/s", done.out)
    assert re.findall(r"(\w+) +FAILED", done.out) == ["rope"]


def test_refusals(tiny_folder, simulate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(OutsizeError, match="or use --device cpu"):
            cuda.open_device()
    simulate()
    with pytest.raises(OutsizeError, match=r"smallest budget that works is --vram 1MiB"):
        LLM(tiny_folder, vram="100KiB")
    with pytest.raises(OutsizeError, match="--portable-math is for a GPU"):
        LLM(tiny_folder, device="cpu", portable_math=True)
