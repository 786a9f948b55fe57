"""`outsize serve --replicas`: the replicas run on Ray, and this process is their ingress."""

import asyncio
import gc
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from outsize.errors import OutsizeError
from outsize.options.serving import ServerOptions
from outsize.ranks.ray_cluster import connected, require_ray
from outsize.reporting.progress import log
from outsize.server.listening import bind, listen


def serve_fleet(models: Sequence[str], settings: ServerOptions) -> None:
    require_ray("--replicas", settings.ray_address)
    from outsize.fleet import application
    from outsize.fleet.ingress import Ingress

    with ExitStack() as stack:
        listener, most = (
            stack.enter_context(bind(settings)),
            application.processes_of(settings).most,
        )
        threads = stack.enter_context(connected(settings.ray_address, settings.threads, most))
        # The same command thereby replaces what one that was killed has left on a cluster.
        name = f"outsize-{socket.gethostname()}-{listener.getsockname()[1]}"
        replicas = application.replicas(models, settings, threads)
        stack.enter_context(_running(name, replicas, bool(settings.ray_address)))

        async def run() -> None:
            ingress = Ingress(name, settings)
            names, notices = await ingress.greet()
            for notice in notices:
                log.warning("%s", notice)
            server, url = listen(ingress.app, listener, settings, ingress.max_queue)
            gc.freeze()
            log.info("Serving %s at %s", ", ".join(names), url)
            await server.serve([])

        asyncio.run(run())


@contextmanager
def _running(name: str, application: object, is_shared: bool) -> Iterator[None]:
    """Serve is started without proxies, unless it runs already. A cluster that `is_shared` is left
    as it was found."""
    from ray import serve

    from outsize.fleet.calling import quieten

    quieten()
    was_in_use = bool((status := serve.status()).applications or status.proxies)
    serve.start(proxy_location="Disabled")
    quieten()
    try:
        log.info("Starting the replicas.")
        try:
            serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise _refusal(serve.status().applications.get(name), error) from error
        yield
    finally:
        serve.delete(name)
        if is_shared and not (was_in_use or serve.status().applications):
            serve.shutdown()


def _refusal(status: Any, error: Exception) -> OutsizeError:
    from outsize.fleet.replica import REFUSAL

    messages = (each.message for each in status.deployments.values()) if status else ()
    text = "\n".join([str(error), *messages]).strip()
    if own := re.search(f"RuntimeError: {REFUSAL}(.*)", text):
        return OutsizeError(own[1])
    cause = text.rpartition("\n")[2][:300].rstrip(".")
    return OutsizeError(f"A replica did not start: {cause}. See Ray's logs.")
