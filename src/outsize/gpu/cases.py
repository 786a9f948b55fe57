"""A small, awkward problem for each kernel, mostly with sizes that fill no tile."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize._native import Gating, Routing
from outsize.formats.gguf_blocks import BLOCKS, pack_blocks, random_blocks
from outsize.formats.layouts import BF16, COMPRESSED, F32, FP8, MXFP4, Q4, Format
from outsize.formats.scaled import pack_scaled
from outsize.formats.unpack import DTYPES
from outsize.gpu.device import Device
from outsize.gpu.draws import Draw
from outsize.gpu.interface import VALUE_BLOCK, ExpertRows, Kernels, Matrix, Pages, Places
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div, round_up


class Sample:
    """Random inputs on a device. Every Sample gives the same ones."""

    def __init__(self, device: Device) -> None:
        self.cpu, self.random = _native.Cpu("portable", 1), np.random.default_rng(0)
        self._device, self._held = device, list[Tensor]()

    def put(self, values: np.ndarray) -> Tensor:
        self._held.append(memory := self._device.allocate(values.nbytes))
        return memory.copy_(torch.from_numpy(values.ravel().view(np.uint8)))

    def table(self, values: np.ndarray) -> Tensor:
        return self._device.put(values)

    def finish(self) -> None:
        self._device.compute.mark().wait()

    def normal(self, *shape: int) -> Tensor:
        values = self.random.standard_normal(shape, np.float32)
        return self.put(values).view(torch.float32).view(shape)

    def packed(self, format: Format, rows: int, columns: int) -> np.ndarray:
        if format is Q4:  # Nothing packs it any more.
            blocks = self.random.integers(
                256, size=format.matrix_bytes(rows, columns), dtype=np.uint8
            )
            halves = blocks.reshape(-1, format.block_bytes)[:, :64].view(np.float16)
            halves[:] = self.random.uniform(1, 2, halves.shape) * np.repeat([1, -7], 16)
            return blocks
        if format in BLOCKS:
            interleaved = pack_blocks(format, random_blocks(format, rows, columns, self.random))
            assert interleaved is not None
            return interleaved
        if format in (FP8, MXFP4):
            width = columns if format is FP8 else ceil_div(columns, 2)
            codes = self.random.integers(256, size=(rows, width), dtype=np.uint8)
            codes[codes & 0x7F == 0x7F] = 0
            shape = rows, ceil_div(columns, 128 if format is FP8 else 32)
            exponents = self.random.integers(120, 127, shape, np.uint8)
            scaled = pack_scaled(
                format, codes, exponents / np.float32(1e4) if format is FP8 else exponents
            )
            assert scaled is not None
            return scaled
        source, out = (
            F32 if format.quantised else format,
            np.empty(format.matrix_bytes(rows, columns), np.uint8),
        )
        values = torch.from_numpy(self.random.standard_normal((rows, columns))).to(DTYPES[source])
        self.cpu.pack(source.code, format.code, values.data_ptr(), rows, columns, out.ctypes.data)
        return out

    def matrix(self, format: Format, rows: int, columns: int, slab_rows: int) -> Matrix:
        sizes = (min(slab_rows, rows - first) for first in range(0, rows, slab_rows))
        slabs = [self.put(self.packed(format, size, columns)).data_ptr() for size in sizes]
        return Matrix(format, rows, columns, slab_rows, slabs, self.normal(rows).data_ptr())

    def prepared(self, kernels: Kernels, format: Format, tokens: int, columns: int) -> Tensor:
        x, out = self.normal(tokens, columns), self.normal(tokens, round_up(columns, 32))
        kernels.prepare(x, format, out)
        return out

    def inputs(self, kernels: Kernels, format: Format, tokens: int, columns: int) -> Tensor:
        """Prepared only where they must be."""
        if format.quantised:
            return self.prepared(kernels, format, tokens, columns)
        return self.normal(tokens, columns)

    def routing(self, tokens: int) -> Routing:
        """Two of three experts."""
        routing, logits = Routing(3, 2, True, 0, 0, 1), self.random.random((tokens, 3), np.float32)
        weights = np.empty((tokens, 2), np.float32)
        self.cpu.route(routing, logits.ctypes.data, 0, tokens, weights.ctypes.data)
        return routing


class Case(NamedTuple):
    kernel: str
    label: str
    run: Callable[[Kernels, Sample], Tensor]
    rounds: bool = False  # Whether the kernel rounds its operands, where the reference does not.


def cases(formats: Collection[Format], kv_formats: Collection[Format]) -> list[Case]:
    found = [Case("expand", "", _expand)] * (COMPRESSED in formats)
    plain = {BF16 if format is COMPRESSED else format for format in formats}
    for format in sorted(plain, key=lambda format: format.code):
        found += [
            Case("matmul", format.name, partial(_matmul, format), True),
            Case("matmul", f"{format.name}, aligned", partial(_aligned, format), True),
            Case("grouped_matmul", format.name, partial(_grouped_matmul, format), True),
            Case("embed", format.name, partial(_embed, format)),
        ]
        if not format.quantised and format is not MXFP4:
            found.append(Case("per_head", format.name, partial(_per_head, format), True))
    found += [Case("attention", each.name, partial(_attention, each), True) for each in kv_formats]
    found += [Case("attention", f"{f.name}, split", partial(_split, f), True) for f in kv_formats]
    found.append(Case("sample", "", _sample))
    return found + [Case(name, "", partial(_rowwise, name)) for name in _ROWWISE]


def _expand(kernels: Kernels, sample: Sample) -> Tensor:
    rows, columns = 40, 210
    plain = sample.packed(BF16, rows, columns)
    noise = plain[-BF16.matrix_bytes(16, columns) :]  # The last panel cannot be compressed.
    noise[:] = sample.random.integers(256, size=len(noise)) & 0xBF  # All finite.
    packed = np.empty(_native.compressed_room(rows, columns), np.uint8)
    size = sample.cpu.compress(plain.ctypes.data, rows, columns, packed.ctypes.data)
    out = sample.put(np.zeros(len(plain) + 2048, np.uint8))
    kernels.expand(sample.put(packed).data_ptr(), size, out.data_ptr(), rows, columns)
    return out


def _matmul(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    matrix, out = sample.matrix(format, 101, 150, 80), sample.normal(55, 120)
    kernels.matmul(sample.prepared(kernels, format, 18, 150), matrix, out[:18, 16:117], 0, True)
    small = sample.matrix(format, 7, 150, 16)._replace(bias=0)
    x = sample.inputs(kernels, format, 37, 150)
    kernels.matmul(x, small, out[18:, :7], 0.7, format.quantised)
    return out


def _aligned(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    """Real models' shapes compile to other code than awkward ones do. This takes each tile."""
    matrix, out = sample.matrix(format, 128, 512, 64), sample.normal(1 + 20 + 130, 128)
    for part in out.split([1, 20, 130]):
        kernels.matmul(sample.prepared(kernels, format, len(part), 512), matrix, part, 0, True)
    return out


