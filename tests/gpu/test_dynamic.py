"""`--placement dynamic`. The simulated kernels are the CPU's, so even here the bits must agree."""

import ctypes
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.driving import greedy
from support.marks import thorough
from support.native_kernels import NativeKernels
from support.replies import PARAMS, TOKENS, least, replies

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.gpu.bus import Bus
from outsize.memory.kv_store import KVStore
from outsize.ops import hybrid
from outsize.ops.eager import EagerOps
from outsize.ops.experts_in_ram import Costs, share_of_cpu
from outsize.ops.paged_attention import attention
from outsize.ops.sparse import sparse_attention
from outsize.runtime import loading
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

PROMPTS = [TOKENS[:400], *(TOKENS[n : n + 63] for n in range(1, 6))]
DYNAMIC = {"placement": "dynamic", "max_model_len": 640}


@pytest.fixture
def calls(monkeypatch):
    def count(owner, name):
        made, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(1) or real(*given))
        return made

    return count


def before_the_cpu_attends(monkeypatch, action):
    """A GPU's operations override `dispatch`, so only the host's come here."""

    def dispatching(ops, op, *arguments):
        if op in (attention, sparse_attention) and not ops.is_dry:
            action()
        return dispatch(ops, op, *arguments)

    dispatch = EagerOps.dispatch
    monkeypatch.setattr(EagerOps, "dispatch", dispatching)


@pytest.mark.parametrize(
    ("family", "spare", "lane"),
    [
        ("qwen3", 680, True),
        thorough("qwen3", 40, False),
        ("gpt_oss", 40, False),
        thorough("qwen3_5_text", 40, False),
        thorough("qwen4_text", 40, False),
    ],
)
def test_sequences_and_experts_move_to_the_cpu(
    family, spare, lane, save, simulate, rates, calls, monkeypatch
):
    folder = save(tiny.random_model(family, dtype=torch.bfloat16))
    expected, _ = replies(folder, PROMPTS, max_model_len=640)
    simulate(), rates(1e10)
    vram = least("vram", folder, monkeypatch, **DYNAMIC) + spare * KIB
    device = simulate(size=vram, delays=0.002)
    attended, ran = [], calls(hybrid, "room_on_cpu")
    before_the_cpu_attends(monkeypatch, lambda: attended.append(1))
    results, engine = replies(folder, PROMPTS, vram=vram, **DYNAMIC)
    assert results == expected
    assert device.used == 0
    assert attended
    assert bool(ran) == (family == "gpt_oss")
    assert bool(engine.runner.lane) == lane
    assert not engine.runner.plan.spill


def test_the_gpu_s_sequences_do_not_wait_for_the_cpu_s(save, simulate, monkeypatch):
    folder, gate = save(tiny.random_model("qwen3", dtype=torch.bfloat16)), threading.Event()
    (expected,), _ = replies(folder, [TOKENS[1:]], max_model_len=640)
    before_the_cpu_attends(monkeypatch, lambda: gate.wait(20))
    simulate()
    options = Options.parse(
        vram=least("vram", folder, monkeypatch, **DYNAMIC) + 680 * KIB, **DYNAMIC
    )
    with closing(Engine.open(str(folder), options)) as engine:
        on_gpu = engine.submit([5], greedy(30))
        left, on_host = (engine.submit(tokens, PARAMS) for tokens in (TOKENS, TOKENS[1:]))
        while not on_gpu.result.outputs[0].finished():
            engine.step()
        assert engine.scheduler.host_is_busy
        threading.Timer(0.05, gate.set).start()
        engine.cancel(left)
        while engine.busy:
            engine.step()
    assert on_host.result.outputs == expected
    assert [(o.finish_reason, o.token_ids) for o in left.result.outputs] == [("abort", [])] * 2


