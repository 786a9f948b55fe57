"""Programmatic dependent launch: from Hopper on, a kernel is set up while the previous one runs."""

import triton
import triton.language as tl


@triton.jit
def await_inputs():
    """Waits for the previous kernel, and lets the next one be set up. A kernel that is launched as
    `dependent` must call this before it touches memory."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
