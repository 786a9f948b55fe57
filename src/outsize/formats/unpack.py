"""Packed bytes back to a matrix, in plain PyTorch: the definition of each layout."""

import torch
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.formats.layouts import BF16, F16, F32, Q4, Q8, Format
from outsize.sizes import ceil_div

DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


def unpack(packed: Tensor, format: Format, rows: int, columns: int) -> Tensor:
    """Turns a matrix's bytes into fp32 [rows, columns]."""
    panels = ceil_div(rows, PANEL_ROWS)
    blocks = packed[: format.matrix_bytes(rows, columns)].view(panels, -1, format.block_bytes)
    # Each branch gives [panel, ..., row, column within a lane].
    if format is Q8:
        scales = _halves(blocks[..., :64]).view(panels, -1, 1, PANEL_ROWS, 1)
        values = (blocks[..., 64:].reshape(panels, -1, 8, PANEL_ROWS, 4).float() - 128) * scales
    elif format is Q4:
        scales, offsets = _halves(blocks[..., :64]).view(panels, -1, 2, PANEL_ROWS, 1).chunk(2, 2)
        both = blocks[..., 64:].reshape(panels, -1, 4, PANEL_ROWS, 4)
        values = torch.cat([both & 15, both >> 4], dim=-1).float() * scales + offsets
    else:
        lane = 2 if format is BF16 else 1
        values = blocks.view(DTYPES[format]).view(panels, -1, PANEL_ROWS, lane).float()
    matrix = values.movedim(-2, 1).reshape(panels * PANEL_ROWS, -1)[:rows]
    return (hadamard(matrix) / GROUP_COLUMNS if format.quantised else matrix)[:, :columns]


def hadamard(x: Tensor) -> Tensor:
    """Transforms each group of columns. csrc/kernels/hadamard.h says why."""
    for distance in 16, 8, 4, 2, 1:
        low, high = x.reshape(-1, 2, distance).unbind(1)
        x = torch.stack([low + high, low - high], dim=1).view(x.shape)
    return x


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16).float()