def test_a_sequence_moves_to_the_gpu_once_that_has_room(tiny_folder, simulate, calls, monkeypatch):
    def outputs(**options):
        with LLM(tiny_folder, speculation="off", **options) as llm:
            prompts = [{"prompt_token_ids": TOKENS[n : n + 150]} for n in range(3)]
            return [r.outputs for r in llm.generate(prompts, [greedy(3), greedy(30), greedy(3)])]

    expected, _, moved = outputs(), simulate(), calls(KVStore, "copy_from_host")
    options = DYNAMIC | {"max_model_len": 256}
    assert outputs(vram=least("vram", tiny_folder, monkeypatch, **options), **options) == expected
    assert len(moved) >= 10


def test_the_cpu_takes_the_experts_that_it_is_done_with_before_the_bus():
    tokens = [1, 2, 3, 40]
    assert share_of_cpu(tokens, Costs(copying=1, reading=0.2, token=0.1)) == 3
    assert share_of_cpu(tokens, Costs(copying=1, reading=1, token=0.1)) == 2
    assert share_of_cpu(tokens, Costs(copying=1, reading=5, token=0.1)) == 0
    # Copies would only take RAM's bandwidth from it.
    assert share_of_cpu([1] * 8, Costs(copying=1, reading=0.5, token=0.1)) == 8


@pytest.fixture
def mixture(save, simulate, rates, monkeypatch):
    """Opens a mixture with about a third of its experts on the GPU. The CPU is the faster for an
    expert with a few tokens, and the bus for one with many."""
    shape = {"num_experts": 16, "num_experts_per_tok": 4, "num_hidden_layers": 3}
    folder = save(tiny.random_model("qwen3_moe", dtype=torch.bfloat16, **shape))
    given = {"placement": "dynamic", "max_model_len": 160, "speculation": "off"}

    def open_engine(ram_spare=None, delays=0.0, **options):
        simulate(), rates(2.5e10)
        monkeypatch.setattr(loading, "COPY_SECONDS", 0)
        options = given | options
        options["vram"] = least("vram", folder, monkeypatch, **options) + 620 * KIB
        if ram_spare:
            options["ram"] = least("ram", folder, monkeypatch, **options) + ram_spare
        open_engine.device = simulate(size=options["vram"], delays=delays)
        return closing(Engine.open(str(folder), Options.parse(**options)))

    open_engine.folder = folder
    return open_engine


def answer(engine, prompt, params):
    request = engine.submit(prompt, params)
    while engine.busy:
        engine.step()
    return request.result.outputs


class SlowCpu:
    """Holds on to each wave of experts for a while."""

    def __init__(self, cpu):
        self._cpu, self.is_running = cpu, False

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    def run_wave(self, *arguments):
        self.is_running = True
        time.sleep(0.02)
        self._cpu.run_wave(*arguments)
        self.is_running = False


def test_the_cpu_and_the_gpu_run_experts_at_the_same_time(mixture, calls, monkeypatch):
    def noting(*arguments):
        together.append(cpu.is_running)
        multiply(*arguments)

    together, multiply = [], NativeKernels.grouped_mlp
    with mixture(compression="off") as engine:
        compute, plan = engine.runner._backend.compute, engine.runner.plan
        assert 0 < plan.cached_experts < plan.experts == plan.cpu.cached_experts
        compute.cpu = cpu = SlowCpu(compute.cpu)
        monkeypatch.setattr(NativeKernels, "grouped_mlp", noting)
        waited_sends = calls(Bus, "send")
        answer(engine, [5], greedy(8, ignore_eos=True))
    assert any(together)
    assert not waited_sends


def test_a_long_step_copies_experts_and_short_ones_bring_only_the_hot(mixture):
    with mixture(compression="off") as engine:
        cache, plan = engine.runner.store.experts, engine.runner.plan
        loads = cache.loads
        for _ in range(12):  # The same token, so the same experts: 4 in each of 3 layers.
            hits = cache.hits
            answer(engine, [5], greedy(1))
        assert (cache.hits - hits, cache.misses) == (min(12, plan.cached_experts), 0)
        assert 0 < cache.loads - loads <= 12
        answer(engine, TOKENS[:150], greedy(1))
        assert cache.misses > 0
        assert engine.runner.store.weights._source.bytes_from_drive <= plan.pinned


