"""BERT, RoBERTa and XLM-RoBERTa: encoders, for embeddings and for scores."""

import numpy as np
from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.memory.kv import KVCache
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.decoder import label_count, layer_count
from outsize.models.model import Model, Weights
from outsize.models.vision.patches import look_up
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Heads

_ROBERTA_HEAD = "classifier.dense", "classifier.out_proj"
_ACTIVATIONS = {"gelu": Ops.gelu_erf, "gelu_new": Ops.gelu, "gelu_pytorch_tanh": Ops.gelu}


class BertBlock:
    """A post-norm block. A sequence is read in one step, so all blocks take turns on one cache."""

    def __init__(self, config: Config, weights: Weights, name: str, heads: Heads) -> None:
        width, inner = config.count("hidden_size"), config.count("intermediate_size")
        epsilon, attention = config.number("layer_norm_eps"), f"{name}.attention"
        self.heads, self.caches = heads, [heads.cache]
        self.qkv = [
            weights.linear(f"{attention}.self.{kind}", width, width, bias=True)
            for kind in ("query", "key", "value")
        ]
        self.output = weights.linear(f"{attention}.output.dense", width, width, bias=True)
        self.attention_norm = weights.layer_norm(f"{attention}.output.LayerNorm", width, epsilon)
        self.up = weights.linear(f"{name}.intermediate.dense", inner, width, bias=True)
        self.down = weights.linear(f"{name}.output.dense", width, inner, bias=True)
        self.mlp_norm = weights.layer_norm(f"{name}.output.LayerNorm", width, epsilon)
        self.activation = _ACTIVATIONS[config.get("hidden_act")]

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, hidden, batch))

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(hidden, *self.qkv)
        mixed = ops.attention(q, k, v, self.heads, batch)
        return ops.layer_norm(ops.add_linear(hidden, mixed, self.output), self.attention_norm)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        inner = self.activation(ops, ops.linear(hidden, self.up)[0])
        return ops.layer_norm(ops.add_linear(hidden, inner, self.down), self.mlp_norm)


def build(config: Config, weights: Weights) -> Model:
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    if width % count or width // count > MAX_HEAD_DIM:
        raise invalid(f"the heads must be equal, of at most {MAX_HEAD_DIM} columns")
    if config.get("hidden_act") not in list(_ACTIVATIONS):
        raise invalid(f"hidden_act must be one of {', '.join(_ACTIVATIONS)}")
    if config.flag("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise invalid("only an encoder with absolute positions is supported for this family")
    is_bert, places = config.get("model_type") == "bert", config.count("max_position_embeddings")
    padding = None if is_bert else config.get("pad_token_id", 1)
    if padding is not None and not (type(padding) is int and 0 <= padding < places - 2):
        raise invalid("pad_token_id must be a whole number below max_position_embeddings")
    sizes = {"word": "vocab_size", "position": "max_position_embeddings"}
    words, positions, types = (
        weights.declare(
            f"embeddings.{kind}_embeddings.weight", Role.EMBEDDING, config.count(key), width
        )
        for kind, key in (sizes | {"token_type": "type_vocab_size"}).items()
    )
    norm = weights.layer_norm("embeddings.LayerNorm", width, config.number("layer_norm_eps"))
    heads = Heads(KVCache(count, width // count), (width // count) ** -0.5)
    blocks = [
        BertBlock(config, weights, f"encoder.layer.{layer}", heads)
        for layer in range(layer_count(config))
    ]
    if labels := label_count(config):
        names = ("pooler.dense", "classifier") if is_bert else _ROBERTA_HEAD
        pooler = weights.linear(names[0], width, width, bias=True)
        classifier = weights.linear(names[1], labels, width, bias=True, role=Role.HEAD)

    def expand(ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        second = batch.in_second_text * (types.shape[0] > 1)
        embedded = ops.add(embedded, look_up(ops, types, second))
        embedded = ops.add(embedded, look_up(ops, positions, _positions(batch, padding)))
        return ops.layer_norm(embedded, norm)

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        if not labels:
            return hidden
        return ops.linear(ops.tanh(ops.linear(hidden, pooler)[0]), classifier)[0]

    return Model(
        embed=lambda ops, batch: ops.embed(words, batch),
        blocks=blocks,
        head=head,
        weights=weights.declared,
        tied={},
        hidden_size=width,
        vocab_size=words.shape[0],
        context=places if padding is None else places - padding - 1,
        stacks=weights.stacks,
        moe_layers=(),
        alternatives={},
        residual_size=width,
        expand=expand,
        collapse=lambda ops, hidden: hidden,
        unembed=head,
        generates=False,
        bidirectional=True,
    )


def _positions(batch: Batch, padding: int | None) -> np.ndarray:
    """RoBERTa counts from after its padding token's id, and does not count that token."""
    if padding is None:
        return batch.positions
    counted = [np.asarray(segment.token_ids) != padding for segment in batch.segments]
    return np.concatenate([each.cumsum() * each + padding for each in counted])
