"""The hot kernels at an 8B's shapes, beside cuBLAS, SDPA and the memory's bandwidth."""

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.bench import Bench
from outsize.formats.layouts import BF16, F16, FORMATS, Format
from outsize.gpu.case_inputs import CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Matrix, Pages, Places
from outsize.memory.kv import KVCache
from outsize.system.sizes import MIB, ceil_div

MEASURED = [FORMATS[name] for name in ("bf16", "q8", "q4z", "fp8", "mxfp4", "q8_0", "q4_k", "q6_k")]
SHAPES = {"square": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
PREFILL, CONTEXT, HEADS, KV_HEADS, HEAD_DIM = 2048, 8192, 32, 8, 128
UNCACHED_BYTES = 200 * MIB  # Turns take different weights, this many in all, to miss the L2 cache.


class Matmul:
    """Copies of one matrix, and an input."""

    def __init__(self, bench: Bench, kernels: Kernels, format: Format, rows: int, columns: int):
        self._kernels, self.size = kernels, format.matrix_bytes(rows, columns)
        self._given = given = CaseInputs(bench.device)
        self.turns = 1 if bench.simulated else ceil_div(UNCACHED_BYTES, self.size)
        panels = given.put(given.packed(format, 32, columns))
        self._memory = bench.device.allocate(self.turns * self.size).view(self.turns, -1)
        self._memory.view(-1, len(panels)).copy_(panels)
        self._matrices = [Matrix(format, rows, columns, rows, [x.data_ptr()]) for x in self._memory]
        self.x = torch.randn(bench.sized(PREFILL), columns, device=bench.place)
        self.prepared, self.out = torch.empty_like(self.x), self.x.new_empty(len(self.x), rows)

    def of(self, tokens: int) -> Callable[[int], None]:
        x, prepared, out = self.x[:tokens], self.prepared.data_ptr(), self.out[:tokens]
        self._kernels.prepare(x, self._matrices[0].format, prepared)
        return lambda turn: self._kernels.matmul(x, prepared, [(self._matrices[turn], out)])


class Attention:
    """The last tokens of one sequence, over scattered pages. Each turn takes another layer."""

    def __init__(self, bench: Bench, kernels: Kernels, context: int, layers: int) -> None:
        self._bench, self._kernels, self._context = bench, kernels, context
        cache = KVCache(KV_HEADS, HEAD_DIM)
        self.size = context // 16 * (each := cache.page_bytes(F16))
        self._memory = bench.device.allocate(layers * self.size).view(torch.float16).normal_()
        starts = range(self._memory.data_ptr(), self._memory.data_ptr() + layers * each, each)
        self._pages = [Pages(cache, F16, start, layers * each, 0, context) for start in starts]
        widths = [HEAD_DIM * n for n in (HEADS, KV_HEADS, KV_HEADS, HEADS)] + [2 * HEADS]
        self.buffers = [torch.randn(context, n, device=bench.place) for n in widths]
        self._spare = torch.empty(16 * MIB, device=bench.place)

    def of(self, tokens: int) -> Callable[[int], None]:
        positions = np.arange(self._context - tokens, self._context, dtype=np.int32)
        table = np.random.default_rng(0).permutation(self._context // 16).astype(np.int32)
        places = Places.of(positions, 0 * positions, table, self._bench.device.put)
        own, scale = [x[-tokens:] for x in self.buffers], HEAD_DIM**-0.5
        return lambda turn: self._kernels.attention(
            own, self._pages[turn], places, scale, 0, self._spare
        )


def same_bits(
    bench: Bench, work: Matmul | Attention, result: Tensor, counts: tuple[int, ...]
) -> bool:
    """Whether a token's `result` is the same among any of those `counts` of tokens."""
    found = set()
    for tokens in counts:
        result.fill_(torch.nan)
        work.of(tokens)(0)
        bench.device.compute.mark().wait()
        found.add(result.cpu().numpy().tobytes())
    return len(found) == 1 and bool(result.isfinite().all())


def measure_matmul(bench: Bench, kernels: Kernels, format: Format, shape: str) -> bool:
    rows, columns = map(bench.sized, SHAPES[shape])
    ours = Matmul(bench, kernels, format, rows, columns)
    x, weight = ours.x.bfloat16(), torch.randn(rows, columns, device=bench.place).bfloat16()
    peer = bench.seconds(lambda _: functional.linear(x, weight))
    one, many = (bench.seconds(ours.of(tokens), ours.turns) for tokens in (1, 16))
    prefill = bench.seconds(ours.of(len(x)), ours.turns)
    exact = same_bits(bench, ours, ours.out[0], (1, 7, 16, 40, len(x) // 16, len(x) // 4, len(x)))
    bench.report.add(
        f"matmul {format.name} {rows} x {columns}",
        of_bandwidth_at_1=ours.size / one / bench.bandwidth,
        of_bandwidth_at_16=ours.size / many / bench.bandwidth,
        prefill_tflops=2 * len(x) * rows * columns / prefill / 1e12,
        of_cublas_bf16=peer / prefill,
        same_bits=exact,
    )
    return exact


def measure_attention(bench: Bench, kernels: Kernels) -> bool:
    context = bench.sized(CONTEXT)
    ours = Attention(bench, kernels, context, 8)
    q, k, v = (x.view(1, context, -1, HEAD_DIM).transpose(1, 2).half() for x in ours.buffers[:3])
    peer = bench.seconds(
        lambda _: functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )
    prefill, decode = bench.seconds(ours.of(context)), bench.seconds(ours.of(1))
    exact = same_bits(bench, ours, ours.buffers[3][-1], (1, 5, 100, context))
    bench.report.add(
        f"attention over {context}",
        decode_of_bandwidth=ours.size / decode / bench.bandwidth,
        prefill_tflops=2 * context**2 * HEADS * HEAD_DIM / prefill / 1e12,
        of_sdpa=peer / prefill,
        same_bits=exact,
    )
    return exact


def measure(bench: Bench) -> None:
    kernels = bench.device.kernels()
    bench.report.add("memory", gigabytes_per_second=bench.bandwidth / 1e9)
    exact = [
        measure_matmul(bench, kernels, format, shape)
        for format in MEASURED
        for shape in (SHAPES if format is BF16 else ("up", "down"))
    ]
    sys.exit(not all([*exact, measure_attention(bench, kernels)]))
