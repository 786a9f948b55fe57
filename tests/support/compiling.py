"""Compiles each kernel, as the checks launch it, for each target. Prints a line of JSON each.

It runs as its own process, since Triton decides on import whether to interpret. Every
target takes bf16, and a share of the other formats. `--all` gives each of them all.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, FORMATS, Q8
from outsize.gpu.cases import Sample, cases
from outsize.gpu.triton.launch import OPTIONS, TritonKernels, addresses
from support.simulator import Simulator

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Driver:
    """All that Triton asks of one in order to compile."""

    def __init__(self, name):
        self._name = name

    def get_current_device(self):
        return self._name

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self._name]


class Compiler(TritonKernels):
    def __init__(self, name):
        super().__init__(torch.from_numpy)
        self._target, self._done = TARGETS[name], set()
        triton.runtime.driver.set_active(Driver(name))

    def launch(self, kernel, grid, *arguments, **constants):
        if (key := (kernel.__name__, *constants.items())) in self._done:
            return
        self._done.add(key)
        compiled = kernel.warmup(*addresses(arguments), grid=grid, **constants, **OPTIONS)
        code = compiled.asm["ptx" if self._target.backend == "cuda" else "amdgcn"]
        report = {
            "kernel": kernel.__name__,
            "constants": constants,
            "shared": compiled.metadata.shared,
            "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|v_mfma", code)),
            "atomics": bool(re.search(r"\b(atom|red)\.|_atomic_", code)),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    shares = 1 if "--all" in sys.argv else len(TARGETS)
    weights, caches = [each for each in FORMATS.values() if each is not BF16], [Q8, F32]
    for turn, name in enumerate(TARGETS):
        print(json.dumps(name))
        compiler, device, share = Compiler(name), Simulator(), slice(turn % shares, None, shares)
        for case in cases([BF16, COMPRESSED, *weights[share]], [F16, *caches[share]]):
            case.run(compiler, Sample(device))
