"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from outsize.engine.engine import Engine
from outsize.engine.group import BeforePlan, EngineGroup
from outsize.errors import InputError
from outsize.options.serving import ServerOptions
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.server.app import build_app
from outsize.server.budget import RequestBudget, default_reserve, share_one_heap
from outsize.server.connections import HttpServer
from outsize.server.lineup import ModelToServe
from outsize.server.listening import bind, listen
from outsize.server.management import Management
from outsize.server.management_routes import ManagementRoutes
from outsize.server.routes import Routes
from outsize.server.served import ServedModels
from outsize.server.worker import ServerWorker

if TYPE_CHECKING:
    from outsize.server.tinker.routes import TinkerRoutes


def serve(models: Sequence[ModelToServe], settings: ServerOptions, first_name: str) -> None:
    with ExitStack() as stack:
        listener = stack.enter_context(bind(settings))  # A port that is taken should not wait.
        training = _Training(stack, settings) if settings.train_dir else None
        routes = open_models(
            stack, models, settings, first_name, training.open if training else None
        )
        served, worker, logged = routes.served, routes.worker, not settings.no_request_log
        app = build_app(routes, settings.api_key, settings.origins, logged, settings.host)
        management = Management(served, worker, settings)
        changes = ManagementRoutes(routes, management, settings.model_dir or ())
        tinker = training.routes(routes) if training else None
        app.routes.extend([*changes.table(), *(tinker.table() if tinker else ())])
        server, url = listen(app, listener, settings, settings.max_queue)

        async def run() -> None:
            commands = await changes.listen(listener.getsockname()[1])
            log.info("Serving %s at %s", ", ".join(x.name for x in served.processors), url)
            await _run(server, worker, tinker)
            if commands:
                commands.close()

        asyncio.run(run())
    if worker.fault:
        raise worker.fault


def open_models(
    stack: ExitStack,
    models: Sequence[ModelToServe],
    settings: ServerOptions,
    first_name: str,
    open_first: Callable[[str, Options, BeforePlan], Engine] | None = None,
) -> Routes:
    """They are closed with the `stack`. The worker is yet to be started."""
    share_one_heap()
    reserve = settings.request_memory or default_reserve(settings.ram)
    to_open = [(each.entry.model, replace(each.options, reserve=reserve)) for each in models]
    group = EngineGroup.open(to_open, partial(open_first, *to_open[0]) if open_first else None)
    stack.callback(group.close)
    served = _name(group, models, RequestBudget(reserve))
    served.first_name = first_name
    _aim(group, settings.target_tpot)
    # The engine takes the GIL back after every kernel, so it cannot wait 5 ms for it.
    sys.setswitchinterval(0.0003)
    gc.freeze()  # A full collection over the libraries' objects would stall every stream.
    return Routes(served, ServerWorker(group, settings.max_queue))


def _name(
    group: EngineGroup, models: Sequence[ModelToServe], budget: RequestBudget
) -> ServedModels:
    served = ServedModels(budget)
    for engine, (entry, _, adapters) in zip(group.members, models, strict=True):
        processor = served.add(engine, entry.names[0], entry.names[1:])
        for name in adapters:
            processor.use_own_template(name)
    return served


def _aim(group: EngineGroup, target: float) -> None:
    """Only the first model is in memory, and so is timed. The others learn from their steps."""
    first, *others = group.members
    for engine in others:
        engine.step_time.target = target
    if (reachable := first.aim_for(target)) > target:
        log.warning(
            "One pass over the weights takes %.0f ms, so --target-tpot is raised to %.0f ms.",
            *(1000 * first.step_time.pass_seconds, 1000 * reachable),
        )


class _Training:
    """Opens the first model with a training service. The SDK is imported first, so that the plan
    counts its memory."""

    def __init__(self, stack: ExitStack, settings: ServerOptions) -> None:
        if not find_spec("tinker"):
            raise InputError("--train-dir needs the SDK's schemas. Run `pip install tinker`.")
        from outsize.server.tinker.checkpoints import claimed
        from outsize.server.tinker.routes import TinkerRoutes
        from outsize.service.service import TrainingService

        folder = Path(settings.train_dir or "").expanduser().absolute()
        stack.enter_context(claimed(folder))
        self._sizes = settings.train_memory, settings.train_max_length
        self._open, self._routes = TrainingService.open, partial(TinkerRoutes, folder=folder)

    def open(self, model: str, options: Options, before_plan: BeforePlan) -> Engine:
        service = self._open(model, options, *self._sizes, before_plan=before_plan)
        self._service, self._model = service, model
        service.engine.runner.resources.callback(service.release)
        log.info("%s", service.describe())
        return service.engine

    def routes(self, routes: Routes) -> "TinkerRoutes":
        return self._routes(routes, self._service, tokenizer=self._model)


async def _run(server: HttpServer, worker: ServerWorker, tinker: "TinkerRoutes | None") -> None:
    worker.start(on_death=lambda: setattr(server, "should_exit", True))
    try:
        async with asyncio.TaskGroup() as tasks:
            training = tasks.create_task(tinker.run()) if tinker else None
            await server.serve([])
            if training:
                training.cancel()
    finally:
        await asyncio.to_thread(worker.stop)
