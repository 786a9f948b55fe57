"""From one row of logits to a token and its scores."""

import secrets
from dataclasses import replace

import numpy as np
from torch import Tensor

from outsize import _native
from outsize.engine.params import SamplingParams
from outsize.engine.request import SequenceState
from outsize.engine.scores import TokenScores
from outsize.errors import InputError
from outsize.kernels.draws import Draw
from outsize.runtime.backends import Distribution
from outsize.text.tokenizer import Tokenizer

# Below this, the reciprocal would overflow, and only the likeliest token has a chance anyway.
_COLDEST = 1e-12


def with_seed(params: SamplingParams) -> SamplingParams:
    """A copy that has a seed. It is checked again, in case a field was set since."""
    return replace(params, seed=secrets.randbits(64) if params.seed is None else params.seed)


def draw_for(seq: SequenceState, position: int) -> Draw | None:
    """The draw of the token after `position`, if all that it needs is its row of logits."""
    params = seq.request.params
    masked = seq.constraint or seq.request.token_filter
    changed = params.logit_bias or masked or _is_penalised(params)
    if changed or params.logprobs is not None or position < len(seq.tokens) - 1:
        return None
    limits = max(0, int(params.top_k)), float(params.top_p), float(params.min_p)
    return Draw(_temperature(params), _seed(params), seq.output.index, position + 1, *limits)


def make_rule(params: SamplingParams) -> _native.SamplingRule:
    return _native.SamplingRule(
        biases=[(int(token), float(bias)) for token, bias in (params.logit_bias or {}).items()],
        repetition_penalty=float(params.repetition_penalty),
        frequency_penalty=float(params.frequency_penalty),
        presence_penalty=float(params.presence_penalty),
        temperature=_temperature(params),
        min_p=float(params.min_p),
        top_k=max(0, int(params.top_k)),
        top_p=float(params.top_p),
        seed=_seed(params),
    )


def next_token(cpu: _native.Cpu, seq: SequenceState, row: Distribution) -> int:
    penalised = _is_penalised(seq.request.params)
    address = row.address
    if (allowed := _allowed(seq)) is not None:
        narrowed = np.where(allowed, row.logits.numpy(), np.float32("-inf"))
        address = narrowed.ctypes.data
    return cpu.sample(
        address,
        row.size,
        seq.request.rule,
        seq.output.index,
        len(seq.tokens),
        seq.tokens if penalised else (),
        seq.prompt_length,
    )


def scores(tokenizer: Tokenizer, logprobs: Tensor, token: int, count: int) -> TokenScores:
    """The log-probabilities of `token`, and then of the `count` likeliest tokens."""
    address, size, values = logprobs.data_ptr(), len(logprobs), logprobs.numpy()
    ranks = {token: _native.rank(address, size, token)}
    ranks |= {top: rank for rank, top in enumerate(_native.largest(address, size, count), 1)}
    return TokenScores(tokenizer, [(each, rank, values[each]) for each, rank in ranks.items()])


def _allowed(seq: SequenceState) -> np.ndarray | None:
    """A flag for each token, or None for all."""
    allowed = seq.constraint.allowed() if seq.constraint else None
    if seq.request.token_filter is None:
        return allowed
    kept = seq.request.token_filter.allowed(seq.output.token_ids)
    if not (kept := kept if allowed is None else kept & allowed).any():
        raise InputError(
            "No token can follow: allowed_token_ids, bad_words and min_tokens rule out all that "
            "the reply may say. Loosen them."
        )
    return kept


def _temperature(params: SamplingParams) -> float:
    return float(params.temperature) if params.temperature >= _COLDEST else 0.0


def _seed(params: SamplingParams) -> int:
    assert params.seed is not None, "see with_seed"
    return int(params.seed) % 2**64


def _is_penalised(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
