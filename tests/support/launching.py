"""Notes what Triton would launch, while the CPU's kernels compute the results."""

from typing import NamedTuple

import torch

from support.native_kernels import NativeKernels


class Launch(NamedTuple):
    kernel: str
    variant: tuple  # All that Triton compiles it for.


class Launches(list):
    """A simulated accelerator's `implementation`."""

    def __init__(self):
        from outsize.gpu.triton.launch_gradients import TritonKernels
        from outsize.gpu.triton.tuning import Card

        self._native = NativeKernels()
        self._triton = TritonKernels(torch.from_numpy, "bf16", Card(99 << 10, 128))
        self._triton.launch = self._note

    def __getattr__(self, name):
        def call(*arguments):
            getattr(self._triton, name)(*arguments)
            getattr(self._native, name)(*arguments)

        return call

    def copy(self, *arguments):  # Or the list's would hide it.
        self.__getattr__("copy")(*arguments)

    def _note(self, kernel, grid, *arguments, **constants):
        from outsize.gpu.triton.launcher import addresses

        exempt = getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ()
        specialised = [
            (name, x == 1, x % 16 == 0)
            for name, x in zip(kernel.arg_names, addresses(arguments), strict=False)
            if type(x) is int and name not in exempt
        ]
        self.append(Launch(kernel.fn.__name__, (*constants.items(), *specialised)))
