"""Compiles each kernel, as the checks launch it, for a target. Prints a line of JSON each.

It runs as its own process, since Triton decides on import whether to interpret. The target that
is named takes bf16, and with `--share` a quarter of the other formats, or with `--all` all of
them. `--forward` leaves out training's kernels, and `--portable` is `--portable-math`.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, FORMATS, Q8
from outsize.gpu.cases import CaseInputs, cases
from outsize.gpu.gradient_cases import gradient_cases
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.gpu.triton.launch import OPTIONS, addresses
from outsize.gpu.triton.launch_gradients import TritonKernels
from outsize.gpu.triton.tuning import Card
from outsize.ops.elementwise import FUNCTIONS
from support.simulator import Simulator

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CARDS = {
    "sm_80": Card(163 << 10, 108),
    "sm_89": Card(99 << 10, 128),
    "sm_90": Card(227 << 10, 132),
    "gfx942": Card(64 << 10, 304),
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
    def __init__(self, name, kind):
        super().__init__(torch.from_numpy, kind, CARDS[name])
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
            "approximate": bool(re.search(r"\.approx|div\.full|\.tf32", code)),
            "atomics": bool(re.search(r"\b(atom|red)\.|_atomic_", code)),
        }
        print(json.dumps(report, default=lambda function: function.__name__), flush=True)


if __name__ == "__main__":
    (name,), everything = set(sys.argv) & set(TARGETS), "--all" in sys.argv
    share = slice(None) if everything else slice(list(TARGETS).index(name), None, len(TARGETS))
    share = share if everything or "--share" in sys.argv else slice(0)
    weights, caches = [each for each in FORMATS.values() if each is not BF16], [Q8, F32]
    chosen = cases([BF16, COMPRESSED, *weights[share]], [F16, *caches[share]], FUNCTIONS)
    if training := "--forward" not in sys.argv:
        chosen += gradient_cases([BF16, *weights[share]], [F16, *caches * everything], FUNCTIONS)
    chosen += recurrent_cases(training)
    compiler, device = Compiler(name, "f32" if "--portable" in sys.argv else "bf16"), Simulator()
    for case in chosen:
        # Products in fp32 are slow to compile, and these three are as `matmul` is.
        alike = case.kernel in ("grouped_matmul", "per_head", "input_gradient")
        if "--portable" not in sys.argv or everything or (case.label in ("", "f16") and not alike):
            case.run(compiler, CaseInputs(device))
