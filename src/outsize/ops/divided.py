"""TRANSITION"""

from outsize.ops.tensor_parallel import Edges, Sharding, TensorParallelOps

__all__ = ["Edges", "Sharding", "TensorParallelOps"]
