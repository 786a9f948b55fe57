"""Inkling 2 with a loop: its middle layers run several times, with messages from the last pass.

Layers come in blocks, each of which adds up a state of its own. A row holds the embedding and then
the state of each block so far. It ends with the states that the loop's last pass left.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.models.config import Config, invalid
from outsize.models.decoder import assemble_decoder, layer_choices
from outsize.models.inkling_layer import InklingLayer, residual_queries
from outsize.models.model import Block, Model, Weights
from outsize.models.variant import Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Growth, Norm, Rotary
from outsize.system.sizes import ceil_div

MAX_PASSES = 16


class _States(Residual):
    def __init__(self, weights: Weights, size: Dimensions, own: int, messages: int) -> None:
        super().__init__(weights, size)
        self.own, self.width = own, own + messages
        self.queries = residual_queries(weights, "model.final_input", size.hidden)

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        return ops.pad_columns(embedded, self.width)

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        (mixed,) = ops.attention_residual(ops.columns(hidden, 0, self.own), *self.queries)
        return super().collapse(ops, mixed)


@dataclass(frozen=True)
class _Pass:
    """One pass through a layer."""

    layer: InklingLayer
    state: range  # The columns of its block's state,
    begins: bool  # which it either begins or adds to.
    queries: list[Norm]  # For its messages, if it has any.
    messages: range  # The columns of the states that those come from.
    restarts: bool  # Whether it is the first of a later pass, and so sets those states aside.

    @property
    def caches(self) -> list[KVCache]:
        return self.layer.caches

    def __call__(self, ops: Ops, rows: Tensor, batch: Batch) -> Tensor:
        layer, start, end, messages = self.layer, self.state.start, self.state.stop, []
        if self.queries:
            first = start if self.restarts else self.messages.start
            left = ops.columns(rows, first, len(self.messages))
            rows = ops.replace_columns(rows, self.messages.start, left) if self.restarts else rows
            messages = ops.attention_residual(left, *self.queries)
        own = layer.mix(ops, ops.columns(rows, 0, start if self.begins else end), messages, batch)
        own = own if self.begins else ops.add(ops.columns(rows, start, end - start), own)
        fed = layer.feed(ops, ops.join(ops.columns(rows, 0, start), own, 1), messages, batch)
        return ops.replace_columns(rows, start, ops.add(own, fed))


def build(config: Config, weights: Weights) -> Model:
    count = len(kinds := layer_choices(config, "layer_types", "hybrid", "hybrid_sliding"))
    local = [layer for layer, kind in enumerate(kinds) if kind == "hybrid_sliding"]
    if config.get("local_layer_ids", local) != local:
        raise invalid("local_layer_ids differs from layer_types, whose default is five in six")
    loop = range(*(config.count(f"loop_layer_index_{x}", limit=count) for x in ("start", "end")))
    passes = config.count("loop_num_passes", limit=MAX_PASSES)
    span = config.count("n_layers_per_attn_res_block")
    if not loop or loop.start % span or loop.stop % span:
        raise invalid("the loop must be one or more whole blocks of n_layers_per_attn_res_block")
    rate = config.number("log_scaling_alpha") if config.get("log_scaling_alpha") else 0.0
    log_scale = Rotary((0.0,), growth=Growth(rate, config.count("log_scaling_n_floor")))
    variant = Variant(
        rotaries=[log_scale],
        logit_cap=config.number("final_logit_softcapping"),
        head_rows=config.count("unpadded_vocab_size", limit=config.count("vocab_size")),
    )
    size = Dimensions(Config({**config.values, "tie_word_embeddings": False}), variant)
    hidden, layers = size.hidden, []
    for n, kind in enumerate(kinds):
        with weights.looped(passes if n in loop else 1):
            scale = log_scale if kind == "hybrid" else None
            layers.append(InklingLayer(weights, n, size, scale, n in loop))
    with weights.looped(passes):
        queries = residual_queries(weights, "model.message_input", len(loop), 4, hidden)
    if passes > 1:  # No one router follows the loop's last.
        layers[loop[-1]].moe.following = None
    own, kept = (1 + ceil_div(count, span)) * hidden, len(loop) // span * hidden * (passes > 1)

    def block(n: int, turn: int = 0) -> Block:
        start, first = (1 + n // span) * hidden, 4 * (n - loop.start)
        return _Pass(
            layers[n].again(), range(start, start + hidden), n % span == 0,
            queries[first : first + 4] if turn else [], range(own, own + kept), n == loop.start,
        )  # fmt: skip

    blocks = [block(n) for n in range(loop.stop)]
    blocks += [block(n, turn) for turn in range(1, passes) for n in loop]
    blocks += [block(n) for n in range(loop.stop, count)]
    norm = size.norm(weights, "model.embed_tokens.embed_norm")
    model = assemble_decoder(weights, size, variant, blocks, _States(weights, size, own, kept))
    return replace(model, embed=lambda ops, batch: ops.rms_norm(model.embed(ops, batch), norm))
