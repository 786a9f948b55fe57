"""A token's log-probabilities, packed. As objects they would take twenty times the memory."""

import struct
from collections.abc import Iterable, Iterator, Mapping

from outsize.engine.outputs import Logprob
from outsize.text.tokenizer import Tokenizer

_ENTRY = struct.Struct("iif")  # A token, its rank and its log-probability.


def scores_bytes(count: int) -> int:
    """The memory of one `TokenScores` in a list."""
    return 112 + _ENTRY.size * (1 + count)


class TokenScores(Mapping[int, Logprob]):
    """The log-probabilities at one position, by token id."""

    __slots__ = ("_packed", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, entries: Iterable[tuple[int, int, float]]) -> None:
        self._packed = b"".join(_ENTRY.pack(*entry) for entry in entries)
        self._tokenizer = tokenizer

    @classmethod
    def of_packed(cls, tokenizer: Tokenizer, packed: bytes) -> "TokenScores":
        return cls(tokenizer, _ENTRY.iter_unpack(packed))

    @property
    def packed(self) -> bytes:
        return self._packed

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
