"""The shapes that only Inkling gives to Triton's kernels."""

import pytest
import torch
from support.simulator import Simulator

from outsize.formats.layouts import F32
from outsize.gpu.case_inputs import Case
from outsize.gpu.problems import AttentionProblem
from outsize.gpu.trust import TOLERANCES, check

pytestmark = [
    pytest.mark.triton,
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="they run in the interpreter"),
]


def one_short_head(kernels, given):
    """Its matrix has fewer rows than a panel."""
    slab = given.matrix(F32, 6, 23, 16)._replace(bias=0)
    x, wide, back = given.normal(20, 6), given.normal(20, 23), given.normal(20, 6)
    kernels.per_head(slab, x, wide, True)
    kernels.per_head(slab, back, wide, False)
    return [wide, back]


@pytest.mark.parametrize(
    "case",
    [
        Case("per_head", "", one_short_head, True),
        AttentionProblem((1, 24, 24), F32, 2, 2, 0, False, None, biased=True).case(),
    ],
    ids=["one short head", "biases in decoding"],
)
def test_against_the_reference(case):
    from outsize.gpu.triton.launch_gradients import TritonKernels
    from outsize.gpu.triton.tuning import Card

    device = Simulator(delays=0)
    device.implementation = TritonKernels(device.put, "f32", Card())
    (verdict,) = check(device, device.kernels(), [case])
    assert verdict.fault is None
    assert verdict.error <= TOLERANCES[0]
