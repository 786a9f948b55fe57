"""Problems of any shape, for the kernels whose compiled code depends on a model's shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS, Routing
from outsize.formats.layouts import Format
from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import (
    VALUE_BLOCK,
    Choices,
    ElementwiseFunction,
    Epilogue,
    ExpertTable,
    Grouping,
    Pages,
    Places,
    Prepared,
    Turning,
    many_rows,
    tile_count,
)
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div, round_up


@dataclass(frozen=True)
class Problem(ABC):
    """The shapes of one call. `also` is the format that its result is prepared for, if any."""

    rounds: ClassVar[bool] = True

    @property
    @abstractmethod
    def kernel(self) -> str: ...

    @abstractmethod
    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]: ...

    def case(self, label: str = "") -> Case:
        label = label or " ".join(_describe(x) for x in vars(self).values() if x is not None)
        return Case(self.kernel, label, self.run, self.rounds)


class Call(NamedTuple):
    """A kernel with its arguments, ready to be made again and again."""

    make: Callable[[], None]
    outs: list[Tensor]
    also: Prepared | None = None


@dataclass(frozen=True)
class TiledProblem(Problem):
    """One whose tiles can be tuned."""

    tokens: int

    @abstractmethod
    def set_up(self, kernels: Kernels, given: CaseInputs) -> Call: ...

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        make, (first, *others), also = self.set_up(kernels, given)
        make()
        return given.with_prepared(kernels, first, also) + others


@dataclass(frozen=True)
class MatmulProblem(TiledProblem):
    """With a `function`, two matrices are a gate and what it gates, and one has an epilogue."""

    format: Format
    columns: int
    rows: tuple[int, ...]
    function: ElementwiseFunction | None = None
    prepared: bool = True
    also: Format | None = None
    formats: tuple[Format, ...] | None = None  # Of each matrix, unless all have `format`.

    @property
    def kernel(self) -> str:
        return "gated_matmul" if self.function and len(self.rows) == 2 else "matmul"

    @property
    def weight_bytes(self) -> int:
        return self.format.matrix_bytes(sum(self.rows), self.columns)

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        """More than `many_rows` would show nothing more."""
        rows = tuple(min(each, many_rows(self.tokens) + each % 32) for each in self.rows)
        return TiledProblem.run(replace(self, rows=rows), kernels, given)

    def set_up(self, kernels: Kernels, given: CaseInputs) -> Call:
        inputs = given.inputs(kernels, self.format, self.tokens, self.columns, self.prepared)
        formats = self.formats or [self.format] * len(self.rows)
        matrices = [
            given.large_matrix(*x, self.columns) for x in zip(formats, self.rows, strict=True)
        ]
        if self.function and len(matrices) == 2:
            also = given.room_to_prepare(out := given.normal(self.tokens, self.rows[0]), self.also)
            make = partial(kernels.gated_matmul, *inputs, matrices, self.function, out, also)
            return Call(make, [out], also)
        outs = [given.normal(self.tokens, rows) for rows in self.rows]
        epilogue = self.function and Epilogue(self.function, given.normal(*outs[0].shape))
        pairs = list(zip(matrices, outs, strict=True))
        return Call(partial(kernels.matmul, *inputs, pairs, epilogue), outs)


@dataclass(frozen=True)
class ExpertsProblem(TiledProblem):
    """So many `experts`, with so many `tokens` each, and an empty tile."""

    kernel = "grouped_mlp"
    matrices: tuple[tuple[Format, int, int], ...]
    experts: int
    tile_tokens: int
    function: ElementwiseFunction

    @property
    def weight_bytes(self) -> int:
        return self.experts * sum(format.matrix_bytes(*shape) for format, *shape in self.matrices)

    def set_up(self, kernels: Kernels, given: CaseInputs) -> Call:
        (format, inner, columns), each, size = self.matrices[0], self.tokens, self.tile_tokens
        experts = [[given.large_matrix(*x) for x in self.matrices] for _ in range(self.experts)]
        rows = [[word for x in own for word in (x.bias, *x.slabs)] for own in experts]
        tiles = [(0, 0, 0)] + [
            (self.experts - 1 - number, first, min(first + size, (number + 1) * each))
            for number in range(self.experts)
            for first in range(number * each, (number + 1) * each, size)
        ]
        sources = given.random.integers(tokens := 4 * each, size=self.experts * each, dtype="i")
        grouping = Grouping(given.integers(sources), given.integers(np.array(tiles, "i")), size)
        widths = inner, round_up(inner, GROUP_COLUMNS), columns
        buffers = [given.normal(len(sources), width) for width in widths]
        table = ExpertTable(experts[0], given.integers(np.array(rows, np.int64)))
        arguments = *given.inputs(kernels, format, tokens, columns), grouping, table
        return Call(partial(kernels.grouped_mlp, *arguments, self.function, buffers), buffers[2:])


@dataclass(frozen=True)
class PerHeadProblem(Problem):
    """The second head lies across two slabs."""

    kernel = "per_head"
    format: Format

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        out = given.normal(3 * (160 + 2 * 72))
        narrow, wide = out[: 3 * 160].view(3, -1), out[3 * 160 :].view(3, -1)
        narrow_inputs, wide_inputs = given.normal(3, 160), given.normal(3, 2 * 72)
        for first, rows in (0, 96), (96, 64):
            slab = given.matrix(self.format, rows, 72, rows)._replace(first_row=first)
            kernels.per_head(slab, narrow, wide_inputs, False)
            kernels.per_head(slab, narrow_inputs, wide, True)
        return [out]


@dataclass(frozen=True)
class RouteProblem(Problem):
    """`rule` has the arguments of a Routing."""

    kernel, rounds = "route", False
    rule: tuple[Any, ...]
    tokens: int
    tile_tokens: int

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        rule, shape = Routing(*self.rule), (self.tokens, self.rule[1])
        tiles = tile_count(count := shape[0] * shape[1], rule.experts, self.tile_tokens)
        chosen, places, sources, records = outs = [
            given.integers(np.full(each, -1, np.int32))
            for each in (shape, shape, count, (tiles, 3))
        ]
        grouping, weights = Grouping(sources, records, self.tile_tokens), given.normal(*shape)
        logits = given.normal(self.tokens, rule.experts + rule.hashed * rule.top_k)
        vector = given.vector(rule.experts)
        kernels.route(logits, rule, vector.address, Choices(weights, chosen, places, grouping))
        return [weights, *outs]


@dataclass(frozen=True)
class CombineProblem(Problem):
    """For three tokens."""

    kernel, rounds = "add_combined", False
    top_k: int
    factor: float | None

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        places = given.integers(given.random.permutation(3 * self.top_k).astype(np.int32))
        grouped, weights = given.normal(3, self.top_k * 300), given.normal(3, self.top_k)
        kernels.add_combined(grouped, places, weights, self.factor, out := given.normal(3, 300))
        return [out]


@dataclass(frozen=True)
class NormProblem(Problem):
    """For three runs."""

    width: int
    also: Format | None

    @property
    def kernel(self) -> str:
        return "rms_norm_for_matmul" if self.also else "rms_norm"

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        x, out = given.normal(2, 3, self.width)
        arguments = x, given.vector(self.width), 0.1, out
        if also := given.room_to_prepare(out, self.also):
            kernels.rms_norm_for_matmul(*arguments, also)
        else:
            kernels.rms_norm(*arguments)
        return given.with_prepared(kernels, out, also)


@dataclass(frozen=True)
class ElementwiseProblem(Problem):
    """For three tokens."""

    kernel = "elementwise_for_matmul"
    function: ElementwiseFunction
    columns: int
    also: Format | None

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        x, y, out = given.normal(3, 3, self.columns)
        also = given.room_to_prepare(out, self.also)
        assert also
        kernels.elementwise_for_matmul(self.function, x, y, out, also)
        return given.with_prepared(kernels, out, also)


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """The first tokens of a sequence. One or two are split over programs, and more are not."""

    shape: tuple[int, int, int]  # The KV heads, and the columns of their keys and values.
    format: Format
    group: int
    tokens: int
    half: int  # Of the rotated columns, or 0 for plain `attention`.
    normed: bool
    also: Format | None
    biased: bool = False

    @property
    def kernel(self) -> str:
        return "rotary_attention" if self.half else "attention"

    def run(self, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
        cache = KVCache(*self.shape[:2], narrower_values=self.shape[2])
        tokens, heads = self.tokens, cache.kv_heads * self.group
        parts, count = ceil_div(cache.value_dim, VALUE_BLOCK), ceil_div(tokens, PAGE_TOKENS)
        widths = [n * cache.head_dim for n in (heads, cache.kv_heads)]
        widths += [n * cache.value_dim for n in (cache.kv_heads, heads)] + [2 * heads * parts]
        widths += [heads, 5 * heads] * self.biased
        buffers, stride = [given.normal(tokens, n) for n in widths], cache.page_bytes(self.format)
        memory = given.put(np.full(count * stride, 255, np.uint8))
        positions, table = np.arange(tokens, dtype=np.int32), np.arange(count, dtype=np.int32)
        places = Places.of(positions, 0 * positions, table[::-1].copy(), given.table)
        spare = given.normal(4 * heads * parts * VALUE_BLOCK) if tokens <= 2 else None
        pages = Pages(cache, self.format, memory.data_ptr(), stride, 0, 1 << 30)
        arguments = buffers, pages, places, cache.head_dim**-0.5, 0, spare
        also = given.room_to_prepare(buffers[3], self.also)
        if self.half:
            gains = [given.vector(cache.head_dim) for _ in range(2 * self.normed)]
            angles = given.random.uniform(0, 7, (tokens, self.half)).astype(np.float32)
            turns = given.table(np.concatenate([np.cos(angles), np.sin(angles)], 1))
            turning = Turning(turns, gains, 0.1, given.normal(tokens, widths[0]))
            kernels.rotary_attention(*arguments, turning, also)
        else:
            kernels.attention(*arguments)
        return given.with_prepared(kernels, buffers[3], also)


def _describe(value: object) -> str:
    return value.name if isinstance(value, ElementwiseFunction) else str(value)
