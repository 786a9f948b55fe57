"""The GPU's sampling against the CPU's own, which sorts and makes histograms where it does not."""

import numpy as np
import pytest
import torch
from support import tiny
from support.marks import thorough
from support.native_kernels import NativeKernels

from outsize import LLM, SamplingParams
from outsize.engine import sampler
from outsize.gpu import cuda
from outsize.kernels.draws import Draw
from outsize.kernels.interface import Kernels

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
PLACE = "cuda" if torch.cuda.is_available() else "cpu"
RULES = [
    {"temperature": 0},
    {"temperature": 0, "top_k": 5, "top_p": 0.5},
    {},
    {"temperature": 1e-12},
    {"temperature": 1e6, "top_k": 3},
    {"min_p": 0.1},
    {"min_p": 1, "top_k": 4},
    {"top_p": 0.9},
    {"top_p": 0.05, "temperature": 2},
    {"top_p": 1e-30},
    {"top_p": 0.5, "min_p": 0.02, "top_k": 10**6},
    {"top_k": 1},
    {"top_k": 20, "top_p": 0.5, "temperature": 0.7},
    {"top_k": 100, "top_p": 0.8, "min_p": 0.01},
]


@pytest.fixture
def kernels(monkeypatch):
    if PLACE == "cuda":
        return cuda.open_device().kernels()
    from triton.runtime import interpreter

    from outsize.gpu.triton.launch_gradients import TritonKernels
    from outsize.gpu.triton.tuning import Card

    def fused(_, x, y, z):
        """The interpreter's own rounds the product."""
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fused)
    return TritonKernels(torch.from_numpy, "bf16", Card())


def rows(kind, count, columns):
    values = torch.randn(count, columns, generator=torch.Generator().manual_seed(columns))
    if kind == "masked":
        values[:, :-30] = -torch.inf
    # Logits that differ by less than a weight's last bit, and then equal ones.
    close = {"close": values * 1e-7, "tied": values.round(), "flat": values * 0}
    return close.get(kind, values * 3)


def sampled(kernels, logits, draws, place=PLACE):
    out = torch.empty(len(draws), 2, device=place)
    kernels.sample(logits.to(place), -logits.to(place), draws, out)
    return out.cpu().tolist()


def draws_for(rules, seed):
    given = {"temperature": 1, "seed": 2**64 - 1 - seed}
    return [Draw(**given | rule, choice=n % 3, position=n) for n, rule in enumerate(rules)]


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("spread", 4200),
        ("tied", 300),
        thorough("close", 50),
        *(thorough(kind, 9001) for kind in ("spread", "masked", "close", "tied", "flat")),
        thorough("spread", 1),
        thorough("spread", 262_208),
    ],
)
def test_the_token_is_the_cpus(kernels, kind, columns):
    draws = draws_for(RULES, columns)
    logits = rows(kind, len(draws), columns)
    assert sampled(kernels, logits, draws) == sampled(NativeKernels(), logits, draws, "cpu")


def test_so_is_the_references():
    draws = draws_for(RULES * 10, 0)
    logits = rows("spread", len(draws), 500)
    expected = sampled(NativeKernels(), logits, draws, "cpu")
    assert sampled(Kernels(), logits, draws, "cpu") == expected


def test_a_row_alone_takes_fewer_launches_to_the_same_token(kernels):
    draws = draws_for([{"temperature": 0}, {}, {"top_k": 9}, {"top_p": 0.3}], 1)
    logits = rows("spread", len(draws), 200)
    alone = [sampled(kernels, logits[n : n + 1], [draw])[0] for n, draw in enumerate(draws)]
    assert alone == sampled(kernels, logits, draws)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_gives_a_token_with_no_probability(kernels, value):
    draws = draws_for([{"temperature": 0}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5}], 2)
    logits = torch.full((3, 100), value, device=PLACE)
    kernels.log_softmax(logits, logprobs := torch.empty_like(logits))
    kernels.sample(logits, logprobs, draws, out := logits.new_empty(3, 2))
    assert all(0 <= token < 100 and np.isnan(logprob) for token, logprob in out.tolist())


@pytest.mark.parametrize("kind", ["spread", "masked"])
def test_log_probabilities_are_the_same_bits_in_place_and_alone(kernels, kind):
    logits = rows(kind, 3, 5001).to(PLACE)
    kernels.log_softmax(logits, out := torch.empty_like(logits))
    torch.testing.assert_close(out, logits.double().log_softmax(1).float(), rtol=2e-7, atol=1e-6)
    kernels.log_softmax(logits[1:2], logits[1:2])
    assert torch.equal(logits[1], out[1])


def test_truncating_requests_send_no_row_to_the_host(save, simulate, monkeypatch):
    folder = save(tiny.random_model())
    limits = {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.5}, {"top_k": 9, "top_p": 0.5}
    params = [SamplingParams(seed=3, max_tokens=6, ignore_eos=True, **own) for own in limits]

    def tokens(**options):
        with LLM(folder, max_model_len=32, **options) as llm:
            replies = llm.generate([{"prompt_token_ids": [5, 70]}] * len(params), params)
        return [reply.outputs[0].token_ids for reply in replies]

    expected = tokens()
    simulate()
    monkeypatch.delattr(sampler, "next_token")
    assert tokens(device="cuda") == expected
