"""A mixture of experts. A GPU chooses them itself, and tells the CPU only if some may be missing.

Grouped rows are the tokens' choices in order of expert. They are held `top_k` to a token, so that
their room depends on the tokens alone.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from outsize._native import GROUP_COLUMNS, ExpertLayer, Routing, expert_row_floats
from outsize.kernels.types import Segments
from outsize.memory.weight import Weight
from outsize.ops import expert_adapters, gpu_experts
from outsize.ops.compute import NULL
from outsize.ops.expert_layers import expert_layer
from outsize.ops.layers import Linear, MoE
from outsize.ops.linear_gradients import add_input_gradient, add_weight_gradients
from outsize.ops.operation import Saves, composite, operation
from outsize.ops.training_store import TrainingStore
from outsize.system.sizes import round_up

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops
    from outsize.ops.tensor_parallel import Held, TensorParallelOps


@composite()
def moe(ops: Ops, x: Tensor, layer: MoE, router_input: Tensor | None = None, /) -> Tensor:
    """The sum of down(swiglu(gate(x), up(x))) over a token's likeliest experts, best first, each
    times its probability. Ties go to the lower index. The router may have an input of its own."""
    routing, weights = choose_experts(ops, either(router_input, x), layer, layer.top_k)
    grouped = ops.permute(x, routing, layer.top_k)
    *gate, up = ops.grouped_linear(grouped, routing, *layer.kinds[:-1])
    inner = ops.swiglu(gate[0], up, layer.gating) if gate else ops.squared_relu(up)
    del gate, up
    (grouped,) = ops.grouped_linear(inner, routing, layer.downs)
    return ops.combine(grouped, routing, weights)


@moe.register_fused
def _(ops: EagerOps, x: Tensor, layer: MoE, router_input: Tensor | None) -> Tensor:
    if (cache := ops.store.experts) is None:
        return moe.decompose(ops, x, layer, router_input)
    logits = router_logits(ops, routed := either(router_input, x), layer)
    if ops.compute.on_gpu and cache.is_whole and not expert_adapters.is_adapted(ops, layer):
        return gpu_experts.run_resident(ops, x, logits, layer)
    routing = layer.routing(layer.top_k)

    def run() -> Tensor:
        weights = ops.route(logits, routing, layer.top_k, layer.per_expert)
        return ops.combine(ops.run_cached_experts(x, layer, routing, routed), routing, weights)

    return ops.with_host(run)


@moe.register_sharded
def _(parallel: TensorParallelOps, x: Held, layer: MoE, router_input: Held | None) -> Tensor:
    x, routed = parallel.whole(x), None if router_input is None else parallel.whole(router_input)
    return parallel.sharding.experts.run_everywhere(parallel.local, x, layer, routed)


@composite()
def add_moe(ops: Ops, residual: Tensor, x: Tensor, layer: MoE, factor: float = 1.0, /) -> Tensor:
    """`add_residual` of moe(x)."""
    return ops.add_residual(residual, ops.moe(x, layer), factor)


@add_moe.register_fused
def _(ops: EagerOps, residual: Tensor, x: Tensor, layer: MoE, factor: float) -> Tensor:
    cache = ops.store.experts
    if not (
        ops.fuses_on_gpu and cache and cache.is_whole and layer.gates[0].weight in cache.numbers
    ):
        return add_moe.decompose(ops, residual, x, layer, factor)
    ops.prepared.pop(residual.data_ptr(), None)
    return gpu_experts.run_resident(ops, x, router_logits(ops, x, layer), layer, residual, factor)


def either(router_input: Tensor | None, x: Tensor) -> Tensor:
    return x if router_input is None else router_input


def router_logits(ops: Ops, x: Tensor, layer: MoE) -> Tensor:
    """Any choices that are given follow them."""
    if not layer.is_hashed:
        return ops.linear(x, layer.router)[0]
    x, chosen = ops.split(x, x.shape[1] - layer.top_k, layer.top_k)
    return ops.join(ops.linear(x, layer.router)[0], chosen, 1)


def choose_experts(ops: Ops, x: Tensor, layer: MoE, top_k: int) -> tuple[Routing, Tensor]:
    """Also gives each choice's weight."""
    logits, routing = router_logits(ops, x, layer), layer.routing(top_k)
    return routing, ops.route(logits, routing, top_k, layer.per_expert)


