"""TRANSITION"""

from outsize.ops.paged_attention import attention

__all__ = ["attention"]
