"""A small, awkward problem for each kernel, mostly with sizes that fill no tile."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import product

import numpy as np
from torch import Tensor, float32

from outsize import _native
from outsize.formats.layouts import BF16, COMPRESSED, F16, F32, MXFP4, Q4Z, Q8, Format
from outsize.gpu.attention_cases import attention_cases
from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.gpu.problems import (
    AttentionProblem,
    CombineProblem,
    ElementwiseProblem,
    ExpertsProblem,
    MatmulProblem,
    NormProblem,
    PerHeadProblem,
    Problem,
    RouteProblem,
)
from outsize.kernels.draws import Draw
from outsize.kernels.interface import Kernels
from outsize.kernels.types import (
    VALUE_BLOCK,
    AdapterRows,
    ElementwiseFunction,
    Pages,
    Places,
    Vector,
)
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div


def cases(
    formats: Collection[Format],
    kv_formats: Collection[Format],
    functions: Mapping[str, ElementwiseFunction],
) -> list[Case]:
    found = [Case("expand", "", _expand)] * (COMPRESSED in formats)
    plain = {format.compresses or format for format in formats}
    for format in sorted(plain, key=lambda format: format.code):
        found += [
            Case("matmul", format.name, partial(_matmul, format), True),
            *(each.case(f"{format.name}, {name}") for name, each in _shaped(format, functions)),
            Case("embed", format.name, partial(_embed, format)),
        ]
        if not format.rotated and format.code != MXFP4.code:
            found.append(PerHeadProblem(format).case())
    found += [Case("attention", each.name, partial(_attention, each), True) for each in kv_formats]
    found += [Case("attention", f"{f.name}, split", partial(_split, f), True) for f in kv_formats]
    found += attention_cases(kv_formats)
    found += [each.case() for each in _others(functions)]
    found += [Case("embed_all", "", _embed_all)]
    found += [Case("mix_runs", "", _mix_runs), Case("sinkhorn", "", _sinkhorn)]
    found += [Case("add_low_rank", "", _add_low_rank, True), Case("sample", "", _sample)]
    found += [Case("elementwise", name, partial(_elementwise, f)) for name, f in functions.items()]
    return found + [Case(name, "", partial(_rowwise, name)) for name in _ROWWISE]


def _shaped(
    format: Format, functions: Mapping[str, ElementwiseFunction]
) -> list[tuple[str, Problem]]:
    """Real models' shapes compile to other code than awkward ones do. These take each tile."""
    add, glu = functions["add"].with_constants(0.7), functions["glu"]
    glu, one, three = glu.with_constants(*glu.examples[0]), (128,), (128, 32, 48)
    experts = ((format, 21, 70),) * 2 + ((format, 70, 21),)
    return [
        ("aligned, 1", MatmulProblem(1, format, 512, three)),
        ("aligned, 20", MatmulProblem(20, format, 512, one, add)),
        ("aligned, 130", MatmulProblem(130, format, 512, one)),
        ("gated", MatmulProblem(3, format, 150, (96, 96), glu, also=format)),
        ("grouped", ExpertsProblem(19, experts, 2, 16, glu)),
    ]


def _others(functions: Mapping[str, ElementwiseFunction]) -> list[Problem]:
    gate, cache = functions["sigmoid_gate"], (2, 32, 32)
    return [
        MatmulProblem(3, Q8, 256, (48, 80, 16), formats=(Q8, Q4Z, Q8)),
        NormProblem(96, Q8),
        ElementwiseProblem(gate, 1056, Q8),
        AttentionProblem(cache, F16, 3, 2, 8, True, Q8),
        AttentionProblem(cache, F16, 3, 40, 16, False, BF16),
        RouteProblem((7, 3, True, 0, 0, 1.0), 5, 1),
        RouteProblem((40, 2, False, 0, 0, 1.0), 9, 16),
        RouteProblem((12, 3, True, 4, 2, 2.5), 70, 16),
        RouteProblem((6, 2, True, 1, 1, 1.5, True), 4, 1),
        RouteProblem((6, 2, True, 1, 1, 1.5, True, True), 4, 16),
        CombineProblem(3, 0.7),
        CombineProblem(2, None),
    ]


