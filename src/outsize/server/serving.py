"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from outsize.engine.engine import Engine
from outsize.errors import InputError
from outsize.options.serving import ServerOptions
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.server.app import Routes, build_app
from outsize.server.budget import RequestBudget, default_reserve, share_one_heap
from outsize.server.connections import HttpServer
from outsize.server.processor import RequestProcessor
from outsize.server.worker import Worker

if TYPE_CHECKING:
    from outsize.server.tinker.routes import TinkerRoutes


def serve(model: str, options: Options, settings: ServerOptions) -> None:
    share_one_heap()
    name, *aliases = [name for name in settings.served_model_name or () if name] or [model]
    origins = [origin.rstrip("/").lower() for origin in settings.allow_origin or ()]
    options = replace(options, reserve=settings.request_memory or default_reserve(options.ram))
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(settings))  # A port that is taken should not wait.
        if settings.train_dir:
            engine, make_tinker = _open_training(stack, model, options, settings)
        else:
            engine = stack.enter_context(closing(Engine.open(model, options, grammars=True)))
        budget = RequestBudget(options.reserve, images=bool(engine.template.image_tokens))
        processor = RequestProcessor(engine, name, aliases, budget)
        if (reachable := engine.aim_for(settings.target_tpot)) > settings.target_tpot:
            log.warning(
                "One pass over the weights takes %.0f ms, so --target-tpot is raised to %.0f ms.",
                *(1000 * engine.step_time.pass_seconds, 1000 * reachable),
            )
        worker = Worker(engine, settings.max_queue)
        routes = Routes(processor, worker)
        app = build_app(routes, settings.api_key, origins, not settings.no_request_log)
        if tinker := make_tinker(routes) if settings.train_dir else None:
            app.routes.extend(tinker.table())
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        server = HttpServer(app, listener, settings.max_queue)
        # The engine takes the GIL back after every kernel, so it cannot wait 5 ms for it.
        sys.setswitchinterval(0.0003)
        gc.freeze()  # A full collection over the libraries' objects would stall every stream.
        listener.listen(2048)
        host, port = listener.getsockname()[:2]
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("Anyone who can reach this machine can use the model. See --api-key.")
        log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)
        asyncio.run(_run(server, worker, tinker))
    if worker.fault:
        raise worker.fault


def _open_training(
    stack: ExitStack, model: str, options: Options, settings: ServerOptions
) -> tuple[Engine, Callable[[Routes], "TinkerRoutes"]]:
    """The SDK is imported first, so that the plan counts its memory."""
    if not find_spec("tinker"):
        raise InputError("--train-dir needs the SDK's schemas. Run `pip install tinker`.")
    from outsize.server.tinker.checkpoints import claimed
    from outsize.server.tinker.routes import TinkerRoutes
    from outsize.service.service import TrainingService

    stack.enter_context(claimed(folder := Path(settings.train_dir or "").expanduser().absolute()))
    sizes = settings.train_memory, settings.train_max_length
    service = stack.enter_context(closing(TrainingService.open(model, options, *sizes)))
    log.info("%s", service.describe())
    return service.engine, lambda routes: TinkerRoutes(routes, service, folder, model)


async def _run(server: HttpServer, worker: Worker, tinker: "TinkerRoutes | None") -> None:
    worker.start(on_death=lambda: setattr(server, "should_exit", True))
    try:
        async with asyncio.TaskGroup() as tasks:
            training = tasks.create_task(tinker.run()) if tinker else None
            await server.serve([])
            if training:
                training.cancel()
    finally:
        await worker.stop()


def _bind(settings: ServerOptions) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: "
            f"{getattr(error, 'strerror', error)}. Choose another --host or --port."
        ) from error
    return listener