@operation(saves=Saves.INPUTS_AND_RESULTS)
def route(
    ops: EagerOps, logits: Tensor, routing: Routing, top_k: int, per_expert: Weight | None, /
) -> Tensor:
    """Fills in `routing`, and gives each choice's weight, by the rule of csrc/routing.h."""
    weights, vector = ops.take(logits.shape[0], top_k), ops.address(per_expert)
    if ops.compute.on_gpu:
        gpu_experts.route_for_host(ops, logits, routing, vector, weights)
    else:
        ops.compute.cpu.route(routing, logits.data_ptr(), vector, len(weights), weights.data_ptr())
    return weights


@route.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    logits: SavedTensor,
    routing: Routing,
    top_k: int,
    per_expert: Weight | None,
    weights: SavedTensor,
) -> list[Tensor]:
    ops, compute, given = ctx.ops, ctx.ops.compute, [logits.load(), weights.load(), gradient]
    if scales := None if routing.groups else per_expert:
        row = ctx.take(1, routing.experts)
        ctx.kernels.copy(row.data_ptr(), ops.address(scales), row.nbytes)
        given = [given[0], *map(ops.detach, given[1:]), row]  # Those two are changed in place.
    in_ram = [compute.fetch(x) for x in given]
    scores, chosen, slopes, *others = (x.data_ptr() for x in in_ram)
    if scales:
        write = partial(compute.cpu.unscale_gradient, routing, scores, others[0], chosen, slopes)
        ctx.add_rows(compute.fill(ctx.take(*logits.shape), write), scales, ctx.segments)
    write = partial(compute.cpu.route_gradient, routing, scores, chosen, slopes)
    return [compute.fill(ctx.take(*logits.shape), write)]


@operation(recomputes=True)
def permute(ops: EagerOps, x: Tensor, routing: Routing, top_k: int, /) -> Tensor:
    """The grouped rows of `x`."""
    out, sources = ops.take(len(x), top_k * x.shape[1]), routing.sources
    ops.copy_rows(out, range(len(sources)), x, sources)
    return out


@permute.register_backward
def _(
    ctx: Backward, gradient: Tensor, x: SavedTensor, routing: Routing, top_k: int
) -> list[Tensor]:
    ctx.kernels.combine(gradient, routing, None, out := ctx.take(*x.shape))
    return [out]


