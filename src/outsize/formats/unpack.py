"""Packed bytes back to a matrix, in plain PyTorch: the definition of each layout."""

import torch
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.formats.gguf_blocks import BLOCKS, unpack_blocks
from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, FP8, MXFP4, Q4, Q4Z, Q8, Format
from outsize.system.sizes import ceil_div

DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def unpack(packed: Tensor, format: Format, rows: int, columns: int) -> Tensor:
    """Turns a matrix's bytes into fp32 [rows, columns]."""
    panels = ceil_div(rows, PANEL_ROWS)
    if format is COMPRESSED:
        packed, format = expand(packed, rows, columns), BF16
    blocks = packed[: format.matrix_bytes(rows, columns)].view(panels, -1, format.block_bytes)
    # Each branch gives [panel, ..., row, column within a lane].
    if format is Q8:
        scales = _halves(blocks[..., :64]).view(panels, -1, 1, PANEL_ROWS, 1)
        values = (blocks[..., 64:].reshape(panels, -1, 8, PANEL_ROWS, 4).float() - 128) * scales
    elif format is Q4:
        scales, offsets = _halves(blocks[..., :64]).view(panels, -1, 2, PANEL_ROWS, 1).chunk(2, 2)
        both = blocks[..., 64:].reshape(panels, -1, 4, PANEL_ROWS, 4)
        values = torch.cat([both & 15, both >> 4], dim=-1).float() * scales + offsets
    elif format is Q4Z:
        scales = _halves(blocks[..., :64]).view(panels, -1, 1, PANEL_ROWS, 1)
        zeros = (scales.view(torch.int32) >> 13 & 63) / 8
        both = blocks[..., 64:].reshape(panels, -1, 4, PANEL_ROWS, 4)
        values = (torch.cat([both & 15, both >> 4], dim=-1) - zeros) * scales
    elif format is FP8:
        scales = blocks[..., :64].contiguous().view(torch.float32)[..., None, :, None]
        codes = blocks[..., 64:].reshape(panels, -1, 64, PANEL_ROWS, 2)
        values = codes.view(torch.float8_e4m3fn).float() * scales
    elif format is MXFP4:
        scales = (blocks[..., :32].float() - 127).exp2().view(panels, -1, 1, PANEL_ROWS, 1)
        both = blocks[..., 32:].reshape(panels, -1, 8, PANEL_ROWS, 2).long()
        codes = torch.stack([both & 15, both >> 4], dim=-1).flatten(-2)
        values = torch.cat([_E2M1, -_E2M1]).to(codes.device)[codes] * scales
    elif format in BLOCKS:
        values = unpack_blocks(blocks, format)
    else:
        lane = 2 if format is BF16 else 1
        values = blocks.view(DTYPES[format]).view(panels, -1, PANEL_ROWS, lane).float()
    matrix = values.movedim(-2, 1).reshape(panels * PANEL_ROWS, -1)[:rows]
    return (hadamard(matrix) / GROUP_COLUMNS if format.quantised else matrix)[:, :columns]


def expand(compressed: Tensor, rows: int, columns: int) -> Tensor:
    """A compressed slab's bytes in bf16."""
    starts = compressed[: 4 * ceil_div(rows, PANEL_ROWS)].view(torch.int32).tolist()
    return torch.cat([_expand_panel(compressed[start:], columns) for start in starts])


def hadamard(x: Tensor) -> Tensor:
    """Transforms each group of columns. csrc/kernels/hadamard.h says why."""
    for distance in 16, 8, 4, 2, 1:
        low, high = x.reshape(-1, 2, distance).unbind(1)
        x = torch.stack([low + high, low - high], dim=1).view(x.shape)
    return x


def _expand_panel(panel: Tensor, columns: int) -> Tensor:
    groups = ceil_div(columns, GROUP_COLUMNS)
    if (panel[:4] == 255).all():
        return panel[64:][: groups * BF16.block_bytes]
    pairs, words = ceil_div(groups, 2), panel.view(torch.int16).int() & 0xFFFF
    end = 32 + pairs * 704
    lines = words[32:end].view(-1, 11, 32)
    carried, signs = lines >> 10 & 31, (lines[:, 10:] << 5 - torch.arange(5)[:, None]) & 0x8000
    rest = carried[:, 0:10:2] + (carried[:, 1:10:2] << 5) + signs
    values = (torch.cat([lines & 0x83FF, rest], dim=1) + words[:32]).view(pairs, 1024)
    starts = panel[2 * end :][: 4 * (pairs + 1)].view(torch.int32).tolist()
    for pair in range(pairs):
        patches = words[end + 2 * (pairs + 1) :][starts[pair] : starts[pair + 1]]
        values[pair, patches & 0x3FF] += patches & 0xFC00
    return values.to(torch.int16).flatten().view(torch.uint8)[: groups * BF16.block_bytes]


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16).float()
