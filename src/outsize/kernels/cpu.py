"""The kernel interface on the native kernels, which take bare addresses."""

from collections.abc import Sequence

from torch import Tensor

from outsize import _native
from outsize._native import PANEL_ROWS, AttentionShape, Routing
from outsize.formats.layouts import F32, Format
from outsize.kernels.addresses import address_of, addresses_of, sequences_of
from outsize.kernels.cpu_sparse import CpuSparseKernels
from outsize.kernels.types import (
    AdapterRows,
    ConvolutionShape,
    DeltaShape,
    ElementwiseFunction,
    Epilogue,
    Matrix,
    Operand,
    Pages,
    Places,
    Segments,
    States,
    Vector,
    strided,
)
from outsize.memory.kv import KVCache

_NARROW, _WIDE, _WEIGHT = range(3)  # `HeadResult` in csrc/heads.h.


class CpuKernels(CpuSparseKernels):
    """The CPU's kernels. Each has finished when it returns."""

    def __init__(self, cpu: _native.Cpu) -> None:
        super().__init__()
        self._cpu = cpu

    def prepare(self, x: Tensor, format: Format, out: int) -> None:
        tokens, columns = x.shape
        self._cpu.prepare(format.activations, x.data_ptr(), tokens, columns, out)

    def matmul(
        self,
        x: Tensor,
        prepared: int,
        pairs: Sequence[tuple[Matrix, Tensor]],
        epilogue: Epilogue | None = None,
    ) -> None:
        (tokens, columns), targets, ending = x.shape, [], None
        for (format, rows, _, slab_rows, slabs, bias, first), out in pairs:
            if epilogue:
                function, operand = epilogue
                ending = function.name, operand.data_ptr() + 4 * first, function.floats
            places = bias and bias + 4 * first, out.data_ptr() + 4 * first
            kind = format.code, format.activations
            targets.append((*kind, slabs, slab_rows, rows, *places, out.stride(0), ending))
        if prepared:
            self._cpu.matmul(prepared, tokens, columns, targets)
        else:
            for target in targets:
                self._cpu.linear(x.data_ptr(), tokens, columns, target)

    def add_low_rank(
        self, x: Tensor, updates: Sequence[AdapterRows], out: Tensor, spare: Tensor | None
    ) -> None:
        coded = [(*each[:3], each.format.code, *each[4:]) for each in updates]
        self._cpu.add_low_rank(coded, x.data_ptr(), x.shape[1], out.data_ptr(), out.shape[1])

    def project(self, x: Tensor, factor: int, scale: float, low: Tensor, fresh: bool) -> None:
        (tokens, columns), rank = x.shape, low.shape[1]
        self._cpu.project(x.data_ptr(), tokens, columns, factor, rank, scale, low.data_ptr(), fresh)

    def add_expanded(self, low: Tensor, factor: int, out: Tensor) -> None:
        tokens, rank = low.shape
        self._cpu.add_expanded(low.data_ptr(), tokens, rank, factor, out.shape[1], out.data_ptr())

    def factor_gradient(
        self, low: Tensor, x: Tensor, segments: Segments, sums: int, fresh: bool
    ) -> None:
        (tokens, rank), columns = low.shape, x.shape[1]
        self._cpu.factor_gradient(low.data_ptr(), tokens, rank, x.data_ptr(), columns, sums, fresh)

    def per_head(self, slab: Matrix, narrow: Tensor, wide: Tensor, transposed: bool) -> None:
        self._multiply_heads(_WIDE if transposed else _NARROW, slab, narrow, wide, False)

    def embed(
        self, format: Format, slab: int, lookups: Sequence[tuple[int, int]], out: Tensor
    ) -> None:
        address, columns = out.data_ptr(), out.shape[1]
        for place, row in lookups:
            self._cpu.unpack_row(format.code, slab, row, columns, address + 4 * place * columns)

    def input_gradient(self, gradient: Tensor, matrix: Matrix, out: Tensor, fresh: bool) -> None:
        format, rows, columns, slab_rows, slabs, _, first_row = matrix
        for slab, first in zip(slabs, range(0, rows, slab_rows), strict=True):
            self._cpu.linear_input_gradient(
                format.code, slab, min(slab_rows, rows - first), columns, len(out),
                gradient.data_ptr() + 4 * (first_row + first), gradient.stride(0), out.data_ptr(),
                fresh and first == 0,
            )  # fmt: skip

    def weight_gradient(
        self, gradient: Tensor, x: Tensor, segments: Segments, slab: int, fresh: bool
    ) -> None:
        (tokens, columns), rows = x.shape, gradient.shape[1]
        if fresh and tokens == 0:
            self._cpu.copy(slab, 0, F32.matrix_bytes(rows, columns))
        slopes = gradient.data_ptr(), gradient.stride(0)
        self._cpu.linear_weight_gradient(slab, rows, columns, tokens, *slopes, x.data_ptr(), fresh)

    def per_head_gradient(
        self, slab: Matrix, narrow: Tensor, wide: Tensor, segments: Segments, fresh: bool
    ) -> None:
        self._multiply_heads(_WEIGHT, slab, narrow, wide, fresh)

    def embedding_gradient(
        self, gradient: Tensor, places: Sequence[int], rows: Sequence[int], slab: int
    ) -> None:
        self._cpu.embedding_gradient(gradient.data_ptr(), places, rows, gradient.shape[1], slab)

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        shape = _attention_shape(q := buffers[0], pages.cache, pages.format, scale)
        rows = addresses_of([*buffers[:5], places.positions, places.table_starts])
        self._cpu.attention(
            shape, sinks, len(q), rows, address_of(places.page_table), *pages[2:],
            address_of(places.last_seen), _query_biases(buffers[5:]),
        )  # fmt: skip

    def attention_gradient(
        self,
        buffers: Sequence[Tensor],
        cache: KVCache,
        format: Format,
        segments: Segments,
        scale: float,
        sinks: int,
        sums: int,
    ) -> None:
        shape, rows = _attention_shape(buffers[0], cache, format, scale), addresses_of(buffers[:9])
        self._cpu.attention_gradient(
            shape, rows, segments.bounds, segments.starts, sinks, sums,
            0 if segments.last_seen is None else segments.last_seen.ctypes.data,
            _query_biases(buffers[10:12]), _query_biases(buffers[12:]),
        )  # fmt: skip

    def convolve(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        states: States,
    ) -> None:
        x, token_taps, out = addresses_of(buffers)
        self._cpu.convolve(shape, sequences_of(states), [x, *vectors, token_taps, out])

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        *inputs, out = addresses_of(buffers)
        self._cpu.delta_inputs(shape, len(buffers[0]), [*inputs, *vectors], out)

    def delta_rule(
        self, records: Tensor, shape: DeltaShape, skips: int, states: States, out: Tensor
    ) -> None:
        self._cpu.delta_rule(shape, records.data_ptr(), skips, sequences_of(states), out.data_ptr())

    def convolve_gradient(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        runs: Segments,
    ) -> None:
        x, token_taps, gradient, out, to_token_taps, to_sums = addresses_of(buffers)
        given, slopes = [x, *vectors[:2], token_taps, out], [gradient, to_sums, vectors[2]]
        self._cpu.convolve_gradient(
            shape, runs.bounds, runs.starts, given, [*slopes, to_token_taps]
        )

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        (qkv, a, b, gradient, *outs), tokens = addresses_of(buffers), len(buffers[0])
        self._cpu.delta_inputs_gradient(shape, tokens, [qkv, a, b, *vectors], gradient, outs)

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, skips: int, runs: Segments
    ) -> None:
        records, *others, _ = addresses_of(buffers)
        self._cpu.delta_rule_gradient(shape, records, skips, runs.bounds, runs.starts, *others)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._cpu.copy(destination, source, size)

    def copy_rows(
        self, destination: int, to: Sequence[int], source: int, rows: Sequence[int], columns: int
    ) -> None:
        self._cpu.copy_rows(destination, to, source, rows, columns)

    def copy_columns(
        self, destination: int, to_stride: int, source: int, stride: int, rows: int, columns: int
    ) -> None:
        self._cpu.copy_columns(destination, to_stride, source, stride, rows, columns)

    def elementwise(
        self, function: ElementwiseFunction, x: Operand, y: Operand, out: Tensor
    ) -> None:
        matrices = strided(x), strided(y), strided(out)
        self._cpu.elementwise(function.name, function.floats, out.shape, matrices)

    def elementwise_gradient(
        self, function: ElementwiseFunction, operands: Sequence[Operand], buffers: Sequence[Tensor]
    ) -> None:
        matrices = [strided(x) for x in (*operands, *buffers)]
        self._cpu.elementwise(function.name, function.floats, buffers[0].shape, matrices)

    def bias_gradient(self, gradient: Tensor, segments: Segments, sums: int) -> None:
        self._cpu.bias_gradient(gradient.data_ptr(), len(gradient), gradient.shape[1], sums)

    def rms_norm(self, x: Tensor, gain: Vector, epsilon: float, out: Tensor) -> None:
        runs = x.numel() // gain.size
        self._cpu.rms_norm(x.data_ptr(), gain.address, epsilon, runs, gain.size, out.data_ptr())

    def rms_norm_gradient(
        self, buffers: Sequence[Tensor], gain: Vector, epsilon: float, segments: Segments, sums: int
    ) -> None:
        (x, gradient, inverses, out), runs = addresses_of(buffers), buffers[2].numel()
        self._cpu.rms_norm_gradient(
            x, gain.address, epsilon, runs, gain.size, gradient, inverses, out, sums
        )

    def rope(self, x: Tensor, table: Tensor, direction: int, out: Tensor) -> None:
        tokens, head_dim = table.shape
        shape = tokens, x.shape[1] // head_dim, head_dim
        self._cpu.rope(x.data_ptr(), table.data_ptr(), *shape, direction, out.data_ptr())

    def mix_runs(self, weights: Tensor | None, x: Tensor, run: int, out: Tensor) -> None:
        shape = len(x), x.shape[1] // run, out.shape[1] // run, run
        self._cpu.mix_runs(address_of(weights), x.data_ptr(), *shape, out.data_ptr())

    def sinkhorn(self, x: Tensor, size: int, rounds: int, epsilon: float, out: Tensor) -> None:
        self._cpu.sinkhorn(x.data_ptr(), len(x), size, rounds, epsilon, out.data_ptr())

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, out: Tensor
    ) -> None:
        columns = out.shape[1]
        self._cpu.combine(routing, grouped.data_ptr(), address_of(weights), columns, out.data_ptr())

    def combine_gradient(self, buffers: Sequence[Tensor], routing: Routing) -> None:
        grouped, weights, gradient, to_grouped, to_weights = addresses_of(buffers)
        self._cpu.combine_gradient(
            routing, grouped, weights, buffers[2].shape[1], gradient, to_grouped, to_weights
        )

    def log_softmax(self, x: Tensor, out: Tensor) -> None:
        rows, columns = x.shape
        self._cpu.log_softmax(x.data_ptr(), rows, columns, out.data_ptr())

    def loss_gradient(
        self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]
    ) -> None:
        self._cpu.loss_gradient(logprobs.data_ptr(), labels, weights, logprobs.shape[1])

    def _multiply_heads(
        self, result: int, slab: Matrix, narrow: Tensor, wide: Tensor, fresh: bool
    ) -> None:
        format, heads = slab.format, wide.shape[1] // slab.columns
        self._cpu.multiply_heads(
            result, format.code, slab.slabs[0], format.matrix_bytes(PANEL_ROWS, slab.columns),
            slab.first_row, slab.rows, heads, narrow.shape[1] // heads, slab.columns, len(wide),
            narrow.data_ptr(), wide.data_ptr(), fresh,
        )  # fmt: skip


def _query_biases(pair: Sequence[Tensor]) -> Sequence[int]:
    return (*addresses_of(pair), pair[1].shape[1] // pair[0].shape[1]) if pair else (0, 0, 0)


def _attention_shape(q: Tensor, cache: KVCache, format: Format, scale: float) -> AttentionShape:
    heads, dims = q.shape[1] // cache.head_dim, (cache.head_dim, cache.value_dim)
    return AttentionShape(heads, cache.kv_heads, *dims, format.code, cache.window or 0, scale)
