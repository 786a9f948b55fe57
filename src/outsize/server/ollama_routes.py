"""Ollama's routes: its names for models, and its lists and descriptions of them."""

import hashlib
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outsize.checkpoint.gguf.source import GgufSource
from outsize.server.budget import Account
from outsize.server.calls import OLLAMA_PROTOCOLS
from outsize.server.encoding import Json
from outsize.server.fields import Fields
from outsize.server.processor import RequestProcessor
from outsize.server.protocols.ollama import envelope
from outsize.server.routes import Routes
from outsize.server.status import placement
from outsize.server.transport import json_response

VERSION = "0.13.0"  # Clients choose their features by it. These routes follow that release.
_NEVER = "9999-12-31T00:00:00Z"  # A model leaves memory only when another wants the room.
_CONTENT = {"/api/chat": ["messages"], "/api/generate": ["prompt", "suffix", "images"]}
_PARAMETERS = {"repetition_penalty": "repeat_penalty"}


class _ShowRequest(Fields):
    harmless = ("verbose", "name", "options")
    neutral: ClassVar[Json] = {"system": "", "template": ""}
    model: str


class OllamaRoutes:
    """What each route does."""

    def __init__(self, routes: Routes) -> None:
        self._routes, self._served, self._worker = routes, routes.served, routes.worker

    def table(self) -> list[Route]:
        return [
            *(Route(x, partial(self._call, x), methods=["POST"]) for x in OLLAMA_PROTOCOLS),
            Route("/api/show", partial(self._routes.answer, self._show), methods=["POST"]),
            Route("/api/tags", self._tags),
            Route("/api/ps", self._running),
            Route("/api/version", self._version),
        ]

    async def _call(self, path: str, request: Request) -> Response:
        given = await self._routes.in_thread(self._with_known_name, request)
        if isinstance(given, dict) and path in _CONTENT and not any(map(given.get, _CONTENT[path])):
            return json_response(await self._load(path, given))
        return await self._routes.call(OLLAMA_PROTOCOLS[path], request, lambda _: given)

    def _with_known_name(self, given: Any) -> Any:
        """Ollama's clients add the tag `latest` to a name that has none."""
        name = given.get("model") or given.get("name") if isinstance(given, dict) else None
        if isinstance(name, str):
            given["model"] = name if name in self._served.names else name.removesuffix(":latest")
        return given

    async def _load(self, path: str, given: Json) -> Json:
        """A request with nothing to answer brings a model into memory, or else takes it out."""
        name = str(given.get("model") or self._served.default_name("completion"))
        engine, group = self._served.find(name).engine, self._worker.group
        unloads = given.get("keep_alive") in (0, "0", "0s", "0m")
        await self._worker.run_job(partial(group.unload if unloads else group.warm, engine))
        empty = {"message": {"role": "assistant", "content": ""}}
        ending = {"done": True, "done_reason": "unload" if unloads else "load"}
        return envelope(name) | (empty if path == "/api/chat" else {"response": ""}) | ending

    async def _version(self, request: Request) -> Response:
        return json_response({"version": VERSION})

    async def _tags(self, request: Request) -> Response:
        models = [_entry(each, name) for each in self._served.processors for name in each.names]
        return json_response({"models": models})

    async def _running(self, request: Request) -> Response:
        models = []
        for each in self._served.processors:
            tiers = placement(each.engine)
            if tiers["gpu"]["weights"] + tiers["ram"]["weights"]:
                vram, ram = (sum(tiers[name].values()) for name in ("gpu", "ram"))
                own = {"size": vram + ram, "size_vram": vram, "context_length": each.context}
                models.append(_entry(each, each.name) | own | {"expires_at": _NEVER})
        return json_response({"models": models})

    def _show(self, given: Any, account: Account) -> Json:
        processor = self._served.find(
            _ShowRequest.model_validate(self._with_known_name(given)).model
        )
        engine, entry = processor.engine, _entry(processor, processor.name)
        model, family = engine.planner.files.whole, entry["details"]["family"]
        defaults = engine.defaults.sampling.items()
        return {
            "modelfile": "",
            "parameters": "\n".join(f"{_PARAMETERS.get(name, name)} {x}" for name, x in defaults),
            "template": engine.template.source,
            "details": entry["details"],
            "model_info": {
                "general.architecture": family,
                "general.parameter_count": model.total(lambda weight: weight.parameters),
                f"{family}.context_length": processor.context,
                f"{family}.embedding_length": model.hidden_size,
                f"{family}.block_count": len(model.blocks),
            },
            "capabilities": [name for name in processor.capabilities if name != "rerank"],
            "modified_at": entry["modified_at"],
        }


def _entry(processor: RequestProcessor, name: str) -> Json:
    files = processor.engine.planner.files
    family, count = files.config.get("model_type"), files.whole.total(lambda x: x.parameters)
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(processor.created, UTC).isoformat(),
        "size": files.whole.total(lambda weight: weight.size),
        "digest": hashlib.sha256(
            processor.engine.runner.identity + ascii(name).encode()
        ).hexdigest(),
        "details": {
            "parent_model": "" if name in processor.own_names else processor.name,
            "format": "gguf" if isinstance(files.source, GgufSource) else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
            "quantization_level": files.whole.main_format.name.upper(),
        },
    }
