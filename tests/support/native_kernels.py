"""The GPU's kernels on the CPU's, so that a simulated accelerator gives the CPU's very bits."""

import numpy as np
import torch

from outsize import _native
from outsize.formats.layouts import BF16, COMPRESSED
from outsize.sizes import round_up


class NativeKernels:
    def __init__(self):
        self._isa = _native.supported_isas()[0]
        self._cpu = _native.Cpu(self._isa, 1)

    def expand(self, source, size, out, rows, columns):
        cpu, values = _native.Cpu(self._isa, 1), np.empty((rows, columns), np.uint32)
        cpu.unpack(COMPRESSED.code, source, 0, rows, columns, values.ctypes.data)
        halves = (values >> 16).astype(np.uint16)
        cpu.pack(BF16.code, BF16.code, halves.ctypes.data, rows, columns, out)

    def rotate(self, x, out):
        """The CPU's matmul transforms its own input."""
        out.numpy()[:] = np.pad(x.numpy(), ((0, 0), (0, out.shape[1] - x.shape[1])))

    def matmul(self, x, matrix, out, scale=0):
        (tokens, columns), format = x.shape, matrix.format
        prepared = np.empty(format.prepared_bytes(tokens, columns), np.uint8)
        product = np.empty(out.shape, np.float32)
        self._cpu.prepare(format.code, x.data_ptr(), tokens, columns, prepared.ctypes.data)
        self._cpu.matmul(
            format.code, prepared.ctypes.data, tokens, columns, matrix.slabs,
            round_up(matrix.slab_rows, 16), matrix.rows, matrix.bias,
            product.ctypes.data, matrix.rows,
        )  # fmt: skip
        out.numpy()[:] = out.numpy() + product * np.float32(scale) if scale else product

    def grouped_matmul(self, x, routing, groups, out):
        x = torch.from_numpy(x.numpy()[routing.sources]) if routing else x
        for matrix, start, end in groups:
            self.matmul(x[start:end], matrix, out[start:end])

    def per_head(self, slab, first_row, narrow, wide, transposed):
        heads = wide.shape[1] // slab.columns
        self._cpu.multiply_heads(
            int(transposed), slab.format.code, slab.slabs[0],
            slab.format.matrix_bytes(16, slab.columns), first_row, slab.rows, heads,
            narrow.shape[1] // heads, slab.columns, len(wide),
            narrow.data_ptr(), wide.data_ptr(), False,
        )  # fmt: skip

    def embed(self, format, lookups, out):
        for slab, row, place in lookups.tolist():
            self._cpu.unpack_row(format.code, slab, row, out.shape[1], out[place].data_ptr())

    def rms_norm(self, x, gain, epsilon, out):
        self._cpu.rms_norm(x.data_ptr(), gain, epsilon, *x.shape, out.data_ptr())

    def rope(self, x, table, out):
        shape = len(x), x.shape[1] // table.shape[1], table.shape[1]
        self._cpu.rope(x.data_ptr(), table.data_ptr(), *shape, 1, out.data_ptr())

    def swiglu(self, gate, up, gating, out):
        self._cpu.swiglu(gating, gate.data_ptr(), up.data_ptr(), out.numel(), out.data_ptr())

    def add_scaled(self, x, y, factor, out):
        scaled = y.numpy() * np.float32(factor)
        out.numpy()[:] = scaled if x is None else x.numpy() + scaled

    def combine(self, grouped, routing, weights, out):
        self._cpu.combine(
            routing, grouped.data_ptr(), weights.data_ptr(), out.shape[1], out.data_ptr()
        )

    def log_softmax(self, x, out):
        self._cpu.log_softmax(x.data_ptr(), *x.shape, out.data_ptr())

    def attention(self, buffers, pages, places, scale, sinks):
        (q, k, v, out, softmax), cache = buffers, pages.cache
        heads = q.shape[1] // cache.head_dim
        shape = _native.AttentionShape(
            heads, cache.kv_heads, cache.head_dim, cache.value_dim, pages.format.code,
            cache.window or 0, scale,
        )  # fmt: skip
        sums = softmax.numpy()[:, : 2 * heads].copy()
        rows = [x.data_ptr() for x in (q, k, v, out)]
        rows += [x.ctypes.data for x in (sums, places.positions, places.table_starts)]
        table = 0 if places.page_table is None else places.page_table.ctypes.data
        self._cpu.attention(shape, sinks, len(q), rows, table, *pages[2:])
        softmax.numpy()[:, : 2 * heads] = sums
