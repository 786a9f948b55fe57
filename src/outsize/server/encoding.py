"""JSON in chunks, so that a long reply is never in memory whole, nor holds up the event loop."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
BATCH_TOKENS = 64
_HOLE = uuid.uuid4().hex  # Stands for a lazy list. It is never sent, so no text can imitate it.


@dataclass
class LazyList:
    """A list whose items are made as they are sent, a batch at a time."""

    batches: Iterable[Sequence[object]]


def batches(length: int) -> Iterator[slice]:
    return (slice(start, start + BATCH_TOKENS) for start in range(0, length, BATCH_TOKENS))


def encode(content: object, brackets: bool = True) -> Iterator[str]:
    """JSON in chunks. It is ASCII, since some clients split lines at U+2028 and the like."""
    lazy: list[LazyList] = []

    def put_off(value: LazyList) -> str:
        lazy.append(value)
        return _HOLE

    text = json.dumps(content, separators=(",", ":"), default=put_off)
    first, *rest = (text if brackets else text[1:-1]).split(f'"{_HOLE}"')
    yield first
    for items, after in zip(lazy, rest, strict=True):
        yield "["
        for place, batch in enumerate(filter(None, items.batches)):
            yield "," * bool(place)
            yield from encode(batch, brackets=False)
        yield "]" + after
