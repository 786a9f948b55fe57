"""A fleet as a Ray Serve application."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig
from starlette.applications import Starlette
from starlette.routing import Mount

from outsize.errors import InputError
from outsize.fleet import scaling
from outsize.fleet.calling import ChoosingRouter
from outsize.fleet.ingress import Ingress
from outsize.fleet.messages import PREFILL, REPLICAS
from outsize.fleet.replica import Replica, Spec
from outsize.options.declaring import declared, flag
from outsize.options.fleet import Count
from outsize.options.serving import ServerOptions
from outsize.ranks.ray_cluster import Share
from outsize.server.lineup import entries_of

DRAIN_SECONDS = 10  # Replies that have not ended by then move to other replicas.
UPSCALE_SECONDS = 2  # How long an excess must last.
_OF_THE_COMMAND = "port", "ray_address"


def processes_of(settings: ServerOptions) -> Count:
    counts = [each for each in (settings.replicas, settings.prefill_replicas) if each]
    return Count(*(sum(each) * (settings.ranks or 1) for each in zip(*counts, strict=True)))


def replicas(models: Sequence[str], settings: ServerOptions, threads: int | None) -> Any:
    """The deployments that hold models, each process of which takes `threads`, or a machine."""
    assert settings.replicas
    device = "cuda" if settings.gpu_flags else settings.device
    spec = Spec(models, settings, Share.of(threads, device, processes_of(settings).most))
    prefill = settings.prefill_replicas
    others = [_deployment(PREFILL, prefill, spec).bind(spec)] if prefill else []
    return _deployment(REPLICAS, settings.replicas, spec).bind(spec, *others)


def with_ingress(arguments: Mapping[str, Any]) -> Any:
    """With the ingress as a deployment too, behind Serve's own proxies."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    model, known = given.pop("model", []), declared(ServerOptions)
    for name in given:
        if name not in known or name in _OF_THE_COMMAND:
            raise InputError(f"The application takes no {flag(name)}. See docs/fleets.md.")
        if known[name].kind.type == list[str] and isinstance(given[name], str):
            given[name] = [given[name]]
    usual: dict[str, Any] = {"replicas": 1, "api_key": os.environ.get("OUTSIZE_API_KEY")}
    settings = ServerOptions(**usual | given)
    entries_of(models := [model] if isinstance(model, str) else model, settings)
    assert settings.replicas
    ingress = serve.deployment(
        serve.ingress()(_IngressDeployment),
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * settings.max_queue * settings.replicas.most,
    )
    return ingress.bind(settings, replicas(models, settings, settings.threads))


class _IngressDeployment:
    """There is one, since it holds the router's knowledge and the stored responses."""

    async def __init__(self, settings: ServerOptions, _: object) -> None:  # type: ignore[misc]
        self._ingress = Ingress(serve.get_replica_context().app_name, settings)
        await self._ingress.greet()

    def __serve_build_asgi_app__(self) -> Starlette:
        """The outer one takes Serve's notices of its start and end, which the guard would not."""
        return Starlette(routes=[Mount("", self._ingress.app)])


def _deployment(name: str, count: Count, spec: Spec) -> Any:
    settings, share = spec.settings, spec.share
    own: dict[str, Any] = {"num_replicas": count.least}
    if count.scales:
        policy = AutoscalingPolicy(
            policy_function=scaling.Policy, policy_kwargs={"target_ttft": settings.target_ttft}
        )
        own = {
            "autoscaling_config": AutoscalingConfig(
                min_replicas=count.least,
                max_replicas=count.most,
                upscale_delay_s=UPSCALE_SECONDS,
                downscale_delay_s=settings.downscale_delay,
                look_back_period_s=2 * UPSCALE_SECONDS,
                metrics_interval_s=UPSCALE_SECONDS / 2,
                policy=policy,
            )
        }
    if settings.ranks:
        own["placement_group_bundles"] = [{"CPU": share.cpus, "GPU": share.gpus}] * settings.ranks
        own["placement_group_strategy"] = "PACK" if share.threads else "STRICT_SPREAD"
    elif not share.threads:
        own["max_replicas_per_node"] = 1
    return serve.deployment(
        Replica,
        name=name,
        ray_actor_options=share.resources,
        max_ongoing_requests=8 * settings.max_queue + 64,  # Its own queue refuses first.
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=2,
        max_constructor_retry_count=2,
        request_router_config=RequestRouterConfig(
            request_router_class=ChoosingRouter, request_routing_stats_period_s=2
        ),
        logging_config={"enable_access_log": False},
        **own,
    )
