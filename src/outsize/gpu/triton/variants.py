"""Keeps the number of compiled variants small, and known in advance."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl


def unspecialised(function: Callable[..., None]) -> Any:
    """`triton.jit`, without a variant for each integer that is 1 or a multiple of 16. A launch's
    constants then say which code runs, so a check on small inputs proves the code for large."""
    parameters = signature(function).parameters.values()
    varying = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=varying)
