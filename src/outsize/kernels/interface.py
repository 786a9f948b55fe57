"""The one interface that a CPU and a GPU implement."""

from outsize.kernels.reference.experts import ExpertKernels
from outsize.kernels.reference.sampling import SamplingKernels
from outsize.kernels.reference.sparse import SparseKernels


class Kernels(ExpertKernels, SparseKernels, SamplingKernels):
    """All kernels, in PyTorch. Each device overrides them, and is checked against them.

    A kernel writes into room that it is given and returns nothing, so a GPU may only queue it.
    """


KERNEL_NAMES = [name for name in dir(Kernels) if not name.startswith("_")]
