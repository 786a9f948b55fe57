"""What Linux says of the cores, the memory nodes and the control groups that this process has."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """A second hardware thread adds no speed, and threads beyond a quota are stalled in turn."""
    quotas = (max(1, math.floor(quota + 0.25)) for quota in _quotas(root))
    return min([len(physical_cores(root)), *quotas])


def physical_cores(root: Path = ROOT) -> list[set[int]]:
    """The hardware threads of each that this process may run on."""
    cores = defaultdict[object, set[int]](set)
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        try:
            cores[siblings.read_text()].add(cpu)
        except OSError:
            cores[cpu].add(cpu)
    return list(cores.values())


def memory_nodes(root: Path = ROOT) -> list[int]:
    """The NUMA nodes of the cores that this process may run on."""
    links = (f"sys/devices/system/cpu/cpu{cpu}/node[0-9]*" for cpu in os.sched_getaffinity(0))
    return sorted(
        {int(path.name.removeprefix("node")) for link in links for path in root.glob(link)}
    )


def control_groups(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and version of each that holds this process, from the inside out."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # In a container the group's own folder may be missing, and the mount stands for it.
            inner = Path(group.lstrip("/"))
            yield from ((mount / each, 1 if controllers else 2) for each in (inner, *inner.parents))


def _quotas(root: Path) -> Iterator[float]:
    for folder, version in control_groups(root, "cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield quota / period
