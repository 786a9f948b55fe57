"""TRANSITION"""

from typing import Any

from outsize.ops import autograd
from outsize.ops.autograd import Keep, Saved


class Tape(autograd.Tape):
    def __init__(self, ops: Any, backward: Any, keep: Keep, needed: int | None = None) -> None:
        ops.compute, backward.ops = backward.ops.compute, ops
        super().__init__(backward, keep, needed)


__all__ = ["Keep", "Saved", "Tape"]
