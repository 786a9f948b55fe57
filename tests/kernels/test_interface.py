"""The CPU's kernels on the cases that check a GPU's, against PyTorch and its autograd."""

import pytest
import torch
from support.bench import ISAS
from support.simulator import Simulator

from outsize import _native
from outsize.formats.layouts import BF16, F16, F32, Q8
from outsize.gpu.case_inputs import CaseInputs
from outsize.gpu.cases import cases
from outsize.gpu.gradient_cases import gradient_cases
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.gpu.sparse_cases import sparse_cases
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.cpu_sparse import CpuSparseKernels
from outsize.kernels.interface import KERNEL_NAMES
from outsize.kernels.reference.experts import ExpertKernels
from outsize.kernels.reference.fused import FusedKernels
from outsize.ops.elementwise import FUNCTIONS

CASES = [case for kind in (cases, gradient_cases) for case in kind([BF16], [F32], FUNCTIONS)]
CASES = [case for case in CASES if "q8" not in case.label]  # Only the CPU rounds to int8.
CASES += recurrent_cases(training=True) + sparse_cases([F16, F32, Q8], training=True)


def test_the_cpu_has_every_kernel_that_it_needs():
    """One that it inherited would run in PyTorch, and be left out of a replay."""
    only_gpu = {"expand", "sample", *vars(ExpertKernels), *vars(FusedKernels)} & set(KERNEL_NAMES)
    assert set(KERNEL_NAMES) - {*vars(CpuKernels), *vars(CpuSparseKernels)} == only_gpu


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.kernel} {case.label}")
def test_a_kernel_is_right_and_the_same_everywhere(case):
    device = Simulator(delays=0)

    def result(kernels):
        out = case.run(kernels, given := CaseInputs(device))
        given.finish()
        return torch.cat([x.flatten().float() for x in (out if type(out) is list else [out])])

    expected, results = result(device.reference_kernels()), []
    for isa in ISAS:
        device.implementation._cpu = _native.Cpu(isa, 1 + len(results))
        results.append(result(device.kernels()))
    scale = float(expected.abs().max()) if case.kernel == "grouped_mlp" else 1 + 9 * case.rounds
    torch.testing.assert_close(results[0], expected, rtol=1e-5, atol=1e-5 * scale)
    assert all(torch.equal(each, results[0]) for each in results)
