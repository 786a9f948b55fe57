"""A replica's other ranks, which run as Ray tasks in its placement group, and end with it."""

import os
import socket
from collections.abc import Callable
from typing import Any

import ray
from ray.util import get_current_placement_group, get_node_ip_address
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outsize.ranks.ray_cluster import Share


def launch(size: int, share: Share, follow: Callable[[], None]) -> list[Any]:
    """Does a launcher's work, with this process as rank 0. Gives the other ranks' results."""
    with socket.create_server(("", 0)) as unused:
        port = unused.getsockname()[1]
    job = {"MASTER_ADDR": get_node_ip_address(), "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    os.environ.update(job, RANK="0")
    task, group = ray.remote(max_calls=1, max_retries=0)(_run), get_current_placement_group()
    return [
        task.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank), **share.resources
        ).remote(job | {"RANK": str(rank)}, follow)
        for rank in range(1, size)
    ]


def _run(variables: dict[str, str], follow: Callable[[], None]) -> None:
    os.environ.update(variables)
    follow()
