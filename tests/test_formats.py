"""The formats' descriptors, against the `gguf` library and the page that documents them."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support import gguf_files

from outsize import _native
from outsize.formats.layouts import FORMATS
from outsize.formats.pack import pack_gguf, random_matrix
from outsize.formats.unpack import unpack

FIXED = [format for format in FORMATS.values() if not format.compresses]


@pytest.mark.parametrize("format", [each for each in FIXED if each.gguf and each.scales], ids=str)
def test_packing_keeps_every_value_of_a_gguf_block(format):
    kind = gguf.GGMLQuantizationType(format.gguf.type)
    assert kind.name == format.name.upper()
    matrix = np.random.default_rng(0).standard_normal((21, 3 * format.group_columns), np.float32)
    data, expected = gguf_files.rounded(matrix, kind)
    found = unpack(torch.from_numpy(pack_gguf(format, data)), format, *expected.shape)
    assert torch.equal(found, torch.from_numpy(expected))
    packed = pack_gguf(format, data)
    for isa in _native.supported_isas():
        found = torch.empty(expected.shape)
        _native.Cpu(isa, 1).unpack(
            format.code, packed.ctypes.data, 0, *found.shape, found.data_ptr()
        )
        assert torch.equal(found, torch.from_numpy(expected))


@pytest.mark.parametrize("format", FIXED, ids=str)
def test_the_cpu_unpacks_what_the_descriptor_says(format):
    packed, found = random_matrix(format, 37, 300, np.random.default_rng(0)), torch.empty(37, 300)
    _native.Cpu("portable", 1).unpack(format.code, packed.ctypes.data, 0, 37, 300, found.data_ptr())
    assert len(packed) == format.matrix_bytes(37, 300)
    assert 0.1 < found.std() < 3
    torch.testing.assert_close(found, unpack(torch.from_numpy(packed), format, 37, 300))


@pytest.mark.parametrize("format", FIXED, ids=str)
def test_the_docs_list_it(format):
    scales = f"{format.scales} {str(format.scale_type).removeprefix('torch.')}"
    cells = f"`{format}`", f"{format.bits:g}", format.group_columns, format.groups
    cells += (
        scales * bool(format.scales),
        format.lane_bytes,
        format.gguf.type if format.gguf else "",
    )
    row = "".join(f"| {cell} " if cell != "" else "| " for cell in cells)
    assert row in (Path(__file__).parents[1] / "docs/formats.md").read_text()
