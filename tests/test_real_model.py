"""SmolLM2-135M, from Hugging Face."""

import re

import pytest
from support.driving import outsize

from benchmarks import budget, parity
from outsize.system.sizes import parse_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.hub


@pytest.mark.thorough
def test_it_matches_transformers():
    result = parity.measure(MODEL, max_tokens=48)
    assert result.tokens > 100
    assert result.widest_tie < 0.01
    assert result.mean_kl < 1e-4


@pytest.mark.parametrize("weights", ["original", pytest.param("q8", marks=pytest.mark.thorough)])
def test_the_smallest_budget_holds_and_changes_nothing(weights):
    stored = "--weights", weights, "--compression", "off"
    refusal = outsize("run", MODEL, "Hi", *stored, "--ram", "100MiB", text=True).stderr
    ram = re.search(r"--ram (\d+MiB)", refusal)[1]
    asked = (MODEL, "Why is the sky blue? " * 20, "--max-tokens", "16", *stored)
    tight, free = budget.run(*asked, "--ram", ram), budget.run(*asked)
    assert ("Packing" in tight.report) == (weights == "q8")
    assert "stream from disk" in tight.report
    assert tight.peak < parse_size(ram, "--ram") < free.peak
    assert tight.reply == free.reply
    assert len(tight.reply) > 40
