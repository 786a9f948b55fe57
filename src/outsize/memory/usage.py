"""How much memory this process uses, and how much the machine or container has left."""

from contextlib import suppress
from pathlib import Path

import psutil

from outsize import _native
from outsize.system.topology import control_groups

# For each version of cgroups: its limit and usage files, and its page cache counters.
_FILES = {
    1: (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
}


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
    headrooms = []
    for folder, version in control_groups(root, "memory"):
        limit_file, usage_file, cache_counters = _FILES[version]
        with suppress(OSError, ValueError):  # Absent, or "max".
            room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            headrooms.append(max(0, room + sum(int(counters.get(c, 0)) for c in cache_counters)))
    return headrooms
