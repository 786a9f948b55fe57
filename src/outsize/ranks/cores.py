"""Keeps a machine's ranks, and gloo's threads, out of each other's way."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outsize.ranks.launch import Launch
from outsize.system.topology import physical_cores


@contextmanager
def on_own_cores(launch: Launch, threads: int) -> Iterator[None]:
    """Otherwise a rank that another wakes is often put on the core of that busy one."""
    allowed, cores = os.sched_getaffinity(0), physical_cores()
    first, end = (len(cores) * (launch.local_rank + n) // launch.local_size for n in (0, 1))
    _confine(set().union(*cores[first:end]) if threads <= end - first else allowed)
    try:
        yield
    finally:
        _confine(allowed)


def deprioritize_gloo() -> None:
    """Its socket thread spins on a lock. If it pre-empts the holder, that costs a time slice."""
    for thread in _threads():
        with suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _confine(cpus: set[int]) -> None:
    for thread in _threads():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cpus)


def _threads() -> list[Path]:
    return list(Path("/proc/self/task").iterdir())
