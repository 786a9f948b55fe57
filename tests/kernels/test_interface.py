"""The CPU's kernels on the cases that check a GPU's, against PyTorch and its autograd."""

import pytest
import torch
from support.bench import ISAS
from support.simulator import Simulator

from outsize import _native
from outsize.formats.layouts import BF16, F32
from outsize.gpu.cases import CaseInputs, cases
from outsize.gpu.gradient_cases import gradient_cases
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.interface import KERNEL_NAMES
from outsize.ops.elementwise import FUNCTIONS

CASES = [case for kind in (cases, gradient_cases) for case in kind([BF16], [F32], FUNCTIONS)]
CASES += recurrent_cases(training=True)


def test_the_cpu_has_every_kernel_that_it_needs():
    """One that it inherited would run in PyTorch, and be left out of a replay."""
    assert set(KERNEL_NAMES) - set(vars(CpuKernels)) == {"expand", "grouped_matmul", "sample"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.kernel} {case.label}")
def test_a_kernel_is_right_and_the_same_everywhere(case):
    device = Simulator(delays=0)

    def result(kernels):
        out = case.run(kernels, given := CaseInputs(device))
        given.finish()
        return out.clone()

    expected, results = result(device.reference_kernels()), []
    for isa in ISAS:
        device.implementation._cpu = _native.Cpu(isa, 1 + len(results))
        results.append(result(device.kernels()))
    torch.testing.assert_close(results[0], expected, rtol=1e-5, atol=1e-5 * (1 + 9 * case.rounds))
    assert all(torch.equal(each, results[0]) for each in results)