def _grouped_matmul(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    routing, out = sample.routing(29), sample.normal(2, 58, 21)
    starts = routing.starts
    groups = [
        ExpertRows(sample.matrix(format, 21, 70, 16), starts[e], starts[e + 1]) for e in (2, 0)
    ]
    kernels.grouped_matmul(sample.inputs(kernels, format, 29, 70), routing, groups, out[0])
    kernels.grouped_matmul(sample.inputs(kernels, format, 58, 70), None, groups[:1], out[1])
    return out


def _per_head(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    """The second head lies across two slabs."""
    out = sample.normal(3 * (160 + 2 * 72))
    narrow, wide = out[: 3 * 160].view(3, -1), out[3 * 160 :].view(3, -1)
    narrow_inputs, wide_inputs = sample.normal(3, 160), sample.normal(3, 2 * 72)
    for first, rows in (0, 96), (96, 64):
        slab = sample.matrix(format, rows, 72, rows)
        kernels.per_head(slab, first, narrow, wide_inputs, False)
        kernels.per_head(slab, first, narrow_inputs, wide, True)
    return out


def _embed(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    (first, second), out = sample.matrix(format, 40, 150, 32).slabs, sample.normal(4, 150)
    kernels.embed(format, np.array([(first, 31, 2), (second, 7, 0), (first, 0, 3)]), out)
    return out


def _attention(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    """Two sequences on scattered pages. The first goes on into pages that lie end to end."""
    shapes = (KVCache(2, 24, 20), 3), (KVCache(1, 150, narrower_values=136), 2)
    result = sample.normal(77 * sum(c.kv_heads * group * c.value_dim for c, group in shapes))
    rest, positions = result, np.array([*range(71), *range(6)], np.int32)
    starts, table = np.array([0] * 71 + [4] * 6, np.int32), np.array([3, 0, 4, 1, 2], np.int32)
    for cache, group in shapes:
        heads, stride = cache.kv_heads * group, cache.page_bytes(format) + 64
        out, rest = rest.tensor_split([77 * heads * cache.value_dim])
        widths = heads * cache.head_dim, cache.kv_heads * cache.head_dim
        buffers = [sample.normal(77, n) for n in (*widths, cache.kv_heads * cache.value_dim)]
        sums = 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK)
        buffers += [out.view(77, -1), sample.normal(77, sums)]
        sinks = sample.normal(heads).data_ptr() if cache.window else 0
        near, far = (sample.put(np.full(n * stride, 255, np.uint8)).data_ptr() for n in (5, 1))
        pages = Pages(cache, format, near, stride, 0, 64)
        kernels.attention(
            buffers, pages, Places.of(positions, starts, table, sample.table), 0.2, sinks
        )
        pages, places = (
            Pages(cache, format, far, stride, 64, 128),
            Places.of(positions[64:71], starts[64:71], None, sample.table),
        )
        kernels.attention([x[64:71] for x in buffers], pages, places, 0.2, sinks)
    return result


def _split(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    """A prompt of three segments, and then one more token of it beside a new sequence's first."""
    cache, out, spare = KVCache(1, 24, 500), sample.normal(532, 48), sample.normal(1000)
    buffers = [*(sample.normal(532, n) for n in (48, 24, 24)), out, sample.normal(532, 4)]
    memory = sample.put(np.full(35 * (stride := cache.page_bytes(format)), 255, np.uint8))
    pages, sinks = Pages(cache, format, memory.data_ptr(), stride, 0, 1024), sample.normal(2)
    positions, starts = np.array([[*range(531), 0], [0] * 531 + [34]], np.int32)
    table = np.arange(35, dtype=np.int32)[::-1].copy()
    for rows in slice(530), slice(530, 532):
        places = Places.of(positions[rows], starts[rows], table, sample.table)
        kernels.attention([x[rows] for x in buffers], pages, places, 0.2, sinks.data_ptr(), spare)
    return out


def _sample(kernels: Kernels, sample: Sample) -> Tensor:
    draws = [Draw(heat, 2**64 - 1 - n, n, 7 * n) for n, heat in enumerate([0, 0.01, 0.7, 1, 1, 30])]
    kernels.sample(
        sample.normal(6, 1100), sample.normal(6, 1100), draws, out := sample.normal(6, 2)
    )
    return out


_ROWWISE = ("rms_norm", "rope", "swiglu", "add_scaled", "combine", "log_softmax")


def _rowwise(name: str, kernels: Kernels, sample: Sample) -> Tensor:
    x, y, out = sample.normal(3, 1100), sample.normal(3, 1100), sample.normal(3, 1100)
    if name == "rms_norm":
        kernels.rms_norm(x, y.data_ptr(), 0.1, out)
    elif name == "rope":
        kernels.rope(x, sample.normal(3, 44), out)
    elif name == "swiglu":
        kernels.swiglu(x[:1], y[:1], Gating(1, 0), out[:1])
        kernels.swiglu(x[1:2], y[1:2], Gating(1.7, 0.8), out[1:2])
        kernels.swiglu(x[2:], y[2:], Gating(1.6, 0, 0.04, True), out[2:])
    elif name == "add_scaled":
        kernels.add_scaled(x, y, 0.3, out)
        kernels.add_scaled(None, y[:, 5:12], 2.0, out[:, 1:8])
    elif name == "combine":
        kernels.combine(sample.normal(6, 1100), sample.routing(3), sample.normal(3, 2), out)
    else:
        kernels.log_softmax(x, out)
    return out
