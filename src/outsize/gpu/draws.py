"""TRANSITION"""

from outsize.kernels.draws import Draw, Drawn

__all__ = ["Draw", "Drawn"]
