"""The GPU's unpacker of each format: on the GPU if there is one, and otherwise interpreted."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from outsize.formats import codebooks
from outsize.formats.layouts import FORMATS
from outsize.formats.pack import random_matrix
from outsize.formats.unpack import hadamard, unpack
from outsize.gpu.triton.tiles import load_tile

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ON_GPU = torch.cuda.is_available()
# Every quarter of a block, and a part of the next block.
ROWS, COLUMNS, WIDTH = 64, 288, 320
# Their scales fill an fp32, and the interpreter rounds twice in an FMA.
LONG_SCALES = "int8_g128", "nvfp4_scaled"


@triton.jit
def unpack_tile(
    slab: tl.int64, panel_bytes: tl.int32, codebook: tl.int64, out, format: tl.constexpr
):
    part, panels = tl.program_id(0), slab + tl.arange(0, 4).to(tl.int64) * panel_bytes
    tile = load_tile(panels, panel_bytes // 32, part // 4, part % 4, codebook, format)
    row, column = tl.arange(0, 64)[:, None], 64 * part + tl.arange(0, 64)[None, :]
    tl.store(out + row * 64 * tl.num_programs(0) + column, tile.to(tl.float32))


@pytest.mark.thorough
@pytest.mark.parametrize("format", [f for f in FORMATS.values() if not f.compresses], ids=str)
def test_tiles_hold_the_formats_values(format):
    packed = torch.from_numpy(random_matrix(format, ROWS, COLUMNS, np.random.default_rng(0)))
    table = codebooks.for_gpu(format.name) if format.has_codebook else np.zeros(1, np.int32)
    buffers = packed, torch.from_numpy(table), torch.full((ROWS, WIDTH), torch.nan)
    slab, codebook, out = (x.cuda() if ON_GPU else x for x in buffers)
    arguments = slab.data_ptr(), len(packed) // 4, codebook.data_ptr(), out
    unpack_tile[(WIDTH // 64,)](*arguments, format=format.number, enable_fp_fusion=False)

    found = hadamard(out.cpu()) / 32 if format.rotated else out.cpu()
    tolerance = 2e-6 if format.name in LONG_SCALES and not ON_GPU else 0
    expected = unpack(packed, format, ROWS, COLUMNS)
    torch.testing.assert_close(found[:, :COLUMNS], expected, rtol=0, atol=tolerance)
    assert found.isfinite().all()  # Padding is multiplied by zeros.
