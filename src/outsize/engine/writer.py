"""Turns rows of logits into replies: the next token, its text, and whether to stop."""

import math
from collections.abc import Collection
from typing import NamedTuple

from outsize import _native
from outsize._native import PAGE_TOKENS
from outsize.engine import sampler
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import Request, SequenceState
from outsize.errors import ModelError
from outsize.kernels.draws import Drawn
from outsize.runtime.backends import Row
from outsize.text.harmony.markers import end_tokens
from outsize.text.reply import IncrementalDetokenizer
from outsize.text.tokenizer import Tokenizer


class TokenUpdate(NamedTuple):
    """A sequence gained a token or ended, or its request failed. Its text grew by `text`.

    A step may give several for one sequence, so `output` may be further on than `length` tokens.
    """

    request: Request
    output: CompletionOutput
    text: str
    length: int
    logprob: float = 0.0  # Of that token.

    @property
    def is_last(self) -> bool:
        return self.output.finished() and self.length == len(self.output.token_ids)

    def delta(self, first_index: int = 0) -> CompletionOutput:
        """What the output has gained. It has no token if only the prompt was read."""
        output, new = self.output, slice(self.length - 1, self.length)
        delta = CompletionOutput(first_index + output.index, self.text, output.token_ids[new])
        delta.logprobs = None if output.logprobs is None else output.logprobs[new]
        if self.is_last:
            delta.finish_reason, delta.stop_reason = output.finish_reason, output.stop_reason
            delta.cumulative_logprob = output.cumulative_logprob
        return delta


class ReplyWriter:
    """Samples each sequence's tokens, and writes them into its request's result."""

    def __init__(self, cpu: _native.Cpu, tokenizer: Tokenizer, eos: Collection[int]) -> None:
        self._cpu = cpu
        self._tokenizer = tokenizer
        self._eos = end_tokens(tokenizer, eos)

    def sequences(self, request: Request) -> list[SequenceState]:
        """Ready to be scheduled. The prompt's pages are hashed once for them all."""
        params, prompt, sequences = request.params, request.result.prompt_token_ids, []
        preceding = b"".join(map(self._tokenizer.token_bytes, prompt[-3:]))
        for output in request.result.outputs:
            output.logprobs = None if params.logprobs is None else []
            reply = IncrementalDetokenizer(
                params.stops, params.include_stop_str_in_output, preceding, request.thinking
            )
            constraint = request.constraint and request.constraint.fork()
            sequences.append(SequenceState(request, output, reply, constraint, list(prompt)))
        sequences[0].page_hashes(len(prompt) // PAGE_TOKENS)
        return sequences

    def write(self, seq: SequenceState, position: int, row: Row) -> list[TokenUpdate]:
        """Takes in what the model predicts after `position`."""
        if math.isnan(row.logprob if isinstance(row, Drawn) else row.logprob_of[0]):
            raise ModelError("The model's logits are not finite. Check its weights for NaNs.")
        if pooling := seq.request.pooling:
            assert not isinstance(row, Drawn)
            pooling.add(row.logits.numpy()[None])
            return []
        if position == len(seq.tokens) - 1:
            return [self._extend(seq, row)]
        assert not isinstance(row, Drawn)
        known, count = seq.request.result.prompt_logprobs, seq.request.params.prompt_logprobs
        assert known is not None
        known.append(
            sampler.scores(self._tokenizer, row.logprobs, seq.tokens[position + 1], count or 0)
        )
        return []

    def _is_shown(self, token: int, request: Request) -> bool:
        """Whether a special token marks a part of the reply, which could not be told without it."""
        spelling = self._tokenizer.token_bytes(token).decode(errors="replace")
        return token in request.shown_tokens or request.thinking.is_marked_by(spelling)

    def _extend(self, seq: SequenceState, row: Row) -> TokenUpdate:
        output, params, tokenizer = seq.output, seq.request.params, self._tokenizer
        if isinstance(row, Drawn):
            token, seq.logprob = row
        else:
            token = sampler.next_token(self._cpu, seq, row)
            seq.logprob = row.logprob_of[token]
            if output.logprobs is not None:
                output.logprobs.append(
                    sampler.scores(tokenizer, row.logprobs, token, params.logprobs or 0)
                )
        return self.append(seq, token)

    def append(self, seq: SequenceState, token: int) -> TokenUpdate:
        """Adds a token that has been chosen. Any thread may, until the sequence is scheduled."""
        request, output, reply, constraint = seq.request, seq.output, seq.reply, seq.constraint
        params, tokenizer = request.params, self._tokenizer
        seq.tokens.append(token)
        output.token_ids.append(token)
        output.cumulative_logprob += seq.logprob
        if constraint:
            constraint.advance(token)

        is_eos = token in self._eos and not params.ignore_eos
        is_stop = is_eos or token in (params.stop_token_ids or ())
        special = tokenizer.is_special(token) and not self._is_shown(token, request)
        hidden = (is_stop and not params.include_stop_str_in_output) or (
            special and params.skip_special_tokens
        )
        may_stop = len(output.token_ids) > params.min_tokens
        text = "" if hidden else reply.add(tokenizer.token_bytes(token), may_stop)
        if is_stop or reply.stopped_by:
            output.finish_reason = "stop"
            output.stop_reason = reply.stopped_by or (None if is_eos else token)
        elif constraint and constraint.complete:
            output.finish_reason = "stop"
        elif len(output.token_ids) == request.max_tokens:
            output.finish_reason = "length"
        if output.finished():
            text += reply.finish()
        output.text += text
        return TokenUpdate(request, output, text, len(output.token_ids), seq.logprob)
