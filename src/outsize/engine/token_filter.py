"""The tokens that `allowed_token_ids`, `bad_words` and `min_tokens` rule out."""

from collections.abc import Collection, Sequence

import numpy as np

from outsize.engine.params import SamplingParams
from outsize.text.tokenizer import Tokenizer


class TokenFilter:
    """A mask of the tokens that a request's parameters allow next.

    It keeps no state, so choices share one, and a rejected draft token leaves no trace.
    """

    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer, size: int, eos: Collection[int]
    ) -> None:
        self._tokenizer, self._min_tokens = tokenizer, params.min_tokens
        ends = [*(() if params.ignore_eos else eos), *(params.stop_token_ids or ())]
        self._ends = np.array([token for token in ends if token < size], np.int32)
        self._allowed = np.full(size, params.allowed_token_ids is None)
        self._allowed[list(params.allowed_token_ids or ())] = True
        self._completions: dict[bytes, list[int]] = {}  # Of each start of a bad word.
        for word in {lead + word.lstrip() for word in params.bad_words or () for lead in ("", " ")}:
            data = word.encode(errors="surrogatepass")
            for cut in range(len(data)):
                if tokens := [t for t in tokenizer.tokens_spelling(data[cut:]) if t < size]:
                    self._completions.setdefault(data[:cut], []).extend(tokens)
        self._allowed[self._completions.pop(b"", [])] = False
        self._longest_start = max(map(len, self._completions), default=0)

    def allowed(self, reply: Sequence[int]) -> np.ndarray:
        """A flag for each token that might follow `reply`."""
        flags, start = self._allowed.copy(), b""
        if len(reply) < self._min_tokens:
            flags[self._ends] = False
        for token in reversed(reply[max(0, len(reply) - self._longest_start) :]):
            start = self._tokenizer.token_bytes(token) + start
            if start in self._completions:
                flags[self._completions[start]] = False
        return flags
