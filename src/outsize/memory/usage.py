"""How much memory this process uses, and how much the machine or container has left."""

from contextlib import suppress
from pathlib import Path

import psutil

from outsize import _native

# For each version of cgroups: its mount, its limit and usage files, and its page cache counters.
_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def process_bytes() -> int:
    """Resident memory of this process and its descendants."""
    _native.trim_heap()
    own = psutil.Process()
    total = 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def available_bytes() -> int:
    """What this process could still take. Page cache counts as free."""
    return min([psutil.virtual_memory().available, *cgroup_headrooms(Path("/"))])


def cgroup_headrooms(root: Path) -> list[int]:
    """The room left in each limited cgroup that holds this process, from the inside out."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    headrooms = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_counters = _V1 if controllers else _V2
        # In a container the group's own folder may be missing, and the mount stands for it.
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with suppress(OSError, ValueError):  # Absent, or "max".
                room = int((folder / limit_file).read_text()) - int(
                    (folder / usage_file).read_text()
                )
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                headrooms.append(
                    max(0, room + sum(int(counters.get(c, 0)) for c in cache_counters))
                )
    return headrooms
