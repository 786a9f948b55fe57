"""TRANSITION"""

from typing import Any

from outsize.kernels.types import BLOCK_TOKENS, Matrix

Kernels = Any

__all__ = ["BLOCK_TOKENS", "Kernels", "Matrix"]
