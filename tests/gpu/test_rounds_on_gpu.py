"""Carrying on from an adapter, and scoring, give the CPU's bits on a simulated accelerator."""

import pytest
from support import rewarding, tuning

import outsize

ROWS = tuning.chats(4, longest=20)
pytestmark = [pytest.mark.usefixtures("fixed_rates"), pytest.mark.thorough]


def test_a_second_round_and_its_scores(tiny_folder, simulate, tmp_path):
    first = outsize.train(tiny_folder, ROWS, tmp_path / "first", lora_rank=2, lr=0.01)
    given, options = (rewarding.PROMPTS, rewarding.varied), rewarding.STEPS | {"beta": 0.1}
    results = []
    for device in "cpu", "cuda":
        simulate()
        out = outsize.rl(first, *given, tmp_path / device, device=device, **options)
        results.append([rewarding.signature(out)])
        for model, arguments, own in [
            (tiny_folder, [ROWS], {}),
            (out, [ROWS], {}),
            (out, given, {"max_completion_length": 7}),
        ]:
            simulate()
            results[-1].append(outsize.evaluate(model, *arguments, device=device, **own))
    assert results[0] == results[1]
