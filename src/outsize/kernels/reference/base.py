"""What the reference's kernels share: tensors over bare addresses, and gradients by autograd."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def view_of_ram(address: int, size: int) -> Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class AddressedKernels:
    """Kernels over some memory, of which `view` gives the bytes at an address."""

    def __init__(self, view: Callable[[int, int], Tensor] = view_of_ram) -> None:
        self._view = view

    def _floats(self, address: int, count: int) -> Tensor:
        return self._view(address, 4 * count).view(torch.float32)

    def _add_to(self, sums: int, values: Tensor) -> None:
        """`sums` is 0 for a weight that is not trained."""
        if sums:
            self._floats(sums, values.numel()).add_(values.flatten())


@torch.enable_grad()
def differentiate(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    gradient: Tensor,
    outs: Sequence[Tensor],
) -> Tensor:
    """Writes the first inputs' gradients to `outs`, and returns the last input's."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = function(*leaves).reshape(gradient.shape)
    found = torch.autograd.grad(result, leaves, gradient, materialize_grads=True)
    for out, each in zip(outs, found, strict=False):
        out.copy_(each.reshape(out.shape))
    return found[-1]
