"""`--placement dynamic`. The simulated kernels are the CPU's, so even here the bits must agree."""

import threading
from contextlib import closing

import pytest
import torch
from support import tiny
from support.driving import greedy
from support.marks import thorough
from support.replies import PARAMS, TOKENS, least, replies

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.memory.kv_store import KVStore
from outsize.ops import hybrid
from outsize.ops.eager import EagerOps
from outsize.ops.hybrid import ExpertCosts, share_of_cpu
from outsize.ops.paged_attention import attention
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
        if op is attention and not ops.is_dry:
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
    tokens = {0: 40, 1: 1, 2: 3, 3: 2}
    assert share_of_cpu(tokens, 0, ExpertCosts(copying=1, reading=0.2, token=0.1)) == [1, 3, 2]
    assert share_of_cpu(tokens, 0, ExpertCosts(copying=1, reading=1, token=0.1)) == [1, 3]
    assert share_of_cpu(tokens, 9, ExpertCosts(copying=1, reading=1, token=0.1)) == [1, 3, 2, 0]
    assert share_of_cpu(tokens, 0, ExpertCosts(copying=1, reading=5, token=0.1)) == []
