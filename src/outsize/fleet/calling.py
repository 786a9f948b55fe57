"""Calls a deployment's replicas through Ray Serve, with the caller's own choice of replica."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import RequestRouter

from outsize.fleet.routing import ReplicaFacts

LOST = RayError, RayServeException  # What a call raises if its replica fails or dies.
PATIENCE = 3  # How often Serve may find a chosen replica unresponsive before another is preferred.
Choose = Callable[[Sequence[ReplicaFacts], Sequence[str]], str | None]


class _Choice:
    """A call's first argument, which `ChoosingRouter` reads. Replicas get nothing in its place."""

    def __init__(self, owner: "Replicas", choose: Choose) -> None:
        self.owner, self.choose, self.tried = owner, choose, list[str]()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class ChoosingRouter(RequestRouter):  # type: ignore[misc]
    """It runs in the caller's process, on a thread of Serve's."""

    async def choose_replicas(self, candidate_replicas: Any, pending_request: Any = None) -> Any:
        choice: _Choice = pending_request.args[0]
        choice.owner.router, pending_request.routing_context.should_backoff = self, True
        unresponsive = [x for x in choice.tried if choice.tried.count(x) >= PATIENCE]
        chosen = choice.choose(list(map(_facts, candidate_replicas)), unresponsive)
        choice.tried += filter(None, [chosen])
        own = [each for each in candidate_replicas if each.replica_id.unique_id == chosen]
        return [own or candidate_replicas]


class Replicas:
    """Those of one deployment."""

    def __init__(self, application: str, deployment: str) -> None:
        self.name = deployment
        self.router: ChoosingRouter | None = None
        self._handle = serve.get_deployment_handle(deployment, application).options(stream=True)

    def current(self) -> list[ReplicaFacts]:
        """Those that run now. Serve says so only once there has been a call."""
        return list(map(_facts, list(self.router.curr_replicas.values()))) if self.router else []

    @asynccontextmanager
    async def calling(self, choose: Choose, method: str, *arguments: Any) -> AsyncIterator[Any]:
        """Gives what a method yields. `choose` gets the replicas and the unresponsive ones' ids,
        perhaps several times. If it names none that runs, any takes the call."""
        results = getattr(self._handle, method).remote(_Choice(self, choose), *arguments)
        try:
            yield results
        finally:
            results.cancel()

    async def call(self, replica: str | None, method: str, *arguments: Any) -> list[Any]:
        async with self.calling(lambda *_: replica, method, *arguments) as results:
            return [each async for each in results]


def quieten() -> None:
    """Serve's own notices, of each death and retry, are in its log files."""
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)


def _facts(replica: Any) -> ReplicaFacts:
    return ReplicaFacts(**replica.replica_metadata | (replica.routing_stats or {}))
