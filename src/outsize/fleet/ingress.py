"""A fleet's routes. It guards them as a server does, answers for all the replicas' state, and
forwards the rest."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outsize.fleet.calling import LOST, Replicas
from outsize.fleet.forwarding import Fleet, ForwardedResponse
from outsize.fleet.messages import PREFILL, REPLICAS, Call
from outsize.fleet.prompts import routed
from outsize.fleet.routing import RoutedRequest
from outsize.options.serving import ServerOptions
from outsize.server import page
from outsize.server.app import guarded
from outsize.server.budget import RESERVE_BYTES, RequestBudget
from outsize.server.errors import ApiError
from outsize.server.guard import take_json
from outsize.server.routes import SMALL_BODY_BYTES
from outsize.server.transport import json_response

POLL_SECONDS = 5  # A replica that takes longer is left out of the metrics.
MOST_RESERVES = 8  # The ingress has the --request-memory of all the replicas, up to so many.
_METHODS = "GET", "POST", "PUT", "PATCH", "DELETE"


class Ingress:
    """The way in to the deployments of an application."""

    def __init__(self, application: str, settings: ServerOptions) -> None:
        assert settings.replicas
        reserve, most = settings.request_memory or RESERVE_BYTES, settings.replicas.most
        self._budget = budget = RequestBudget(reserve * min(most, MOST_RESERVES))
        budget.allow_images()  # Replicas that take none refuse a body of that size themselves.
        self.max_queue = settings.max_queue * most
        prefill = Replicas(application, PREFILL) if settings.prefill_replicas else None
        self._fleet = Fleet(Replicas(application, REPLICAS), prefill, budget.responses)
        self._deployments = [self._fleet.replicas, *filter(None, [prefill])]
        self._one_large = asyncio.Lock()
        own = {"/health": self._health, "/metrics": self._metrics, "/status": self._status}
        routes = [*(Route(path, work) for path, work in own.items()), *page.table()]
        app = Starlette(routes=[*routes, Route("/{path:path}", self._forward, methods=_METHODS)])
        logged = not settings.no_request_log
        self.app = guarded(app, budget, settings.api_key, settings.origins, logged, settings.host)

    async def greet(self) -> tuple[list[str], list[str]]:
        """Must come first. Gives the models' names, and the replicas' warnings."""
        notices = dict[str, None]()
        for each in self._deployments:
            ((names, _),) = await each.call(None, "describe")
            for replica in each.current():
                with suppress(*LOST):
                    notices |= dict.fromkeys((await each.call(replica.id, "describe"))[0][1])
        return names, list(notices)

    async def _forward(self, request: Request) -> Response:
        if self._fleet.open_requests >= self.max_queue:
            raise ApiError(429, "The server's queue is full. Try again soon.", "queue_full")
        call = Call(request.method, request.scope["path"], bytes(request.scope["body"]))
        call.path = call.path.removeprefix(request.scope.get("root_path", ""))
        if len(call.body) > SMALL_BODY_BYTES:  # Parsing takes many times its size.
            async with self._one_large:
                own = await asyncio.to_thread(self._read, request, call)
        else:
            own = await asyncio.to_thread(self._read, request, call)
        return ForwardedResponse(self._fleet, call, own)

    def _read(self, request: Request, call: Call) -> RoutedRequest:
        """The replica finds any fault again, and says so as its route does."""
        body, account = None, request.scope["account"]
        try:
            body = take_json(request)
            if isinstance(body, dict) and isinstance(body.get("previous_response_id"), str):
                call.earlier = self._budget.responses.conversation(body["previous_response_id"])
        except ApiError as error:
            if error.status == 429:
                raise
        account.clear()
        account.charge(len(call.body), "body")
        return routed(body, call.earlier)

    async def _health(self, request: Request) -> Response:
        if not self._fleet.replicas.current():
            raise ApiError(503, "No replica is running. Ray is starting more.")
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        (registry := CollectorRegistry()).register(
            _Metrics(self._fleet, await self._poll("/metrics"))
        )
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def _status(self, request: Request) -> Response:
        reports = [json.loads(text) for _, _, text in await self._poll("/status")]
        if not reports:
            raise ApiError(503, "No replica is running. Ray is starting more.")
        return json_response(_summed(reports) | {"replicas": len(reports)})

    async def _poll(self, path: str) -> list[tuple[str, str, str]]:
        """Each replica's deployment and id, and its response."""

        async def get(replicas: Replicas, name: str) -> tuple[str, str, str] | None:
            def choose(running: Sequence[Any], _: object) -> str:
                reached[:] = [each for each in running if each.id == name]
                return name

            reached: list[object] = []
            with suppress(TimeoutError, *LOST):
                async with (
                    asyncio.timeout(POLL_SECONDS),
                    replicas.calling(choose, "answer", Call("GET", path)) as pieces,
                ):
                    text = b"".join([piece.body async for piece in pieces]).decode()
                    return (replicas.name, name, text) if reached else None
            return None

        polls = [get(each, replica.id) for each in self._deployments for replica in each.current()]
        return list(filter(None, await asyncio.gather(*polls)))


class _Metrics(Collector):
    """The replicas' own, each with its labels, and the fleet's."""

    def __init__(self, fleet: Fleet, reports: Sequence[tuple[str, str, str]]) -> None:
        self._fleet, self._reports = fleet, reports

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for deployment, replica, text in self._reports:
            own = {"deployment": deployment, "replica": replica}
            for family in text_string_to_metric_families(text):
                samples, family.samples = family.samples, []
                known = families.setdefault(family.name, family)
                known.samples += [each._replace(labels=each.labels | own) for each in samples]
        yield from families.values()
        counts = GaugeMetricFamily("outsize_replicas", "Running.", labels=["deployment"])
        for each in filter(None, [self._fleet.replicas, self._fleet.prefill]):
            counts.add_metric([each.name], len(each.current()))
        yield counts
        text = "Whose replica died or drained."
        yield CounterMetricFamily("outsize_moved_requests", text, self._fleet.moves)


def _summed(values: Sequence[Any], name: str = "") -> Any:
    """Several replicas' status as one server's. They all list the same models."""
    first = next((each for each in values if each is not None), None)
    if isinstance(first, dict):
        return {key: _summed([each[key] for each in values], key) for key in first}
    if name == "models":
        return [_summed(each) for each in zip(*values, strict=False)]
    if isinstance(first, int | float):
        return (max if name == "max_model_len" else sum)(each or 0 for each in values)
    return first
