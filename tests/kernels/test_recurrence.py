"""A recurrent layer's kernels against PyTorch and its autograd."""

import pytest
import torch
from support.bench import ISAS
from support.simulator import Simulator

from outsize import _native
from outsize.gpu.cases import Sample
from outsize.gpu.recurrent_cases import recurrent_cases


@pytest.mark.parametrize("case", recurrent_cases(training=True), ids=lambda case: case.kernel)
def test_a_kernel_is_right_and_the_same_everywhere(case):
    device = Simulator(delays=0)

    def result(kernels):
        out = case.run(kernels, sample := Sample(device))
        sample.finish()
        return out.clone()

    expected, results = result(device.reference_kernels()), []
    for isa in ISAS:
        device.implementation._cpu = _native.Cpu(isa, 1 + len(results))
        results.append(result(device.kernels()))
    torch.testing.assert_close(results[0], expected, rtol=1e-5, atol=1e-5)
    assert all(torch.equal(each, results[0]) for each in results)
