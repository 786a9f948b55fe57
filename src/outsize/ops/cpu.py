"""TRANSITION"""

from outsize.ops.eager import EagerOps as CpuOps

__all__ = ["CpuOps"]
