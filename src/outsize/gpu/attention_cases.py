"""The checks of attention within a bidirectional span, and with its queries' own biases."""

from collections.abc import Collection
from functools import partial

import numpy as np
from torch import Tensor

from outsize.formats.layouts import Format
from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Pages, Places, Segments
from outsize.memory.kv import KVCache

_TOKENS, _SPAN, _CUT = 70, slice(25, 68), 64  # The pages from `_CUT` on take a call of their own.
_CACHE, _HEADS, _EXTENT = KVCache(1, 24, 40), 2, 9


def attention_cases(kv_formats: Collection[Format]) -> list[Case]:
    return [Case("attention", f"{f.name}, span", partial(_attend, f), True) for f in kv_formats]


def attention_gradient_cases(kv_formats: Collection[Format]) -> list[Case]:
    return [
        Case("attention_gradient", f"{f.name}, span", partial(_backwards, f), True)
        for f in kv_formats
    ]


def _last_seen() -> np.ndarray:
    found = np.arange(_TOKENS, dtype=np.int32)
    found[_SPAN] = _SPAN.stop - 1
    return found


def _forwards(format: Format, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    dim, stride = _CACHE.head_dim, _CACHE.page_bytes(format)
    widths = _HEADS * dim, dim, dim, _HEADS * dim, 2 * _HEADS, _HEADS, _HEADS * _EXTENT
    buffers = [given.normal(_TOKENS, n) for n in widths]
    for first, start in (0, 0), (_SPAN.start, _CUT):
        positions = np.arange(first, _TOKENS, dtype=np.int32)
        places = Places.of(positions, 0 * positions, None, given.table)
        places.last_seen = given.table(_last_seen()[first:])
        memory = given.put(np.full(4 * stride, 255, np.uint8))
        pages = Pages(_CACHE, format, memory.data_ptr(), stride, start, start + _CUT)
        kernels.attention([x[first:] for x in buffers], pages, places, 0.2, 0)
        given.finish()
    return buffers


def _attend(format: Format, kernels: Kernels, given: CaseInputs) -> Tensor:
    return _forwards(format, kernels, given)[3]


def _backwards(format: Format, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    *saved, sinks, relative = _forwards(format, kernels, given)
    gradient, means = (given.normal(*x.shape) for x in saved[3:])
    outs = [given.normal(*x.shape) for x in (*saved[:3], sinks, relative)]
    buffers = [*saved, gradient, *outs[:3], means, sinks, relative, *outs[3:]]
    segments = Segments([0, _TOKENS], [0], _last_seen())
    kernels.attention_gradient(buffers, _CACHE, format, segments, 0.2, 0, 0)
    given.finish()
    return outs
