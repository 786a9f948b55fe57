"""The sampler, against the logits processors of `transformers`."""

import pytest
import torch
import transformers
from support.bench import ISAS

from outsize import SamplingParams, _native
from outsize.engine.sampler import make_rule, with_seed

DRAWS = 20_000
LOGITS = 1.5 * torch.randn(37, generator=torch.Generator().manual_seed(0))
HISTORY = [*LOGITS.topk(3).indices.tolist(), 5, 5, 5, int(LOGITS.argmax())]
PROMPT_LENGTH = 3


def draw(count, isa=ISAS[0], logits=LOGITS, choice=0, seed=1, **fields):
    cpu, rule = _native.Cpu(isa, 1), make_rule(with_seed(SamplingParams(seed=seed, **fields)))
    return [
        cpu.sample(logits.data_ptr(), len(logits), rule, choice, position, HISTORY, PROMPT_LENGTH)
        for position in range(count)
    ]


def expected_distribution(params):
    logits = LOGITS.clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    repetition = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    logits = repetition(torch.tensor([HISTORY]), logits[None])
    counts = torch.tensor(HISTORY[PROMPT_LENGTH:]).bincount(minlength=len(LOGITS))
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    for warper in (
        transformers.TemperatureLogitsWarper(float(params.temperature)),
        transformers.MinPLogitsWarper(params.min_p),
        transformers.TopKLogitsWarper(params.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(params.top_p),
    ):
        logits = warper(None, logits)
    return logits[0].softmax(-1)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 3},
        {"top_k": 5},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"min_p": 0.2},
        {"repetition_penalty": 1.8},
        {"frequency_penalty": -0.9},
        {"presence_penalty": 1.5},
        {"logit_bias": {3: 4, int(LOGITS.argmax()): -100}},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(fields):
    expected = DRAWS * expected_distribution(SamplingParams(**fields))
    counts = torch.tensor(draw(DRAWS, **fields)).bincount(minlength=len(LOGITS))
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


def test_noise_depends_on_seed_choice_and_position_alone():
    first = draw(200)
    assert all(draw(200, isa) == first for isa in ISAS)
    assert draw(200, seed=2) != first
    assert draw(200, choice=1) != first
    assert draw(200, seed=None) != draw(200, seed=None)


def test_ties_go_to_the_lowest_id():
    logits = torch.tensor([0, 3, 1, 3, 3, 2.0] + [0] * 40)
    assert draw(3, logits=logits, temperature=0) == [1, 1, 1]
    assert _native.largest(logits.data_ptr(), 6, 9) == [1, 3, 4, 5, 2, 0]
    assert [_native.rank(logits.data_ptr(), 6, token) for token in range(6)] == [6, 1, 5, 2, 3, 4]


def long_row(spread):
    """Of many blocks, the last one short. With many ties, and some tokens masked."""
    row = (spread * torch.randn(9001, generator=torch.Generator().manual_seed(0))).bfloat16()
    return row.float().index_fill(0, torch.arange(300, 900), -torch.inf)


@pytest.mark.parametrize("spread", [0, 0.01, 3])
@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 20},
        {"top_k": 3000, "top_p": 0.5},
        {"top_p": 0.3},
        {"top_p": 0.7, "min_p": 0.01},
        {"top_p": 0.0005},
        {"min_p": 0.99},
    ],
    ids=str,
)
def test_a_long_row_is_cut_where_a_sort_would_cut_it(spread, fields):
    """A token's noise is its own, so masking the others must leave the same winners."""
    logits, params = long_row(spread), SamplingParams(**fields)
    weights, order = (logits.double() - logits.max()).exp().sort(descending=True, stable=True)
    weights = weights[weights >= params.min_p][: max(0, params.top_k) or None]
    count = int((weights.cumsum(0) - weights < params.top_p * weights.sum()).sum())
    masked = logits.index_fill(0, order[count:], -torch.inf)
    assert draw(60, logits=logits, **fields) == draw(60, logits=masked)


@pytest.mark.parametrize("spread", [0, 3])
@pytest.mark.parametrize("count", [1, 20, 8500])
def test_the_largest_of_a_long_row_are_those_of_a_sort(spread, count):
    for row in long_row(spread), long_row(spread).sort().values:
        expected = row.sort(descending=True, stable=True).indices[:count].tolist()
        assert _native.largest(row.data_ptr(), len(row), count) == expected
