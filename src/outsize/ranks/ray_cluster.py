"""Joins or starts a Ray cluster, and says what each of our processes there takes of a machine."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

from outsize.errors import InputError, brief
from outsize.system.sizes import MIB
from outsize.system.topology import usable_cores

RAM_SHARE = 0.85  # Of its part of a machine, as for a process alone.
LOCAL_STORE_BYTES = 256 * MIB  # What passes through a local Ray's object store does not stay long.
log = logging.getLogger("outsize")


def require_ray(option: str, address: str | None) -> None:
    """Before Ray is first imported, since it reads its settings then."""
    if not all(map(find_spec, ("ray", "fastapi", "grpc"))):
        raise InputError(f'{option} needs Ray. In a checkout, run `pip install ".[ray]"`.')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    if not (address or "ray" in sys.modules):
        # Despite its name, this keeps Ray to the loopback address on Linux too. Serve's replicas
        # each open one port on every address all the same, so a token guards those.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())


@contextmanager
def connected(
    address: str | None, threads: int | None, processes: int, store_bytes: int = 0
) -> Iterator[int | None]:
    """With no address, it starts a Ray with room for so many processes and for `store_bytes` of
    objects, unless the calling program has one. Gives their threads, or None if each is to have a
    machine."""
    import ray

    if ray.is_initialized() and not address:
        yield threads
        return
    local: dict[str, Any] = {}
    if not address:
        threads = threads or max(1, usable_cores() // processes)
        local = {
            "num_cpus": threads * processes,
            "object_store_memory": LOCAL_STORE_BYTES + store_bytes,
        }
        local |= {"include_dashboard": False}
    try:
        ray.init(address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot use Ray at {address or 'this machine'}: {brief(error)}. Check --ray-address, "
            "which `ray start` prints."
        ) from error
    try:
        yield threads
    finally:
        ray.shutdown()


class Share(NamedTuple):
    """What one process asks Ray for. With no `threads`, it has a machine to itself."""

    threads: int | None
    cpus: int
    gpus: int
    folder: str  # The command's, which relative paths start from.

    @classmethod
    def of(cls, threads: int | None, device: str, processes: int) -> Self:
        """`--device auto` takes GPUs if the cluster has one for each process."""
        import ray

        nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
        sizes = [int(each["CPU"]) for each in nodes if each.get("CPU")]
        gpus = sum(each.get("GPU", 0) for each in nodes)
        takes_gpu = device == "cuda" or (device == "auto" and gpus >= processes)
        room = sum(size // threads for size in sizes) if threads else len(sizes)
        if (room := min(room, int(gpus)) if takes_gpu else room) < processes:
            unit = f"{threads} CPUs" if threads else "a machine"
            log.warning(
                "Ray has room for %s of %s processes, each with %s%s. The others wait until it "
                "grows. See --threads.",
                *(room, processes, unit, " and a GPU" * takes_gpu),
            )
        return cls(threads, threads or min(sizes, default=1), int(takes_gpu), os.getcwd())  # noqa: PTH109

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def settle(self, ram: int | None, device: str) -> dict[str, Any]:
        """In the process itself. Gives the options that follow from its part of its machine."""
        import ray

        with suppress(OSError):
            os.chdir(self.folder)
        if not self.threads:
            return {}
        here = ray.get_runtime_context().get_node_id()
        node = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == here)
        ram = ram or int(RAM_SHARE * node["memory"] * self.cpus / node["CPU"])
        return {"threads": self.threads, "ram": ram, "device": device if self.gpus else "cpu"}
