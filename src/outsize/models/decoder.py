"""The pre-norm transformer that the families share, under Hugging Face's tensor names."""

from collections.abc import Callable

from torch import Tensor

from outsize.kernels.types import Gating
from outsize.memory.weight import Role
from outsize.models.attention import Attention
from outsize.models.config import Config, invalid
from outsize.models.model import Block, Model, Weights
from outsize.models.sparse import SparseMlp
from outsize.models.variant import Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import GELU, SILU, Linear

BuildBlock = Callable[[Weights, int, Dimensions, Variant], Block]


class GatedMlp:
    """The usual MLP: down(swiglu(gate(x), up(x)))."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        hidden: int,
        inner: int,
        bias: bool = False,
        gating: Gating = SILU,
    ) -> None:
        self.gating = gating
        self.gate = weights.linear(f"{name}.gate_proj", inner, hidden, bias)
        self.up = weights.linear(f"{name}.up_proj", inner, hidden, bias)
        self.down = weights.linear(f"{name}.down_proj", hidden, inner, bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(self.inner(ops, x), self.down)[0]

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.gated_linear(x, self.gate, self.up, self.gating)


class DecoderBlock:
    """A pre-norm block: attention or another mixer, and then an MLP."""

    mlp_norm_name = "post_attention_layernorm"

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        name = f"model.layers.{layer}"
        self.mixer_norm = size.norm(weights, f"{name}.input_layernorm")
        build = variant.mixer or (lambda layer: Attention(weights, layer, size, variant))
        self.mixer = build(layer)
        self.mlp_norm = size.norm(weights, f"{name}.{self.mlp_norm_name}")
        self.mlp = variant.mlp(layer) or GatedMlp(
            weights, f"{name}.mlp", size.hidden, size.config.count("intermediate_size"),
            variant.mlp_bias, GELU if variant.gelu else SILU,
        )  # fmt: skip
        self.residual_scale = variant.residual_scale
        self.caches = self.mixer.caches

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, hidden, batch))

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer(ops, ops.rms_norm(hidden, self.mixer_norm), batch)
        return ops.add_linear(hidden, mixed, self.mixer.output, self.residual_scale)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        mlp, scale = self.mlp, self.residual_scale
        if isinstance(mlp, GatedMlp):
            inner = mlp.inner(ops, ops.rms_norm(hidden, self.mlp_norm))
            return ops.add_linear(hidden, inner, mlp.down, scale)
        x = ops.rms_norm(hidden, self.mlp_norm)
        if isinstance(mlp, SparseMlp):
            return ops.add_moe(hidden, x, mlp.moe, scale)
        return ops.add_residual(hidden, mlp(ops, x), scale)


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", limit=4096)


def generates(config: Config) -> bool:
    names = config.get("architectures") or ["ForCausalLM"]
    return any(str(name).endswith("ForCausalLM") for name in names)


def label_count(config: Config) -> int:
    """Of a classifier of sequences. Any other model has none."""
    names = config.get("architectures", ())
    if not any(str(name).endswith("ForSequenceClassification") for name in names):
        return 0
    if (count := len(config.get("id2label", ()))) != 1:
        raise invalid(f"it classifies into {count} labels, and only a reranker's one is supported")
    return count


def layer_choices(config: Config, key: str, *known: str) -> list[str]:
    """A list that has one of the `known` names for each layer, and may go on for draft layers."""
    kinds, count = config.get(key), layer_count(config)
    if not isinstance(kinds, list) or len(kinds) < count or any(x not in known for x in kinds):
        raise invalid(f"{key} must name {' or '.join(known)} for each layer")
    return kinds[:count]


def layer_kinds(config: Config, other: str) -> list[str]:
    """Its `layer_types`, each of which is full attention or the `other`."""
    if config.get("layer_types") is None:
        return ["full_attention"] * layer_count(config)
    return layer_choices(config, "layer_types", "full_attention", other)


def declared_windows(config: Config) -> list[int | None]:
    """Each layer's window, for families whose config lists `layer_types`."""
    kinds = layer_kinds(config, "sliding_attention")
    return [None if kind == "full_attention" else config.count("sliding_window") for kind in kinds]


def shared_window(config: Config) -> list[int | None]:
    """The same, for families in which one `sliding_window` may cover every layer."""
    if config.get("layer_types") or config.get("sliding_window") is None:
        return declared_windows(config)
    return [config.count("sliding_window")] * layer_count(config)


def build_decoder(
    config: Config, weights: Weights, variant: Variant, block: BuildBlock = DecoderBlock
) -> Model:
    size = Dimensions(config, variant)
    blocks = [block(weights, layer, size, variant) for layer in range(layer_count(config))]
    return assemble_decoder(weights, size, variant, blocks, variant.residual(weights, size))


def assemble_decoder(
    weights: Weights, size: Dimensions, variant: Variant, blocks: list[Block], residual: Residual
) -> Model:
    """Puts an embedding before the blocks, and a head after them."""
    config, vocab_size = size.config, size.config.count("vocab_size")
    table_name, head_name = f"{variant.table_name}.weight", "lm_head.weight"
    tied = config.flag("tie_word_embeddings") and generates(config)
    table = weights.declare(
        table_name, Role.HEAD if tied else Role.EMBEDDING, vocab_size, size.hidden
    )
    vocab_size = variant.head_rows or vocab_size
    output = Linear(table) if tied else None
    if labels := label_count(config):
        output = weights.linear("score", labels, size.hidden, role=Role.HEAD)
    elif generates(config) and not tied:
        output = Linear(weights.declare(head_name, Role.HEAD, vocab_size, size.hidden))

    def embed(ops: Ops, batch: Batch) -> Tensor:
        return _scaled(ops, ops.embed(table, batch), variant.embedding_scale)

    def unembed(ops: Ops, x: Tensor) -> Tensor:
        if not output or labels:
            return ops.linear(x, output)[0] if output else x
        logits = _scaled(ops, ops.linear(x, output)[0], variant.logit_scale)
        return ops.softcap(logits, variant.logit_cap) if variant.logit_cap else logits

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        return unembed(ops, residual.collapse(ops, hidden))

    return Model(
        embed,
        blocks,
        head,
        weights.declared,
        {head_name: table_name} if tied else {},
        size.hidden,
        vocab_size,
        config.count("max_position_embeddings"),
        weights.stacks,
        weights.moe_layers,
        weights.alternatives,
        residual.width,
        residual.expand,
        residual.collapse,
        unembed,
        frozen=weights.frozen,
        generates=generates(config),
    )


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
