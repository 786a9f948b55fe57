"""Rollouts of several turns on a simulated accelerator, which samples by itself."""

import pytest
from support import calling, rewarding, tuning

import outsize

pytestmark = pytest.mark.usefixtures("fixed_rates")


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_they_have_the_bits_of_the_cpu(family, simulate, tmp_path):
    calling.save_caller(folder := tmp_path / "model", family, num_hidden_layers=1)
    job = folder, calling.PROMPTS, rewarding.varied
    options = calling.STEPS | {"tools": calling.double}
    expected = rewarding.signature(outsize.rl(*job, tmp_path / "cpu", **options))
    simulate()
    out = outsize.rl(*job, tmp_path / "gpu", device="cuda", **options)
    assert rewarding.signature(out) == expected
    assert all(step["turns"] > 1 and not step["logprob_gap"] for step in tuning.metrics(out))
