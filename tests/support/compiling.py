"""Compiles each kernel, as the checks launch it, for a target. Prints a line of JSON each.

It runs as its own process, since Triton decides on import whether to interpret. The target that
is named takes bf16, and with `--share` a quarter of the other formats, or with `--all` all of
them. `--portable` is `--portable-math`.
"""

import json
import re
import sys

from benchmarks.gpu_compiler import TARGETS, Compiler
from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, FORMATS, Q8
from outsize.gpu.case_inputs import CaseInputs
from outsize.gpu.cases import cases
from outsize.gpu.gradient_cases import gradient_cases
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.gpu.sparse_cases import sparse_cases
from outsize.ops.elementwise import FUNCTIONS
from support.simulator import Simulator

# They share the formats out.
SHARERS = "sm_80", "sm_89", "sm_90", "gfx942"


class OnceEach(Compiler):
    """Leaves out launches that differ only in their arguments' values."""

    def launch(self, kernel, grid, *arguments, **constants):
        if not any((x.name, x.constants) == (kernel.__name__, constants) for x in self.launches):
            super().launch(kernel, grid, *arguments, **constants)


def report(launch):
    code = launch.compiled.asm.get("ptx") or launch.compiled.asm["amdgcn"]
    return {
        "kernel": launch.name,
        "constants": launch.constants,
        "shared": launch.compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|v_mfma", code)),
        "approximate": bool(re.search(r"\.approx|div\.full|\.tf32", code)),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d|_atomic_\w*f\d", code)),
    }


if __name__ == "__main__":
    (name,), everything = set(sys.argv) & set(TARGETS), "--all" in sys.argv
    share = slice(None) if everything else slice(SHARERS.index(name), None, len(SHARERS))
    share = share if everything or "--share" in sys.argv else slice(0)
    weights, caches = [each for each in FORMATS.values() if each is not BF16], [Q8, F32]
    chosen = cases([BF16, COMPRESSED, *weights[share]], [F16, *caches[share]], FUNCTIONS)
    chosen += gradient_cases([BF16, *weights[share]], [F16, *caches * everything], FUNCTIONS)
    chosen += recurrent_cases(True)
    chosen += sparse_cases([F16, *caches[share]], True)
    compiler = OnceEach(TARGETS[name], "f32" if "--portable" in sys.argv else "bf16")
    device = Simulator()
    for case in chosen:
        # Products in fp32 are slow to compile, and these three are as `matmul` is.
        alike = case.kernel in ("grouped_mlp", "per_head", "input_gradient")
        if "--portable" not in sys.argv or everything or (case.label in ("", "f16") and not alike):
            case.run(compiler, CaseInputs(device))
    for launch in compiler.launches:
        print(json.dumps(report(launch), default=lambda function: function.__name__))
