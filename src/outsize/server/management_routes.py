"""The two ways to change a running server's models: routes, and the operator's own socket."""

import asyncio
import json
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outsize.errors import BudgetError, InputError, ModelError
from outsize.options.served_models import ModelEntry, PlainModelOptions, parse_entry
from outsize.reporting.progress import log
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.management import Management
from outsize.server.routes import Routes, model_entry
from outsize.server.status import status
from outsize.server.transport import json_response
from outsize.system import control


class ManagementRoutes:
    """A change goes on to its end even if its caller leaves. Routes reach only `folders`."""

    def __init__(self, routes: Routes, management: Management, folders: Sequence[str]) -> None:
        self._routes, self._management = routes, management
        self._folders = [Path(folder).expanduser().resolve() for folder in folders]

    def table(self) -> list[Route]:
        return [
            Route("/v1/models", self._add, methods=["POST"]),
            Route("/v1/models/{name:path}", self._remove, methods=["DELETE"]),
        ]

    async def listen(self, port: int) -> asyncio.Server | None:
        """For `outsize models`."""
        try:
            return await asyncio.start_unix_server(self._command, control.address(port))
        except OSError as error:
            log.warning("`outsize models` cannot reach this server: %s.", error.strerror)
            return None

    async def _add(self, request: Request) -> Response:
        self._check_allowed()
        entry, base = await self._routes.in_thread(self._entry, request)
        await _change(self._management.add(entry, base, opens_base=False))
        return json_response(model_entry(self._routes.served.find(entry.names[0]), entry.names[0]))

    async def _remove(self, request: Request) -> Response:
        self._check_allowed()
        await _change(self._management.remove(name := request.path_params["name"]))
        return json_response({"id": name, "object": "model", "deleted": True})

    def _check_allowed(self) -> None:
        if not self._folders:
            raise ApiError(403, "Clients may not add or remove models here. See --model-dir.")

    def _entry(self, given: Any) -> tuple[ModelEntry, str | None]:
        if not (isinstance(given, dict) and isinstance(given.get("model"), str)):
            raise InputError('The body must be like {"model": NAME}, for what is in --model-dir.')
        name, base = given.pop("name", None) or given["model"], given.pop("base", None)
        entry = parse_entry(name, given, PlainModelOptions)
        return entry._replace(model=str(self._within(entry.model))), base and str(base)

    def _within(self, name: str) -> Path:
        """What lies outside gets the answer of what is missing."""
        for folder in self._folders:
            with suppress(OSError, ValueError, RuntimeError):
                if (path := (folder / name).resolve(strict=True)).is_relative_to(folder):
                    return path
        raise ApiError(404, f"There is no {name[:200]!r} in --model-dir.", param="model")

    async def _command(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One line of JSON each way."""
        answer: Json
        try:
            if not control.is_own_user(writer.get_extra_info("socket")):
                raise InputError("That server belongs to another user.")
            await self._perform(json.loads(await reader.readline()))
            answer = status(self._routes.served, self._routes.worker.group)
        except Exception as error:
            answer = ApiError.of(error, "").plain_body()
        writer.write(json.dumps(answer).encode() + b"\n")
        writer.close()

    async def _perform(self, command: Json) -> None:
        if command["verb"] == "add":
            entry = parse_entry(command["name"], command["entry"])
            await _change(self._management.add(entry, command["base"]))
        elif command["verb"] == "remove":
            await _change(self._management.remove(command["name"]))


async def _change(work: Awaitable[None]) -> None:
    """A model that cannot be served is the caller's fault here, and not the server's."""
    try:
        await asyncio.shield(work)
    except (ModelError, BudgetError) as error:
        raise ApiError(400, str(error)) from error
    except OSError as error:
        raise ApiError(400, f"{error.strerror}: {error.filename}.") from error