@pytest.mark.parametrize(
    ("ram_spare", "compression"),
    [thorough(300 * KIB, "off"), thorough(300 * KIB, "auto"), (KIB, "off")],
)
def test_ram_caches_the_experts_that_the_gpu_lacks(ram_spare, compression, mixture, monkeypatch):
    """Copies start late here, so one that outlived its expert's stay in RAM would be wrong."""
    prompts = TOKENS[:150], TOKENS[7:9], TOKENS[20:60]
    with closing(Engine.open(str(mixture.folder), Options.parse(speculation="off"))) as engine:
        expected = [answer(engine, prompt, PARAMS) for prompt in prompts]
    upload = Bus.upload
    monkeypatch.setattr(Bus, "upload", lambda *given: time.sleep(0.004) or upload(*given))
    with mixture(ram_spare, delays=0.002, compression=compression) as engine:
        runner = engine.runner
        caches = runner.store.experts, runner._backend.host.store.experts
        on_gpu, in_ram = ({n for n in range(48) if each.slot(n)} for each in caches)
        assert (len(on_gpu), len(in_ram)) == (
            runner.plan.cached_experts,
            runner.plan.cpu.cached_experts,
        )
        assert len(on_gpu | in_ram) == len(on_gpu) + len(in_ram) < 48
        assert [answer(engine, prompt, PARAMS) for prompt in prompts] == expected
        assert caches[1].misses
    assert mixture.device.used == 0


@pytest.mark.parametrize(("tied", "ram_spare"), [(False, None), thorough(True, 60 * KIB)])
def test_a_dense_model_s_weights_are_copied_to_prefill_and_not_to_decode(
    tied, ram_spare, save, simulate, rates, monkeypatch
):
    folder = save(tiny.random_model(dtype=torch.bfloat16, tie_word_embeddings=tied))
    options = {"max_model_len": 160, "speculation": "off"}
    with closing(Engine.open(str(folder), Options.parse(**options))) as engine:
        expected = answer(engine, TOKENS[:128], PARAMS)
    simulate(), rates(2.5e10)  # The CPU is the faster below 8 tokens.
    options |= {"placement": "dynamic"}
    options["vram"] = least("vram", folder, monkeypatch, **options) + 100 * KIB
    if ram_spare:
        options["ram"] = least("ram", folder, monkeypatch, **options) + ram_spare
    simulate(size=options["vram"], delays=0.002)
    with closing(Engine.open(str(folder), Options.parse(**options))) as engine:
        weights, plan = engine.runner.store.weights, engine.runner.plan
        assert bool(plan.from_disk) == bool(ram_spare)
        loaded = weights._source.bytes_from_drive
        answer(engine, [5], greedy(4, ignore_eos=True))
        assert weights.streamed_bytes == 0
        assert answer(engine, TOKENS[:128], PARAMS) == expected
        assert weights.streamed_bytes > 0
        assert (weights._source.bytes_from_drive > loaded) == bool(ram_spare)


def test_an_expert_stays_in_ram_until_its_copy_has_landed(mixture, monkeypatch):
    """A hot expert is copied with nothing waiting for it, and RAM has room for few."""

    def late(bus, address, pinned, size, after):
        before = ctypes.string_at(pinned, size)
        time.sleep(0.03)
        unchanged.append(ctypes.string_at(pinned, size) == before)
        upload(bus, address, pinned, size, after)

    unchanged, upload = [], Bus.upload
    with mixture(300 * KIB, compression="off") as engine:
        monkeypatch.setattr(Bus, "upload", late)
        answer(engine, [5], replace(PARAMS, n=1, max_tokens=16))
    assert unchanged
    assert all(unchanged)
