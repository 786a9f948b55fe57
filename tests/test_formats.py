"""The formats' descriptors, against the `gguf` library and the page that documents them."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support import gguf_files

from outsize import _native
from outsize.formats.layouts import FORMATS, NVFP4, Q2_0
from outsize.formats.pack import pack_gguf, random_matrix
from outsize.formats.unpack import unpack

FIXED = [format for format in FORMATS.values() if not format.compresses]
IN_GGUF = [each for each in FIXED if each.gguf and each.scales and each is not Q2_0]


@pytest.mark.parametrize("format", IN_GGUF, ids=str)
def test_packing_keeps_every_value_of_a_gguf_block(format):
    kind = gguf.GGMLQuantizationType(format.gguf.type)
    assert kind.name == format.name.upper()
    matrix = np.random.default_rng(0).standard_normal((21, 3 * format.group_columns), np.float32)
    data, expected = gguf_files.rounded(matrix, kind)
    assert_unpacks_to(expected, format, data)


def test_every_scale_of_nvfp4_means_what_the_library_says():
    data = np.random.default_rng(0).integers(256, size=(64, 36), dtype=np.uint8)
    data[:, :4] = np.arange(256).reshape(64, 4)
    assert_unpacks_to(gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4), NVFP4, data)


def test_q2_0_is_as_llama_cpp_defines_it():
    """The library lacks it."""
    rng = np.random.default_rng(0)
    scales, codes = rng.standard_normal((21, 3, 1)).astype("f2"), rng.integers(4, size=(21, 3, 64))
    packed = (codes.reshape(21, 3, 16, 4) << [0, 2, 4, 6]).sum(3).astype(np.uint8)
    data = np.concatenate([scales.view(np.uint8), packed], 2).reshape(21, -1)
    assert_unpacks_to(((codes - 1) * scales).reshape(21, -1).astype(np.float32), Q2_0, data)


def assert_unpacks_to(expected, format, data):
    packed = pack_gguf(format, data)
    found = unpack(torch.from_numpy(packed), format, *expected.shape)
    assert torch.equal(found, torch.from_numpy(expected))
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
