"""The GPU's kernels on the CPU's, so that a simulated accelerator gives the CPU's very bits."""

import numpy as np
import torch

from outsize import SamplingParams, _native
from outsize.engine.sampler import make_rule
from outsize.formats.layouts import BF16, COMPRESSED, F32
from outsize.ops.cpu_attention import attention_shape
from outsize.ops.cpu_recurrence import CpuRecurrence
from outsize.system.sizes import round_up


class NativeKernels(CpuRecurrence):
    def __init__(self):
        self._isa = _native.supported_isas()[0]
        self._cpu = _native.Cpu(self._isa, 1)

    def expand(self, source, size, out, rows, columns):
        cpu, values = _native.Cpu(self._isa, 1), np.empty((rows, columns), np.uint32)
        cpu.unpack(COMPRESSED.code, source, 0, rows, columns, values.ctypes.data)
        halves = (values >> 16).astype(np.uint16)
        cpu.pack(BF16.code, BF16.code, halves.ctypes.data, rows, columns, out)

    def prepare(self, x, format, out):
        """The CPU's matmul transforms its own input."""
        out.numpy()[:] = np.pad(x.numpy(), ((0, 0), (0, out.shape[1] - x.shape[1])))

    def matmul(self, x, matrix, out, scale=0, prepared=False):
        (tokens, columns), format = x.shape, matrix.format
        prepared = np.empty(format.prepared_bytes(tokens, columns), np.uint8)
        product = np.empty(out.shape, np.float32)
        self._cpu.prepare(format.code, x.data_ptr(), tokens, columns, prepared.ctypes.data)
        weights = format.code, matrix.slabs, round_up(matrix.slab_rows, 16), matrix.rows
        target = *weights, matrix.bias, product.ctypes.data, matrix.rows, None
        self._cpu.matmul(prepared.ctypes.data, tokens, columns, [target])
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

    def sample(self, logits, logprobs, draws, out):
        for row, (temperature, seed, *place) in enumerate(draws):
            rule = make_rule(SamplingParams(temperature=temperature, seed=seed))
            token = self._cpu.sample(logits[row].data_ptr(), logits.shape[1], rule, *place, (), 0)
            out.numpy()[row] = token, logprobs.numpy()[row, token]

    def attention(self, buffers, pages, places, scale, sinks, spare=None):
        q, k, v, out, _ = buffers
        shape, sums = (
            attention_shape(q, pages.cache, pages.format, scale),
            _sums(buffers, pages.cache),
        )
        own = sums.copy()
        rows = [x.data_ptr() for x in (q, k, v, out)]
        rows += [own.ctypes.data, places.positions.data_ptr(), places.table_starts.data_ptr()]
        table = 0 if places.page_table is None else places.page_table.data_ptr()
        self._cpu.attention(shape, sinks, len(q), rows, table, *pages[2:])
        sums[:] = own

    def convolve(self, x, taps, width, states, out):
        super().convolve(x, taps, width, _sequences(states, tables := []), out)
        del tables

    def delta_rule(self, records, shape, states, out):
        super().delta_rule(records, shape, _sequences(states, tables := []), out)
        del tables

    def copy(self, *arguments):
        self._cpu.copy(*arguments)

    def copy_rows(self, *arguments):
        self._cpu.copy_rows(*arguments)

    def input_gradient(self, gradient, matrix, out, fresh):
        for slab, part in zip(matrix.slabs, gradient.split(matrix.slab_rows, 1), strict=True):
            self._cpu.linear_input_gradient(
                matrix.format.code, slab, part.shape[1], matrix.columns, len(out),
                part.data_ptr(), part.stride(0), out.data_ptr(), fresh,
            )  # fmt: skip
            fresh = False

    def weight_gradient(self, gradient, x, blocks, slab, fresh):
        assert [blocks[0], blocks[-1]] == [0, len(x)]
        rows, x = gradient.shape[1], np.ascontiguousarray(x.numpy())
        if fresh and len(x) == 0:
            self._cpu.copy(slab, 0, F32.matrix_bytes(rows, x.shape[1]))
        self._cpu.linear_weight_gradient(
            slab, rows, x.shape[1], len(x), gradient.data_ptr(), gradient.stride(0),
            x.ctypes.data, fresh,
        )  # fmt: skip

    def bias_gradient(self, gradient, blocks, sums):
        self._cpu.bias_gradient(gradient.data_ptr(), *gradient.shape, sums)

    def embedding_gradient(self, gradient, places, rows, slab):
        self._cpu.embedding_gradient(gradient.data_ptr(), places, rows, gradient.shape[1], slab)

    def rms_norm_gradient(self, buffers, gain, epsilon, blocks, sums):
        x, *others = _addresses(buffers)
        rows = buffers[2].numel()
        self._cpu.rms_norm_gradient(
            x, gain, epsilon, rows, buffers[0].numel() // rows, *others, sums
        )

    def swiglu_gradient(self, buffers, gating):
        *inputs, to_gate, to_up = _addresses(buffers)
        self._cpu.swiglu_gradient(gating, *inputs, buffers[0].numel(), to_gate, to_up)

    def combine_gradient(self, buffers, routing):
        grouped, weights, *others = _addresses(buffers)
        self._cpu.combine_gradient(routing, grouped, weights, buffers[2].shape[1], *others)

    def loss_gradient(self, logprobs, labels, weights):
        self._cpu.loss_gradient(logprobs.data_ptr(), labels, weights, logprobs.shape[1])

    def attention_gradient(self, buffers, cache, format, segments, scale, sinks, sums):
        addresses, softmax = _addresses(buffers[:9]), _sums(buffers, cache).copy()
        addresses[4], shape = softmax.ctypes.data, attention_shape(buffers[0], cache, format, scale)
        self._cpu.attention_gradient(
            shape, addresses, segments.bounds, segments.starts, sinks, sums
        )


def _sequences(states, tables):
    """`tables` keeps alive what it makes."""
    if places := states.places:
        tables += places.positions, places.table_starts, places.page_table
    else:
        records = states.segments.records()
        rows = [(at + n, first) for first, end, _, at in records for n in range(end - first)]
        tables += torch.tensor(rows, dtype=torch.int32).T.contiguous()
    return len(tables[0]), *[*_addresses(tables), 0][:3], *states[2:]


def _addresses(buffers):
    return [x.data_ptr() for x in buffers]


def _sums(buffers, cache):
    """The CPU keeps one pair for each head."""
    tokens, columns = buffers[0].shape
    return buffers[4].numpy().reshape(tokens, columns // cache.head_dim, -1)[..., :2]
