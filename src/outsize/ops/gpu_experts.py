"""TRANSITION"""

from outsize.ops.compute import Gpu

__all__ = ["Gpu"]
