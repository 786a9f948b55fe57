"""Sparse attention on a GPU, where a check against the reference is not enough."""

import pytest
import torch
from support import tiny
from support.driving import greedy, ids
from support.simulator import Simulator

from outsize import LLM
from outsize.formats.layouts import Q8
from outsize.gpu import sparse_cases
from outsize.gpu.case_inputs import CaseInputs

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the interpreter")
def test_spilled_runs_give_the_bits_of_one_call(monkeypatch):
    from outsize.gpu.triton.launch_gradients import TritonKernels
    from outsize.gpu.triton.tuning import Card

    (case,) = (x for x in sparse_cases.sparse_cases([Q8], False) if x.kernel == "attend_to_entries")

    def results():
        device = Simulator(delays=0)
        device.implementation = TritonKernels(device.put, "f32", Card())
        outs = case.run(device.kernels(), given := CaseInputs(device))
        given.finish()
        return [x.clone() for x in outs]

    in_runs = results()
    monkeypatch.setattr(sparse_cases, "_CUTS", (0, 256))
    assert all(map(torch.equal, results(), in_runs))


@pytest.mark.thorough
def test_a_model_s_kernels_are_checked_and_its_steps_are_replayed(save, simulate, caplog):
    folder = save(tiny.random_model("deepseek_v4", dtype=torch.bfloat16))
    prompts, params = [ids([*range(9, 9 + n)]) for n in (3, 37)], greedy(12, logprobs=1)

    def replies(**more):
        with LLM(folder, max_model_len=64, **more) as llm:
            return [result.outputs for result in llm.generate(prompts, params)]

    expected, device = replies(), simulate(checked=True)
    assert replies(device="cuda") == expected
    assert device.replays > 0
    assert "stands in" not in caplog.text
