"""A teacher and the balancing loss on a simulated accelerator, which must give the CPU's bits."""

import re

import pytest
from support import tiny, tuning

import outsize
from outsize import OutsizeError
from outsize.planning import gpu

ROWS = tuning.chats(4, longest=30)


def test_the_cpus_bits_in_the_smallest_budget(
    save, simulate, fixed_rates, plans, monkeypatch, tmp_path
):
    student = save(tiny.random_model("olmoe", num_hidden_layers=1))
    teacher = save(tiny.random_model("qwen3_moe", seed=1, num_hidden_layers=1, vocab_size=288))
    options = {"method": "distill", "teacher": teacher, "teacher_weights": "q8", "temperature": 2}
    options |= {"router_aux_loss_coef": 0.1, "batch_size": 2, "eval_data": ROWS[:1]}

    def figures(name, **varied):
        out = outsize.train(student, ROWS, tmp_path / name, **options | varied)
        steps = [(m["aux_loss"], m.get("eval_loss")) for m in tuning.metrics(out)]
        return tuning.signature(out), steps

    expected = figures("cpu")
    simulate()
    monkeypatch.setattr(gpu, "too_small", lambda _, least: OutsizeError(least))
    with pytest.raises(OutsizeError) as refusal:
        figures("none", vram=1)
    vram = int(re.match(r"\d+", str(refusal.value))[0])
    device = simulate(size=vram, delays=0.002)
    assert figures("gpu", vram=vram) == expected
    assert plans[-1].gpu.on_disk["weights"]
    assert device.used == 0
