"""Sampling from a whole large vocabulary, which the team's threads share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from outsize import _native

VOCABULARY, SEED = 50_001, 7


def split_mix(state, index):
    z = state + (np.atleast_1d(index).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31


@pytest.mark.parametrize("spread", [0.1, 5])
def test_the_winner_is_the_gumbel_maximum_also_with_two_callers_at_once(spread):
    logits = np.random.default_rng(0).normal(0, spread, VOCABULARY).astype(np.float32)
    cpu, positions = _native.Cpu("portable", 3), range(60)
    rule = _native.SamplingRule(
        biases=[], repetition_penalty=1, frequency_penalty=0, presence_penalty=0, temperature=1,
        min_p=0, top_k=0, top_p=1, seed=SEED,
    )  # fmt: skip

    def expected(position):
        key = split_mix(split_mix(split_mix(np.uint64(SEED), 0), 0), position)
        uniform = ((split_mix(key, np.arange(VOCABULARY)) >> 12) + 0.5) / 2**52
        return np.argmax(logits - np.log(-np.log(uniform)))

    def sampled(position):
        return cpu.sample(logits.ctypes.data, VOCABULARY, rule, 0, position, [], 0)

    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(sampled, positions)) == list(map(expected, positions))
