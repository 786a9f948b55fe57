"""What the ingress and the replicas send each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outsize.engine.stamp import Stamp
from outsize.server.response_store import StoredTurn

REPLICAS, PREFILL = "replicas", "prefill"  # The deployments.


class Delta(NamedTuple):
    """What one choice has gained, with any packed log-probabilities of each token."""

    index: int  # type: ignore[assignment]
    tokens: Sequence[int]
    scores: Sequence[bytes]
    is_last: bool


class Source(NamedTuple):
    """A replica to get a prompt's keys and values from."""

    deployment: str
    replica: str


@dataclass
class Call:
    """An HTTP request on its way to a replica, with all that another has made of its reply."""

    method: str
    path: str
    body: bytes = b""
    stamp: Stamp = field(default_factory=Stamp)
    earlier: Sequence[StoredTurn] = ()  # Those that `previous_response_id` names.
    source: Source | None = None
    deltas: list[Delta] | None = None  # None until its reply has started.
    cached_tokens: int = 0


@dataclass
class Piece:
    """Some of a response. Its body is just what its deltas led to, so it is sent whole or not at
    all. The first has the status, or for a reply that is not streamed, the last."""

    status: int = 0
    headers: Sequence[tuple[bytes, bytes]] = ()
    body: bytearray = field(default_factory=bytearray)
    deltas: list[Delta] | None = None  # None if the reply cannot be carried on elsewhere.
    cached_tokens: int = 0
    is_answered: bool = False  # Whether the prompt has been read.
    is_last: bool = False
    stored: Sequence[StoredTurn] = ()  # These two come last.
    notes: Mapping[str, object] = field(default_factory=dict)  # For the log.
