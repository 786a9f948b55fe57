"""A small, awkward problem for each kernel that only training needs."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from outsize.formats.layouts import COMPRESSED, F32, Format
from outsize.gpu.attention_cases import attention_gradient_cases
from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import VALUE_BLOCK, ElementwiseFunction, Matrix, Pages, Places, Segments
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div


def gradient_cases(
    formats: Collection[Format],
    kv_formats: Collection[Format],
    functions: Mapping[str, ElementwiseFunction],
) -> list[Case]:
    plain = sorted({F32, *formats} - {COMPRESSED}, key=lambda format: format.code)
    return [
        *(Case("input_gradient", each.name, partial(_to_input, each), True) for each in plain),
        Case("weight_gradient", "", _to_weight, True),
        Case("per_head_gradient", "", _to_heads, True),
        *(
            Case("elementwise_gradient", name, partial(_elementwise, function))
            for name, function in functions.items()
            if function.has_gradient
        ),
        *(Case("attention_gradient", f.name, partial(_attention, f), True) for f in kv_formats),
        *attention_gradient_cases(kv_formats),
        *(Case(name, "", partial(_small, name)) for name in _SMALL),
        *factor_cases(),
    ]


def factor_cases() -> list[Case]:
    """For adapters on experts, which are served too."""
    names = "project", "add_expanded", "factor_gradient"
    return [Case(name, "", partial(_factors, name)) for name in names]


def _factors(name: str, kernels: Kernels, given: CaseInputs) -> Tensor:
    x, low, factor = given.normal(37, 70), given.normal(37, 7), given.normal(7, 70)
    for fresh in True, False:
        if name == "project":
            kernels.project(x, factor.data_ptr(), 0.07, out := low, fresh)
        elif name == "add_expanded":
            kernels.add_expanded(low, factor.data_ptr(), out := x)
        else:
            segments = Segments([0, 0, 34, 37], ())
            kernels.factor_gradient(low, x, segments, (out := factor).data_ptr(), fresh)
    return out


def _to_input(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    gradient, out = given.normal(19, 120), given.normal(19, 90)
    kernels.input_gradient(gradient, given.matrix(format, 101, 90, 80), out, True)
    later = given.matrix(format, 7, 90, 16)._replace(first_row=112)
    kernels.input_gradient(gradient, later, out, False)
    return out


def _to_weight(kernels: Kernels, given: CaseInputs) -> Tensor:
    out = given.normal(F32.matrix_bytes(70, 150) // 4)
    for fresh in True, False:
        gradient, x = given.normal(50, 90)[:, 16:86], given.normal(50, 150)
        kernels.weight_gradient(gradient, x, Segments([0, 41, 50], [0, 0]), out.data_ptr(), fresh)
    return out


def _to_heads(kernels: Kernels, given: CaseInputs) -> Tensor:
    """The slab begins within the first of two heads."""
    out, inputs = given.normal(F32.matrix_bytes(48, 40) // 4), given.normal(3, 64)
    slab = Matrix(F32, 48, 40, 48, [out.data_ptr()], first_row=16)
    kernels.per_head_gradient(slab, inputs, given.normal(3, 80), Segments([0, 3], [0]), False)
    return out


def _elementwise(function: ElementwiseFunction, kernels: Kernels, given: CaseInputs) -> Tensor:
    problems = list(product(function.examples, given.operands(2, 1100)))
    outs = given.normal(len(problems), 3, 2, 1100)
    for (constants, operands), buffers in zip(problems, outs, strict=True):
        kernels.elementwise_gradient(function.with_constants(*constants), operands, list(buffers))
    return outs


def _attention(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    """A short sequence, and then a trunk with two branches."""
    bounds, starts, results = [0, 3, 38, 43, 45], [0, 0, 35, 35], []
    segments = Segments(bounds, starts)
    for cache, group in (KVCache(2, 24, 20), 1), (KVCache(1, 150, narrower_values=136), 2):
        heads, stride = cache.kv_heads * group, cache.page_bytes(format)
        widths = [
            cache.kv_heads * n for n in (group * cache.head_dim, cache.head_dim, cache.value_dim)
        ]
        sums = 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK)
        buffers = [given.normal(45, n) for n in (*widths, heads * cache.value_dim, sums)]
        sinks, to_sinks = given.normal(heads).data_ptr() * bool(cache.window), given.normal(heads)
        pages = Pages(
            cache, format, given.put(np.zeros(3 * stride, np.uint8)).data_ptr(), stride, 0, 48
        )
        for first, end, start in zip(bounds, bounds[1:], starts, strict=False):
            positions = np.arange(start, start + end - first, dtype=np.int32)
            places = Places.of(positions, 0 * positions, None, given.table)
            kernels.attention([x[first:end] for x in buffers], pages, places, 0.2, sinks)
        outs = [given.normal(45, n) for n in widths]
        buffers += [given.normal(*buffers[3].shape), *outs, given.normal(45, 2 * heads)]
        total = to_sinks.data_ptr() * bool(sinks)
        kernels.attention_gradient(buffers, cache, format, segments, 0.2, sinks, total)
        results += [*outs, to_sinks]
    given.finish()
    return torch.cat([x.flatten() for x in results])


_SMALL = [f"{name}_gradient" for name in ("bias", "embedding", "rms_norm", "combine", "loss")]


def _small(name: str, kernels: Kernels, given: CaseInputs) -> Tensor:
    x, gradient = given.normal(2, 3, 1100)
    out, segments = given.normal(32, 1120), Segments([0, 1, 3], [0, 0])
    first, second, third = out.flatten()[: 3 * 6600].view(3, 6, 1100)
    if name == "bias_gradient":
        kernels.bias_gradient(given.normal(3, 70), segments, out.data_ptr())
    elif name == "embedding_gradient":
        kernels.embedding_gradient(gradient, [0, 1, 2], [17, 3, 17], out.data_ptr())
    elif name == "rms_norm_gradient":
        buffers = x, gradient, given.normal(3, 1), first[:3]
        kernels.rms_norm_gradient(buffers, given.vector(1100), 0.1, segments, 0)
        x, gradient, result = given.normal(3, 80), given.normal(3, 80), second[0, :240]
        buffers = x, gradient, given.normal(3, 2), result.view(3, 80)
        kernels.rms_norm_gradient(buffers, given.vector(40), 0.1, segments, third.data_ptr())
    elif name == "combine_gradient":
        inputs = given.normal(6, 1100), given.normal(3, 2), gradient
        kernels.combine_gradient([*inputs, first, second[0, :6].view(3, 2)], given.routing(3))
    else:
        kernels.loss_gradient(first[:3], [1099, 0, 7], [0.5, -1, 2])
    return out
