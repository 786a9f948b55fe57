"""TRANSITION"""

from typing import Any

from outsize._native import Cpu
from outsize.ops.autograd import Backward
from outsize.ops.compute import Compute, null_compute
from outsize.ops.eager import EagerOps


class CpuBackward(Backward):
    def __init__(self, device: Any, store: Any, bounds: Any, starts: Any) -> None:
        compute = Compute(device) if isinstance(device, Cpu) else null_compute(False)
        super().__init__(EagerOps(compute, store), bounds, starts)


__all__ = ["CpuBackward"]
