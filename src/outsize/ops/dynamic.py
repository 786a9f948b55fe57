"""TRANSITION"""

from outsize.ops.hybrid import ExpertCosts, ExpertsInRam, share_of_cpu

__all__ = ["ExpertCosts", "ExpertsInRam", "share_of_cpu"]
