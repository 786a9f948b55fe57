"""What the server holds for each process that uses the SDK, for as long as that lives."""

import time
import uuid
from collections import deque
from dataclasses import dataclass, field

from outsize.server.errors import ApiError
from outsize.server.tinker.checkpoints import Checkpoint
from outsize.service.client import ClientAdapter

MAX_SESSIONS = 1024
MAX_SAMPLERS = 4096  # Of a session. Then the oldest is forgotten.
SILENT_SECONDS = 3600  # A session ends after this long with no heartbeat,
DOUBTFUL_SECONDS = 30  # or after this long, if another needs its room. The SDK's come every 10.


@dataclass(eq=False)
class Model:
    """A training client."""

    id: str
    adapter: ClientAdapter
    snapshots: deque[Checkpoint] = field(default_factory=deque)  # Oldest first.
    inflight: Checkpoint | None = None  # What its `inflight` samplers read.


@dataclass(eq=False)
class Session:
    """The ids of its models, samplers and calls begin with its own, and a colon."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    heard: float = field(default_factory=time.monotonic)
    models: dict[str, Model] = field(default_factory=dict)
    # Each samples from a checkpoint, from a model's newest weights, or from the base.
    samplers: dict[str, Checkpoint | Model | None] = field(default_factory=dict)

    def add_sampler(self, number: int, weights: Checkpoint | Model | None) -> str:
        self.samplers[name := f"{self.id}:sample:{number}"] = weights
        if len(self.samplers) > MAX_SAMPLERS:
            del self.samplers[next(iter(self.samplers))]
        return name


class Sessions:
    """The open sessions. They belong to the event loop."""

    def __init__(self) -> None:
        self._open: dict[str, Session] = {}

    def __len__(self) -> int:
        return len(self._open)

    def create(self) -> Session:
        if len(self._open) >= MAX_SESSIONS:
            raise ApiError(429, f"{MAX_SESSIONS:,} sessions are open. Close some.")
        session = Session()
        self._open[session.id] = session
        return session

    def of(self, name: str) -> Session:
        """By its id, or that of anything in it. Asking counts as a heartbeat."""
        if not (session := self._open.get(name.partition(":")[0])):
            raise ApiError(
                410,
                "This session has ended, or the server was restarted. Make a new ServiceClient, "
                "and go on from a checkpoint.",
            )
        session.heard = time.monotonic()
        return session

    def model(self, name: str) -> Model:
        if name not in (models := self.of(name).models):
            raise ApiError(404, f"There is no training client {name[:200]!r}.")
        return models[name]

    def sampled(self, name: str) -> Checkpoint | None:
        """What a sampler reads now."""
        if name not in (samplers := self.of(name).samplers):
            raise ApiError(404, f"There is no sampling client {name[:200]!r}.")
        return weights.inflight if isinstance(weights := samplers[name], Model) else weights

    def silent_for(self, seconds: float) -> list[Session]:
        return [each for each in self._open.values() if each.heard < time.monotonic() - seconds]

    def remove(self, session: Session) -> None:
        self._open.pop(session.id, None)
