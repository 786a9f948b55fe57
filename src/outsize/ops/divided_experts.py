"""TRANSITION"""

from outsize.ops.expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
