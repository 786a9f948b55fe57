"""The simulated accelerator itself, which other tests rely on."""

import pytest
from support.marks import thorough

from outsize.formats.layouts import BF16, COMPRESSED, F16, Q4
from outsize.gpu.cases import cases
from outsize.gpu.trust import check
from outsize.ops.elementwise import FUNCTIONS
from outsize.runtime.accelerator import all_cases


def usual_cases():
    return cases([BF16, COMPRESSED, Q4], [F16], FUNCTIONS)


@pytest.mark.parametrize("checks", [usual_cases, thorough(all_cases)])
def test_its_kernels_pass_every_start_up_check(checks, simulate):
    """Otherwise the reference would stand in, and the simulator would not give the CPU's bits."""
    device = simulate(checked=True, delays=0)
    verdicts = check(device, device.kernels(), checks())
    assert "expand" in {each.case.kernel for each in verdicts}
    assert not [(each.case.kernel, each.case.label, each.fault) for each in verdicts if each.fault]
