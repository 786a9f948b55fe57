"""A token's log-probabilities, packed. As objects they would take twenty times the memory."""

import struct
from collections.abc import Iterator, Mapping

from torch import Tensor

from outsize import _native
from outsize.engine.outputs import Logprob
from outsize.text.tokenizer import Tokenizer

_ENTRY = struct.Struct("iif")  # A token, its rank and its log-probability.


def scores_bytes(count: int) -> int:
    """The memory of one `TokenScores` in a list."""
    return 112 + _ENTRY.size * (1 + count)


class TokenScores(Mapping[int, Logprob]):
    """Of `token`, and then of the `count` likeliest tokens."""

    __slots__ = ("_packed", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, logprobs: Tensor, token: int, count: int) -> None:
        address, size, values = logprobs.data_ptr(), len(logprobs), logprobs.numpy()
        ranks = {token: _native.rank(address, size, token)}
        ranks |= {top: rank for rank, top in enumerate(_native.largest(address, size, count), 1)}
        entries = (_ENTRY.pack(each, rank, values[each]) for each, rank in ranks.items())
        self._packed, self._tokenizer = b"".join(entries), tokenizer

    def unpacked(self) -> dict[int, Logprob]:
        return {entry[0]: self._score(*entry) for entry in _ENTRY.iter_unpack(self._packed)}

    def __getitem__(self, token: int) -> Logprob:
        for entry in _ENTRY.iter_unpack(self._packed):
            if entry[0] == token:
                return self._score(*entry)
        raise KeyError(token)

    def __iter__(self) -> Iterator[int]:
        return (token for token, _, _ in _ENTRY.iter_unpack(self._packed))

    def __len__(self) -> int:
        return len(self._packed) // _ENTRY.size

    def _score(self, token: int, rank: int, logprob: float) -> Logprob:
        data = self._tokenizer.token_bytes(token)
        return Logprob(logprob, rank, data.decode(errors="backslashreplace"), data)


def unpacked(scores: Mapping[int, Logprob]) -> dict[int, Logprob]:
    """The same as `dict(scores)`, in one pass."""
    return scores.unpacked() if isinstance(scores, TokenScores) else dict(scores)
