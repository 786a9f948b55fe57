"""Programmatic dependent launch: from Hopper on, a kernel is set up while the previous one runs."""

import triton
import triton.language as tl


@triton.jit
def await_inputs():
    """Lets the next kernel be set up, and waits for the previous one. A kernel that is launched as
    `dependent` must call this before it touches memory."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
