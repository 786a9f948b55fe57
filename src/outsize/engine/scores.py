"""A token's log-probabilities, packed. As objects they would take twenty times the memory."""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from outsize import _native
from outsize.engine.outputs import Logprob
from outsize.text.tokenizer import Tokenizer

_ENTRY = np.dtype([("token", np.int32), ("rank", np.int32), ("logprob", np.float32)])


def scores_bytes(count: int) -> int:
    """The memory of one `TokenScores` in a list."""
    return 112 + _ENTRY.itemsize * (1 + count)


class TokenScores(Mapping[int, Logprob]):
    """Of `token`, and then of the `count` likeliest tokens."""

    __slots__ = ("_packed", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, logprobs: Tensor, token: int, count: int) -> None:
        address, size, values = logprobs.data_ptr(), len(logprobs), logprobs.numpy()
        ranks = {token: _native.rank(address, size, token)}
        ranks |= {top: rank for rank, top in enumerate(_native.largest(address, size, count), 1)}
        entries = [(each, rank, values[each]) for each, rank in ranks.items()]
        self._packed, self._tokenizer = np.array(entries, _ENTRY).tobytes(), tokenizer

    def unpacked(self) -> dict[int, Logprob]:
        scores = {}
        for token, rank, logprob in np.frombuffer(self._packed, _ENTRY).tolist():
            data = self._tokenizer.token_bytes(token)
            scores[token] = Logprob(logprob, rank, data.decode(errors="backslashreplace"), data)
        return scores

    def __getitem__(self, token: int) -> Logprob:
        return self.unpacked()[token]

    def __iter__(self) -> Iterator[int]:
        return iter(np.frombuffer(self._packed, _ENTRY)["token"].tolist())

    def __len__(self) -> int:
        return len(self._packed) // _ENTRY.itemsize


def unpacked(scores: Mapping[int, Logprob]) -> dict[int, Logprob]:
    """The same as `dict(scores)`, in one pass."""
    return scores.unpacked() if isinstance(scores, TokenScores) else dict(scores)
