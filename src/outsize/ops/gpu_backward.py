"""TRANSITION"""

from typing import Any

from outsize.ops.autograd import Backward
from outsize.ops.eager import EagerOps


class GpuBackward(Backward):
    def __init__(self, device: Any, store: Any, bounds: Any, starts: Any) -> None:
        compute = device
        super().__init__(EagerOps(compute, store), bounds, starts)


__all__ = ["GpuBackward"]
