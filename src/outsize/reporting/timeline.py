"""Marks where time goes, for --profile. Without that, a span costs next to nothing."""

from concurrent.futures import Future
from time import monotonic_ns
from typing import Literal, Self, TypeVar

from outsize._native import add_span, timeline_is_on

# A phase is a stretch of the work, and a wait is a time in one when nothing is computed. The other
# two happen beside it, on their own threads.
Kind = Literal["phase", "wait", "disk", "copy"]
_Result = TypeVar("_Result")


class Span:
    """A timed stretch of work, which moves `size` bytes. Its `name` may change until it ends."""

    __slots__ = "_kind", "_size", "_start", "name"

    def __init__(self, kind: Kind, name: str, size: int = 0) -> None:
        self._kind, self.name, self._size = kind, name, size

    def __enter__(self) -> Self:
        self._start = monotonic_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        if timeline_is_on():
            add_span(f"{self._kind}:{self.name}", self._start, self._size)


def awaited(transfer: Future[_Result]) -> _Result:
    if transfer.done():
        return transfer.result()
    with Span("wait", "transfer"):
        return transfer.result()
