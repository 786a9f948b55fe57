"""The calls that a model makes of a GPU's kernels, found by a dry run of its blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from types import SimpleNamespace
from typing import Any, cast

import torch

from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.gpu import problems
from outsize.gpu.case_inputs import Case
from outsize.gpu.problems import Problem
from outsize.kernels.interface import KERNEL_NAMES
from outsize.kernels.types import (
    EXPERT_TILE_TOKENS,
    TOKEN_CLASSES,
    ConvolutionShape,
    DeltaShape,
    Matrix,
    Prepared,
)
from outsize.memory.store import Run, Store
from outsize.memory.weight import Weight
from outsize.memory.workspace import Workspace
from outsize.models.draft_layer import DraftLayer
from outsize.models.model import Model
from outsize.models.vision.tower import Tile, Tower
from outsize.ops.batch import ONE_TOKEN
from outsize.ops.compute import null_compute
from outsize.ops.eager import EagerOps
from outsize.system.sizes import MIB

# The fewest tokens that take each variant of a matmul.
_TOKENS = [1, *(tokens + 1 for tokens in TOKEN_CLASSES[:-1])]


def model_cases(models: Sequence[Model], kv_format: Format) -> list[Case]:
    """They run each variant of SHAPED_KERNELS that the models may use, under any plan."""
    found = (
        problem
        for model in models
        for streams, fuses in product([False, True], repeat=2)
        for problem in model_problems(model, kv_format, streams, fuses)
    )
    return [problem.case() for problem in dict.fromkeys(found)]


def recurrent_layers(models: Sequence[Model]) -> set[ConvolutionShape | DeltaShape]:
    traces = (trace for model in models for trace in model.sizing.blocks)
    return {each.shape for trace in traces for each in trace.recurrences}


def model_problems(
    model: Model, kv_format: Format, streams: bool = False, fuses: bool = True
) -> list[Problem]:
    """With `streams`, its weights come a slab at a time. Without `fuses`, as under an adapter,
    operations are done one by one."""
    compute, calls = null_compute(on_gpu=True), _Calls()
    compute.kernels = cast(Any, calls)
    ops = EagerOps(compute, store := _store(kv_format, streams))
    ops.fuse_for(model.main_format)
    ops.fuses = fuses
    batch = ONE_TOKEN
    if isinstance(model, Tower):  # A token has several patches, and a matmul embeds them.
        batch = model.batch(Tile(1, 1, model.merge))
        model.expand(ops, ops.take(len(batch), model.hidden_size), batch)
    hidden, top = ops.take(len(batch), model.residual_size), store.workspace.top
    distinct = {
        (*(c.window for c in block.caches), *((w.format, w.shape) for w in trace.weights)): block
        for block, trace in zip(model.blocks, model.sizing.blocks, strict=True)
    }
    for block in distinct.values():
        store.workspace.top = top
        block(ops, hidden, batch)
    model.head(ops, hidden)
    if isinstance(model, DraftLayer):
        model.enter(ops, ops.take(1, model.hidden_size), model.state(model, ops, hidden), ONE_TOKEN)
    return list(dict.fromkeys(calls.problems))


class _Calls:
    """Stands in for kernels. Each method gives the problems that take a call's every variant."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        convert = getattr(type(self), f"_{name}", lambda *_: ())
        return lambda *arguments: self.problems.extend(convert(self, *arguments))

    def _matmul(self, x: Any, prepared: int, pairs: Any, ending: Any = None) -> Iterator[Problem]:
        function = ending and ending.function
        formats, rows = zip(*(_on_device(matrix)[:2] for matrix, _ in pairs), strict=True)
        mixed = formats if len(set(formats)) > 1 else None
        for tokens in _TOKENS:
            yield problems.MatmulProblem(
                tokens, formats[0], x.shape[1], rows, function, bool(prepared), None, mixed
            )

    def _gated_matmul(
        self, x: Any, prepared: int, matrices: Any, function: Any, out: Any, also: Prepared | None
    ) -> Iterator[Problem]:
        format, rows, columns, *_ = _on_device(matrices[0])
        for tokens in _TOKENS:
            yield problems.MatmulProblem(
                tokens, format, columns, (rows, rows), function, True, _format(also)
            )

    def _grouped_mlp(self, *arguments: Any) -> Iterator[Problem]:
        experts, function = arguments[3:5]
        matrices = tuple(_on_device(each)[:3] for each in experts.matrices)
        for size in EXPERT_TILE_TOKENS:
            yield problems.ExpertsProblem(size + 1, matrices, 2, size, function)

    def _per_head(self, slab: Matrix, *_: Any) -> Iterator[Problem]:
        yield problems.PerHeadProblem(_on_device(slab).format)

    def _route(self, logits: Any, rule: Any, *_: Any) -> Iterator[Problem]:
        yield from (problems.RouteProblem(rule.rule, 5, size) for size in (1, 16))
        yield from (problems.CombineProblem(rule.top_k, factor) for factor in (None, 0.7))

    def _rms_norm(
        self, x: Any, gain: Any, epsilon: float, out: Any, also: Prepared | None = None
    ) -> Iterator[Problem]:
        yield problems.NormProblem(gain.size, _format(also))

    _rms_norm_for_matmul = _rms_norm

    def _elementwise_for_matmul(self, function: Any, *arguments: Any) -> Iterator[Problem]:
        yield problems.ElementwiseProblem(function, arguments[2].shape[1], _format(arguments[3]))

    def _attention(self, buffers: Any, pages: Any, *others: Any) -> Iterator[Problem]:
        turning, also = others[4:] or (None, None)
        half, normed = (turning.table.shape[1] // 2, bool(turning.gains)) if turning else (0, False)
        group, cache = buffers[0].shape[1] // buffers[1].shape[1], pages.cache
        shape = cache.kv_heads, cache.head_dim, cache.value_dim
        for tokens in 2, PAGE_TOKENS + 3:
            yield problems.AttentionProblem(
                shape, pages.format, group, tokens, half, normed, _format(also), len(buffers) > 5
            )

    _rotary_attention = _attention


SHAPED_KERNELS = {name for name in KERNEL_NAMES if hasattr(_Calls, f"_{name}")} | {"add_combined"}


def _on_device(matrix: Matrix) -> Matrix:
    return matrix._replace(format=matrix.format.compresses or matrix.format)


def _format(also: Prepared | None) -> Format | None:
    return (also.format.compresses or also.format) if also else None


class _EveryExpert:
    """An expert cache that is whole, and has every table made."""

    is_whole, loads = True, 0

    @property
    def tables(self) -> Any:
        return SimpleNamespace(get=lambda layer: (0, torch.zeros(1, 1)))

    numbers = property(lambda self: self)

    def __contains__(self, gate: Weight) -> bool:
        return True


def _store(kv_format: Format, streams: bool) -> Store:
    def lease(weight: Weight) -> Iterable[Run]:
        if streams:
            return (Run(slab.first_row, slab.rows, [0]) for slab in weight.slabs)
        return [Run(0, weight.shape[0], [0] * len(weight.slabs))]

    zeros, workspace = defaultdict[object, int](int), Workspace(64 * MIB)
    workspace.resize(64 * MIB)  # It is never touched.
    layout = SimpleNamespace(
        format=kv_format, page_bytes=0, offsets=zeros, group_of=zeros, state_offsets=zeros
    )
    weights = SimpleNamespace(
        experts=_EveryExpert(),
        lease=lease,
        lease_out_of_turn=lambda slabs: [0] * len(slabs),
        vector=lambda weight: 0,
    )
    return Store(*cast(Any, [weights, workspace, SimpleNamespace(address=0, layout=layout)]))
