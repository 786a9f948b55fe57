"""Checks each kernel on the GPU at hand, before any result depends on it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.gpu.device import Device
from outsize.gpu.triton.tuning import Tiles
from outsize.kernels.interface import KERNEL_NAMES, Kernels
from outsize.kernels.reference.fused import FusedKernels
from outsize.reporting.progress import log

# Of the largest result: for kernels in fp32, and for those that round their operands to 16 bits.
TOLERANCES = 2e-5, 1.5e-2

# They must agree on how a matmul's input is laid out.
_MATMULS = "prepare", "matmul", "grouped_mlp", *(n for n in vars(FusedKernels) if n in KERNEL_NAMES)


class Verdict(NamedTuple):
    """How a kernel did on one case."""

    case: Case
    error: float  # As a share of the largest result.
    fault: str | None


def check(device: Device, kernels: Kernels, cases: Sequence[Case]) -> list[Verdict]:
    reference, verdicts = device.reference_kernels(), []
    for case in cases:
        expected = _result(device, reference, case)
        try:
            pairs = zip(_result(device, kernels, case), expected, strict=True)
            error = float(np.max([(x - y).abs().max() / y.abs().max() for x, y in pairs]))
        except Exception as failure:  # A compiler may raise anything.
            reason = (str(failure).strip().splitlines() or [type(failure).__name__])[-1]
            verdicts.append(Verdict(case, float("nan"), f"does not run ({reason})"))
            continue
        sound = error <= TOLERANCES[case.rounds]
        verdicts.append(Verdict(case, error, None if sound else f"is wrong by {error:.1%}"))
    return verdicts


def trusted_kernels(
    device: Device, cases: Sequence[Case], portable: bool = False, tiles: Tiles | None = None
) -> tuple[Kernels, list[str]]:
    """Also names those for which the reference stands in."""
    kernels, reference = device.kernels(portable, tiles), device.reference_kernels()
    faults = {each.case.kernel: each.fault for each in check(device, kernels, cases) if each.fault}
    for name, fault in faults.items():
        log.warning(
            "On the %s, the kernel %s %s. PyTorch stands in for it, which is slower, and whose "
            "last bits may depend on the batch.",
            *(device.name, name, fault),
        )
    if faults.keys() & _MATMULS:
        faults = dict.fromkeys(_MATMULS, "") | faults
    chosen = {
        each: getattr(reference if each in faults else kernels, each) for each in KERNEL_NAMES
    }
    return cast(Kernels, SimpleNamespace(**chosen)), sorted(faults)


def _result(device: Device, kernels: Kernels, case: Case) -> list[Tensor]:
    given = CaseInputs(device)
    try:
        out = case.run(kernels, given)
    finally:
        given.finish()
    return [x.cpu().double() for x in (out if isinstance(out, list) else [out])]
