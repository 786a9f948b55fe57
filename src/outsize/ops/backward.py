"""TRANSITION"""

from outsize.ops.autograd import Backward

__all__ = ["Backward"]
