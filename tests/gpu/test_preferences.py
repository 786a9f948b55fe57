"""Preferences on a simulated accelerator, whose kernels are the CPU's: the bits must be too."""

import pytest
from support import tiny, tuning
from support.marks import thorough

import outsize

ROWS = [{"question": text, "chosen": text[::-1], "rejected": "No."} for text in ("ab", "cde", "fg")]
pytestmark = pytest.mark.usefixtures("fixed_rates")


@pytest.mark.parametrize(
    ("method", "lora_rank"), [("dpo", None), thorough("kto", 2), thorough("orpo", None)]
)
def test_the_same_bits_as_on_the_cpu(method, lora_rank, save, simulate, tmp_path):
    folder = save(tiny.random_model(num_hidden_layers=1))
    options = {"method": method, "lora_rank": lora_rank, "batch_size": 2, "lr": 1e-2}
    expected = tuning.signature(outsize.train(folder, ROWS, tmp_path / "cpu", **options))
    simulate()
    out = outsize.train(folder, ROWS, tmp_path / "gpu", device="cuda", **options)
    assert tuning.signature(out) == expected