def _expand(kernels: Kernels, given: CaseInputs) -> Tensor:
    rows, columns = 40, 210
    plain = given.packed(BF16, rows, columns)
    noise = plain[-BF16.matrix_bytes(16, columns) :]  # The last panel cannot be compressed.
    noise[:] = given.random.integers(256, size=len(noise)) & 0xBF  # All finite.
    packed = np.empty(_native.compressed_room(rows, columns), np.uint8)
    size = given.cpu.compress(plain.ctypes.data, rows, columns, packed.ctypes.data)
    out = given.put(np.zeros(len(plain) + 2048, np.uint8))
    kernels.expand(given.put(packed).data_ptr(), size, out.data_ptr(), rows, columns)
    return out


def _matmul(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    matrix, out = given.matrix(format, 101, 150, 80), given.normal(55, 120)
    later = matrix._replace(first_row=16, bias=given.vector(117).address)
    kernels.matmul(*given.inputs(kernels, format, 18, 150), [(later, out[:18])])
    small = given.matrix(format, 7, 150, 16)._replace(bias=0)
    kernels.matmul(*given.inputs(kernels, format, 37, 150, always=False), [(small, out[18:])])
    return out


def _add_low_rank(kernels: Kernels, given: CaseInputs) -> Tensor:
    down, up = (given.put(given.packed(F32, *shape)).data_ptr() for shape in ((5, 70), (21, 5)))
    updates = [AdapterRows(1, 3, 5, F32, down, up, 0.7), AdapterRows(4, 1, 5, F32, down, up, 0)]
    out = given.normal(5, 21)
    kernels.add_low_rank(given.normal(5, 70), updates, out, given.normal(5, 5))
    return out


def _embed(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    (first, second), out = given.matrix(format, 40, 150, 32).slabs, given.normal(4, 150)
    kernels.embed(format, first, [(2, 31), (3, 0)], out)
    kernels.embed(format, second, [(0, 7)], out)
    return out


def _embed_all(kernels: Kernels, given: CaseInputs) -> Tensor:
    (first, second), out = given.matrix(BF16, 40, 70, 32).slabs, given.normal(4, 70)
    kernels.embed_all(BF16, [(first, [(2, 31), (3, 0)]), (second, [(0, 7)])], out)
    return out


def _attention(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    """Two sequences on scattered pages. The first goes on into pages that lie end to end."""
    shapes = (KVCache(2, 24, 20), 3), (KVCache(1, 150, narrower_values=136), 2)
    result = given.normal(77 * sum(c.kv_heads * group * c.value_dim for c, group in shapes))
    rest, positions = result, np.array([*range(71), *range(6)], np.int32)
    starts, table = np.array([0] * 71 + [4] * 6, np.int32), np.array([3, 0, 4, 1, 2], np.int32)
    for cache, group in shapes:
        heads, stride = cache.kv_heads * group, cache.page_bytes(format) + 64
        out, rest = rest.tensor_split([77 * heads * cache.value_dim])
        widths = heads * cache.head_dim, cache.kv_heads * cache.head_dim
        buffers = [given.normal(77, n) for n in (*widths, cache.kv_heads * cache.value_dim)]
        sums = 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK)
        buffers += [out.view(77, -1), given.normal(77, sums)]
        sinks = given.normal(heads).data_ptr() if cache.window else 0
        near, far = (given.put(np.full(n * stride, 255, np.uint8)).data_ptr() for n in (5, 1))
        pages = Pages(cache, format, near, stride, 0, 64)
        kernels.attention(
            buffers, pages, Places.of(positions, starts, table, given.table), 0.2, sinks
        )
        pages, places = (
            Pages(cache, format, far, stride, 64, 128),
            Places.of(positions[64:71], starts[64:71], None, given.table),
        )
        kernels.attention([x[64:71] for x in buffers], pages, places, 0.2, sinks)
    return result


def _split(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    """A prompt of three segments, and then one more token of it beside a new sequence's first."""
    cache, out, spare = KVCache(1, 24, 500), given.normal(532, 48), given.normal(1000)
    buffers = [*(given.normal(532, n) for n in (48, 24, 24)), out, given.normal(532, 4)]
    memory = given.put(np.full(35 * (stride := cache.page_bytes(format)), 255, np.uint8))
    pages, sinks = Pages(cache, format, memory.data_ptr(), stride, 0, 1024), given.normal(2)
    positions, starts = np.array([[*range(531), 0], [0] * 531 + [34]], np.int32)
    table = np.arange(35, dtype=np.int32)[::-1].copy()
    for rows in slice(530), slice(530, 532):
        places = Places.of(positions[rows], starts[rows], table, given.table)
        kernels.attention([x[rows] for x in buffers], pages, places, 0.2, sinks.data_ptr(), spare)
    return out


def _sample(kernels: Kernels, given: CaseInputs) -> Tensor:
    rules = [(0.0, 0, 1.0, 0.0), (0.01, 0, 1, 0), (30, 0, 1, 0), (0.7, 0, 0.9, 0), (2, 0, 0.1, 0)]
    rules += [(1, 0, 1, 0.2), (1, 20, 0.5, 0), (5, 70, 1, 0)]
    draws = [Draw(t, 2**64 - 1 - n, n, 7 * n, k, p, low) for n, (t, k, p, low) in enumerate(rules)]
    kernels.sample(given.normal(8, 4500), given.normal(8, 4500), draws, out := given.normal(8, 2))
    return out


def _elementwise(function: ElementwiseFunction, kernels: Kernels, given: CaseInputs) -> Tensor:
    problems = list(product(function.examples, given.operands(2, 1100)))
    outs = given.normal(len(problems), 2, 1101)
    for (constants, operands), out in zip(problems, outs, strict=True):
        kernels.elementwise(function.with_constants(*constants), *operands, out[:, 1:])
    return outs


def _mix_runs(kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    outs = [given.normal(3, columns) for columns in (1400, 21, 1, 1)]
    kernels.mix_runs(given.normal(3, 6), given.normal(3, 2100), 700, outs[0])
    for out, columns in zip(outs[1:], (1, 5, 70), strict=True):
        kernels.mix_runs(None, given.normal(3, columns), 1, out)
    return outs


def _sinkhorn(kernels: Kernels, given: CaseInputs) -> Tensor:
    x = given.put(given.random.random((2, 9), np.float32)).view(float32).view(2, 9)
    kernels.sinkhorn(x, 3, 3, 0.01, out := given.normal(2, 9))
    return out


_ROWWISE = "copy", "copy_rows", "copy_columns", "rms_norm", "rope", "combine", "log_softmax"


def _rowwise(name: str, kernels: Kernels, given: CaseInputs) -> Tensor:
    x, out = given.normal(3, 1100), given.normal(2, 3, 1100)
    if name == "copy":
        kernels.copy(out.data_ptr(), x.data_ptr(), x.nbytes)
        kernels.copy(out[1, 1].data_ptr(), 0, 4400)
    elif name == "copy_rows":
        kernels.copy_rows(out.data_ptr(), [4, 0, 1], x.data_ptr(), [2, 2, 0], 1100)
    elif name == "copy_columns":
        kernels.copy_columns(out.data_ptr() + 4, 50, x.data_ptr() + 20, 1100, 3, 7)
    elif name == "rms_norm":
        kernels.rms_norm(x, given.vector(1100), 0.1, out[0])
        kernels.rms_norm(x, Vector(0, 1100), 0.1, out[1])
    elif name == "rope":
        kernels.rope(x, given.normal(3, 44), 1, out[0])
        kernels.rope(x, given.normal(3, 44), -1, out[1])
    elif name == "combine":
        kernels.combine(given.normal(3, 2200), given.routing(3), given.normal(3, 2), out[0])
        kernels.combine(given.normal(3, 2200), given.routing(3), None, out[1])
    else:
        kernels.log_softmax(x, out[0])
        kernels.log_softmax(out[1].view(1, -1), out[1].view(1, -1))
    return out
