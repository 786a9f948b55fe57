"""Replicas of a server on Ray Serve. `app` is the application for `serve deploy` and KubeRay."""

from collections.abc import Mapping
from typing import Any


def app(arguments: Mapping[str, Any]) -> Any:
    """Takes `model`, and the options of `outsize serve` as a config file names them."""
    from outsize.fleet.application import with_ingress

    return with_ingress(arguments)