@operation(saves=Saves.INPUTS)
def combine(ops: EagerOps, grouped: Tensor, routing: Routing, weights: Tensor, /) -> Tensor:
    """The sum of each token's grouped rows, each times its weight."""
    tokens, top_k = weights.shape
    ops.kernels.combine(
        grouped, routing, weights, out := ops.take(tokens, grouped.shape[1] // top_k)
    )
    return out


@combine.register_backward
def _(
    ctx: Backward, gradient: Tensor, grouped: SavedTensor, routing: Routing, weights: SavedTensor
) -> list[Tensor]:
    inputs = grouped.load(), weights.load()
    outs = [ctx.take(*x.shape) for x in inputs]
    ctx.kernels.combine_gradient([*inputs, gradient, *outs], routing)
    return outs


@operation(saves=Saves.INPUTS_IF_TRAINED)
def grouped_linear(
    ops: EagerOps, x: Tensor, routing: Routing, /, *kinds: Sequence[Linear]
) -> list[Tensor]:
    """For each kind of matrix, each expert's on its own grouped rows."""
    top_k = x.shape[1] // kinds[0][0].weight.shape[1]
    outs = [ops.take(len(x), top_k * kind[0].weight.shape[0]) for kind in kinds]
    store, runs = ops.store, expert_adapters.adapted_tokens(ops, kinds[0])
    room = expert_adapters.room_for_low(ops, x, runs) if runs else x
    if ops.compute.on_gpu:  # For an expert's prepared input, since a dry run visits no expert.
        store.workspace.borrow(len(x), round_up(x.shape[1] // top_k, GROUP_COLUMNS))
    experts: Sequence[int] = routing.used()
    if isinstance(store, TrainingStore):
        experts = store.visit(routing, kinds, [run.factors for run in runs])
    for expert, tokens, (own, *results) in _by_expert(routing, experts, top_k, x, *outs):
        ops.run_matmuls(own, [kind[expert] for kind in kinds], results)
        expert_adapters.add_leased_updates(ops, runs, expert, tokens, own, results, room)
    return outs


@grouped_linear.register_backward
def _(
    ctx: Backward, gradients: list[Tensor], x: SavedTensor, routing: Routing, *kinds: list[Linear]
) -> list[Tensor]:
    out, top_k = ctx.take(*x.shape), x.shape[1] // kinds[0][0].weight.shape[1]
    inputs, runs = x.load() if x.saved else out, expert_adapters.adapted_tokens(ctx.ops, kinds[0])
    rooms = [expert_adapters.room_for_low(ctx.ops, out, runs) for _ in range(2 if runs else 0)]
    experts = ctx.store.visit(routing, kinds, [run.factors for run in runs], backwards=True)
    for expert, tokens, buffers in _by_expert(routing, experts, top_k, inputs, out, *gradients):
        own, result, *slopes = buffers
        segments = Segments([bisect_left(tokens, row) for row in ctx.segments.bounds], ())
        for place, (kind, slope) in enumerate(zip(kinds, slopes, strict=True)):
            add_input_gradient(ctx, kind[expert].weight, slope, result, fresh=place == 0)
            if x.saved:
                add_weight_gradients(ctx, kind[expert], own, slope, segments)
        expert_adapters.add_gradients(ctx, runs, expert, tokens, buffers, segments, rooms)
    return [out]


def _by_expert(
    routing: Routing, experts: Iterable[int], top_k: int, *matrices: Tensor
) -> Iterator[tuple[int, Sequence[int], list[Tensor]]]:
    """Each of those experts, with its tokens in ascending order, and its rows of the matrices."""
    sources = routing.sources
    starts, views = routing.starts, [x.view(-1, x.shape[1] // top_k) for x in matrices]
    for expert in experts:
        own = slice(starts[expert], starts[expert + 1])
        yield expert, sources[own], [x[own] for x in views]


def request_experts(
    ops: EagerOps, x: Tensor, layer: MoE, routing: Routing, skipped: Sequence[int] = ()
) -> None:
    """Starts to bring the chosen experts, and those that the next layer is likely to choose.
    `x` is the router's input."""
    cache = ops.store.experts
    assert cache
    cache.request(native := native_layer(ops, layer), routing, skipped)
    if not cache.is_whole:
        cache.observe(native, routing)
        # The hidden state changes little in a layer, so the next router can predict from it.
        if following := layer.following:
            cache.prefetch(native_layer(ops, following), likely_experts(ops, x, following))


def likely_experts(ops: Ops, x: Tensor, following: MoE) -> Routing:
    """By the input of the router before, which may end in its choices."""
    if x.shape[1] > (columns := following.router.weight.shape[1]):
        x = ops.columns(x, 0, columns)
    return choose_experts(ops, x, following, following.sure_k)[0]


def run_requested(ops: EagerOps, x: Tensor, layer: MoE, routing: Routing) -> Tensor:
    """Runs the experts that were requested, as they arrive."""
    cache = ops.store.experts
    assert cache
    runs = ops.expert_adapters(layer, routing)
    if ops.compute.on_gpu:
        waves = iter(cache.next_wave, [])
        if runs:
            return gpu_experts.run_adapted(ops, x, layer, routing, waves, runs)
        return gpu_experts.run_waves(ops, x, layer, routing, waves)
    out, scratch = room_on_cpu(ops, x, layer)
    addresses = x.data_ptr(), scratch.data_ptr(), out.data_ptr()
    updates = [run.native() for run in runs]
    ops.compute.cpu.run_experts(native_layer(ops, layer), routing, cache, updates, *addresses)
    return out


def room_on_cpu(ops: EagerOps, x: Tensor, layer: MoE) -> list[Tensor]:
    """For the grouped results, and for scratch. A GPU takes no more than this."""
    inner, columns = layer.gates[0].weight.shape
    assert x.shape[1] == columns
    widths = columns, expert_row_floats(inner, columns)
    return [ops.take(x.shape[0], layer.top_k * width) for width in widths]


def native_layer(ops: EagerOps, layer: MoE) -> ExpertLayer:
    """A dry run has no use for one, but finds out whether the experts are alike."""
    return NULL if layer.matrices and ops.is_dry else expert_layer(ops.store, layer)
