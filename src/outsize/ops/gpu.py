"""TRANSITION"""

from outsize.ops.eager import EagerOps as GpuOps
from outsize.ops.eager import table_room

__all__ = ["GpuOps", "table_room"]
