"""A real Ray cluster of several nodes on this machine, and commands whose actors are patched.

`python -m support.on_ray MODULE:FUNCTION,... ARGUMENTS` calls those functions in the command's own
process and in each replica or worker, and then runs `outsize ARGUMENTS`.
"""

import os
import re
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import psutil

from outsize.ranks.ray_cluster import require_ray

TESTS = Path(__file__).parents[1]


def environment():
    paths = filter(None, [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def command(*patches):
    names = (f"{each.__module__}:{each.__name__}" for each in patches)
    return sys.executable, "-m", "support.on_ray", ",".join(names)


@contextmanager
def cluster(nodes, cpus=1, gpus=0):
    """Gives its address. Its head has no CPUs for actors."""
    require_ray("A cluster", None)
    from ray.cluster_utils import Cluster

    with mock.patch.dict(os.environ, environment()):
        shared = {"object_store_memory": 200 << 20}
        own = Cluster(True, head_node_args=shared | {"num_cpus": 0, "include_dashboard": False})
        try:
            for _ in range(nodes):
                own.add_node(wait=False, num_cpus=cpus, num_gpus=gpus, **shared)
            own.wait_for_nodes(120)
            yield own.address
        finally:
            own.shutdown()


def actors(title):
    """Those that descend from this process, and have that in their title."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            line = " ".join(process.cmdline())
            found += [process] * (line.startswith("ray::") and title in line)
    return found


def busy_replicas(server):
    """The processes of those with a running sequence. The name of each one's log has its id."""
    names = re.findall(
        r'outsize_sequences.*replica="(\w+)",state="running"} [1-9]',
        server.http.get("/metrics").text,
    )
    found = []
    for process in actors(":replicas"):
        with suppress(psutil.Error):
            found += [process] * any(x in file.path for file in process.open_files() for x in names)
    return found


def always_transfer():
    """A tiny model computes a prompt sooner than any link could bring it."""
    from outsize.fleet import kv_transfer

    kv_transfer.transfer_pays = lambda engine, known, position, link: position >= known + 32
    kv_transfer.OFFER_SECONDS = 30


def slow_steps():
    """So that a tiny model's streams last."""
    import time

    from outsize.engine.engine import Engine

    step = Engine.step
    Engine.step = lambda engine: (time.sleep(0.02), step(engine))[1]


def patch(names):
    for name in filter(None, names.split(",")):
        resolve_name(name)()


def patched(kind, method, names):
    def with_patches(self, *arguments):
        from support.on_ray import patch

        patch(names)
        return getattr(kind, method)(self, *arguments)

    def yielding(self, *arguments):
        yield from with_patches(self, *arguments)

    return type(kind.__name__, (kind,), {method: yielding if method == "open" else with_patches})


if __name__ == "__main__":
    from outsize.cli.app import main

    require_ray("This", "given" if "--ray-address" in sys.argv else None)
    patch(names := sys.argv.pop(1))
    if sys.argv[1] == "serve":
        from outsize.fleet import application

        application.Replica = patched(application.Replica, "__init__", names)
    else:
        from outsize.reinforcement.distributed import pool

        pool.Worker = patched(pool.Worker, "open", names)
    main()
