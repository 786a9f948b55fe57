"""A small, awkward problem for each kernel that only training needs."""

from collections.abc import Collection
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outsize._native import Gating
from outsize.formats.layouts import COMPRESSED, F16, F32, FORMATS, Q8, Format
from outsize.gpu.cases import Case, Sample, cases
from outsize.gpu.interface import VALUE_BLOCK, Kernels, Pages, Places, Segments
from outsize.gpu.recurrent_cases import recurrent_cases
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div


def all_cases() -> list[Case]:
    found = [c for kind in (cases, gradient_cases) for c in kind(FORMATS.values(), [F16, F32, Q8])]
    return found + recurrent_cases(training=True)


def gradient_cases(formats: Collection[Format], kv_formats: Collection[Format]) -> list[Case]:
    plain = sorted({F32, *formats} - {COMPRESSED}, key=lambda format: format.code)
    return [
        *(Case("input_gradient", each.name, partial(_to_input, each), True) for each in plain),
        Case("weight_gradient", "", _to_weight, True),
        *(Case("attention_gradient", f.name, partial(_attention, f), True) for f in kv_formats),
        *(Case(name, "", partial(_small, name)) for name in _SMALL),
    ]


def _to_input(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    gradient, out = sample.normal(19, 120), sample.normal(19, 90)
    kernels.input_gradient(gradient[:, :101], sample.matrix(format, 101, 90, 80), out, True)
    kernels.input_gradient(gradient[:, 112:119], sample.matrix(format, 7, 90, 16), out, False)
    return out


def _to_weight(kernels: Kernels, sample: Sample) -> Tensor:
    out = sample.normal(F32.matrix_bytes(70, 150) // 4)
    for fresh in True, False:
        gradient, x = sample.normal(50, 90)[:, 16:86], sample.normal(50, 160)[:, :150]
        blocks = Segments.of([0, 41, 50], [0, 0], sample.table).blocks
        kernels.weight_gradient(gradient, x, blocks, out.data_ptr(), fresh)
    return out


def _attention(format: Format, kernels: Kernels, sample: Sample) -> Tensor:
    """A short sequence, and then a trunk with two branches."""
    bounds, starts, results = [0, 3, 38, 43, 45], [0, 0, 35, 35], []
    segments = Segments.of(bounds, starts, sample.table)
    for cache, group in (KVCache(2, 24, 20), 1), (KVCache(1, 150, narrower_values=136), 2):
        heads, stride = cache.kv_heads * group, cache.page_bytes(format)
        widths = [
            cache.kv_heads * n for n in (group * cache.head_dim, cache.head_dim, cache.value_dim)
        ]
        sums = 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK)
        buffers = [sample.normal(45, n) for n in (*widths, heads * cache.value_dim, sums)]
        sinks, to_sinks = sample.normal(heads).data_ptr() * bool(cache.window), sample.normal(heads)
        pages = Pages(
            cache, format, sample.put(np.zeros(3 * stride, np.uint8)).data_ptr(), stride, 0, 48
        )
        for first, end, start in zip(bounds, bounds[1:], starts, strict=False):
            positions = np.arange(start, start + end - first, dtype=np.int32)
            places = Places.of(positions, 0 * positions, None, sample.table)
            kernels.attention([x[first:end] for x in buffers], pages, places, 0.2, sinks)
        outs = [sample.normal(45, n) for n in widths]
        buffers += [sample.normal(*buffers[3].shape), *outs, sample.normal(45, 2 * heads)]
        total = to_sinks.data_ptr() * bool(sinks)
        kernels.attention_gradient(buffers, cache, format, segments, 0.2, sinks, total)
        results += [*outs, to_sinks]
    sample.finish()
    return torch.cat([x.flatten() for x in results])


_SMALL = (
    *("copy", "copy_rows", "bias_gradient", "embedding_gradient", "rms_norm_gradient"),
    *("swiglu_gradient", "combine_gradient", "loss_gradient"),
)


def _small(name: str, kernels: Kernels, sample: Sample) -> Tensor:
    x, y, gradient = (sample.normal(3, 1100) for _ in range(3))
    out, blocks = sample.normal(32, 1120), Segments.of([0, 1, 3], [0, 0], sample.table).blocks
    first, second, third = out.flatten()[: 3 * 6600].view(3, 6, 1100)
    if name == "copy":
        kernels.copy(out.data_ptr(), x.data_ptr(), x.nbytes)
        kernels.copy(out[9].data_ptr(), 0, 4400)
    elif name == "copy_rows":
        kernels.copy_rows(out.data_ptr(), [4, 0, 1], x.data_ptr(), [2, 2, 0], 1100)
    elif name == "bias_gradient":
        kernels.bias_gradient(sample.normal(3, 70), blocks, out.data_ptr())
    elif name == "embedding_gradient":
        kernels.embedding_gradient(gradient, [0, 1, 2], [17, 3, 17], out.data_ptr())
    elif name == "rms_norm_gradient":
        buffers = x, gradient, sample.normal(3, 1), first[:3]
        kernels.rms_norm_gradient(buffers, y.data_ptr(), 0.1, blocks, 0)
        x, gradient, result = sample.normal(3, 80), sample.normal(3, 80), second[0, :240]
        buffers = x, gradient, sample.normal(3, 2), result.view(3, 80)
        kernels.rms_norm_gradient(buffers, y.data_ptr(), 0.1, blocks, third.data_ptr())
    elif name == "swiglu_gradient":
        kernels.swiglu_gradient([x, y, gradient, first[:3], first[3:]], Gating(1, 0))
        kernels.swiglu_gradient([x, y, gradient, second[:3], second[3:]], Gating(1.7, 0.8))
        kernels.swiglu_gradient([x, y, gradient, third[:3], third[3:]], Gating(1.6, 0, 0.04, True))
    elif name == "combine_gradient":
        inputs = sample.normal(6, 1100), sample.normal(3, 2), gradient
        kernels.combine_gradient([*inputs, first, second[0, :6].view(3, 2)], sample.routing(3))
    else:
        kernels.loss_gradient(first[:3], [1099, 0, 7], [0.5, -1, 2])
    return out
