"""The simulated accelerator itself, which other tests rely on."""

from support.simulator import Simulator

from outsize.gpu.trust import check
from outsize.runtime.accelerator import all_cases


def test_its_kernels_pass_every_start_up_check():
    """Otherwise the reference would stand in, and the simulator would not give the CPU's bits."""
    device = Simulator(delays=0)
    verdicts = check(device, device.kernels(), all_cases())
    assert len(verdicts) > 100
    assert [
        (each.case.kernel, each.case.label, each.fault) for each in verdicts if each.fault
    ] == []
