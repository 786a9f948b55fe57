"""A recorded step gives what the calls themselves would, for whatever batch comes next."""

from contextlib import closing
from unittest import mock

import pytest
from support import tiny
from support.adapters import save_adapter
from support.driving import greedy, ids, smallest_budget

from outsize import LLM, _native
from outsize.engine.engine import Engine
from outsize.ops.eager import EagerOps
from outsize.runtime import backends, replay
from outsize.runtime.options import Options


@pytest.fixture
def norms(monkeypatch):
    """One entry for each that Python calls."""
    calls, norm = [], EagerOps.rms_norm
    monkeypatch.setattr(EagerOps, "rms_norm", lambda *given: calls.append(1) or norm(*given))
    return calls


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_replays_match_the_calls_and_skip_python(family, streams, save, norms, monkeypatch):
    folder = save(tiny.random_model(family))
    prompts = [ids(range(5, 5 + length)) for length in (3, 30, 14)]
    params = [greedy(count, logprobs=2, ignore_eos=True) for count in (60, 9, 21)]
    options = {"speculation": "off", "max_model_len": 256, "compression": "off"}
    if streams:
        options["ram"] = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))

    def replies():
        norms.clear()
        with LLM(folder, **options) as llm:
            outputs = [result.outputs for result in llm.generate(prompts, params)]
            store = llm._engine.runner.store
            assert bool(store.weights.streamed_bytes + store.experts.misses) == streams
        return outputs, len(norms)

    replayed, few = replies()
    monkeypatch.setattr(backends, "MOST_STREAMS", 0)
    called, many = replies()
    assert replayed == called
    assert few < many / (2 if streams else 5)  # Growing KV unpins slabs, for a new recording.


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


def test_recordings_are_bounded_and_follow_the_weights_arrangement():
    cpu, replays, store = _native.Cpu("portable", 1), replay.Replays(), mock.Mock(arrangement=0)

    def runs_in_python(shape, calls, steps):
        runs = []

        def work():
            runs.append(len([cpu.copy(0, 0, 0) for _ in range(calls)]))

        for _ in range(steps):
            replays.run(store, shape, replay.CpuRecording(cpu, ops, work, ()))
        return len(runs)

    ops, half = mock.Mock(attention_seconds=0), replay.KEPT_CALLS // 2
    assert [runs_in_python(shape, half, 3) for shape in "abba"] == [2, 2, 0, 0]
    assert runs_in_python("too long", 2 * half + 1, 3) == 3
    assert [runs_in_python(shape, half, 1) for shape in "ab"] == [0, 1]
    store.arrangement = 1
    assert runs_in_python("a", half, 3) == 2
    store.arrangement = None
    assert runs_in_python("a", 1, 3) == 3
