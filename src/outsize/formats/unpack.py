"""Packed bytes back to a matrix, in plain PyTorch: the definition of each layout."""

import numpy as np
import torch
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.formats.layouts import BF16, Format, bit_fields
from outsize.system.sizes import ceil_div


def unpack(packed: Tensor, format: Format, rows: int, columns: int) -> Tensor:
    """Turns a matrix's bytes into fp32 [rows, columns]."""
    if format.compresses:
        packed, format = expand(packed, rows, columns), format.compresses
    panels = ceil_div(rows, PANEL_ROWS)
    blocks = packed[: format.matrix_bytes(rows, columns)].view(panels, -1, format.block_bytes)
    scales, codes = blocks.tensor_split([PANEL_ROWS * format.groups * format.scale_bytes], 2)

    def by_group(data: Tensor, lane_bytes: int, group_bytes: int) -> Tensor:
        lanes = torch.unflatten(data, 2, (-1, PANEL_ROWS, lane_bytes)).movedim(3, 1).contiguous()
        return lanes.view(panels * PANEL_ROWS, -1, group_bytes)[:rows]

    codes = by_group(codes, format.lane_bytes, format.code_bytes)
    if format.dtype:
        return codes.view(format.dtype).float().flatten(1)[:, :columns]
    scales = by_group(scales, format.scale_type.itemsize, format.scale_bytes)
    matrix = decode(format, scales, codes).flatten(1)
    return (hadamard(matrix) / GROUP_COLUMNS if format.rotated else matrix)[:, :columns]


def decode(format: Format, scales: Tensor, codes: Tensor) -> Tensor:
    """The values of groups, from the bytes of their scales and of their codes."""
    if format.decode is None and format.table is None:
        return _decode_gguf(format, scales, codes)
    scales = scales.view(format.scale_type)
    scales = scales.float() if scales.is_floating_point() else scales
    if format.decode:
        return format.decode(scales, codes.int())
    table = torch.tensor(format.table, dtype=torch.float32, device=codes.device)
    return table[bit_fields(codes.int(), 8 * format.code_bytes // format.group_columns)] * scales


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


def _decode_gguf(format: Format, scales: Tensor, codes: Tensor) -> Tensor:
    import gguf  # Only these formats are worth its import.

    assert format.gguf
    blocks = torch.cat([codes, scales] if format.gguf.scales_last else [scales, codes], -1)
    kind = gguf.GGMLQuantizationType(format.gguf.type)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(codes.device)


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
