"""TRANSITION"""

from outsize.kernels.interface import Kernels as TorchKernels

__all__ = ["TorchKernels"]
