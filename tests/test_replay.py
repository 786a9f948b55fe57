"""A recorded step gives what the calls themselves would, for whatever batch comes next."""

from contextlib import closing

import pytest
from support import tiny
from support.adapters import save_adapter
from support.driving import greedy, ids

from outsize import LLM, _native
from outsize.engine.engine import Engine
from outsize.ops.cpu import CpuOps
from outsize.runtime import backends
from outsize.runtime.options import Options


@pytest.fixture
def norms(monkeypatch):
    """One entry for each that Python calls."""
    calls, norm = [], CpuOps.rms_norm
    monkeypatch.setattr(CpuOps, "rms_norm", lambda *given: calls.append(1) or norm(*given))
    return calls


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_replays_match_the_calls_and_skip_python(family, save, norms, monkeypatch):
    folder = save(tiny.random_model(family))
    prompts = [ids(range(5, 5 + length)) for length in (3, 30, 14)]
    params = [greedy(count, logprobs=2, ignore_eos=True) for count in (40, 9, 21)]

    def replies():
        norms.clear()
        with LLM(folder, speculation="off") as llm:
            return [result.outputs for result in llm.generate(prompts, params)], len(norms)

    replayed, few = replies()
    monkeypatch.setattr(backends, "MOST_STREAMS", 0)
    called, many = replies()
    assert replayed == called
    assert few < many / 5


def test_each_adapter_has_its_own_recording(tiny_folder, tmp_path):
    save_adapter(tiny.random_model(), tmp_path / "tuned")

    def replies(*names):
        options = Options.parse(lora={"tuned": tmp_path / "tuned"}, speculation="off")
        with closing(Engine.open(str(tiny_folder), options)) as engine:
            for name in names:
                request = engine.submit([5, 6, 7], greedy(ignore_eos=True), adapter=name)
                while engine.busy:
                    engine.step()
                yield request.result.outputs[0].cumulative_logprob

    plain, tuned, again = replies(None, "tuned", None)
    assert plain == again != tuned == next(replies("tuned"))


def test_a_call_that_cannot_be_replayed_spoils_its_recording():
    cpu, program = _native.Cpu("portable", 1), _native.Program()
    program.start_recording([])
    cpu.copy(0, 0, 0)
    assert program.whole
    cpu.sum_squares(0, 0)
    program.stop_recording()
    assert not program.whole
