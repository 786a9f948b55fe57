"""Qwen 4, dense or with experts: Qwen3.5's layers, with indexed attention, between several gated
residual streams. Some layers first add what a table has for their n-grams."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from outsize.models.config import Config, invalid
from outsize.models.convolution import build_convolution
from outsize.models.decoder import GatedMlp, build_decoder, layer_choices
from outsize.models.indexed import IndexedAttention
from outsize.models.model import Mixer, Mlp, Model, Weights
from outsize.models.ngrams import build_ngram_table
from outsize.models.qwen3_5 import GatedAttention, gated_variant, sparse_with_shared
from outsize.models.recurrent import DeltaNet
from outsize.models.variant import Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class _StreamNorm:
    """Normalises each stream alone, with gains of its own."""

    def __init__(self, weights: Weights, name: str, size: Dimensions) -> None:
        self.hidden, self.count = size.hidden, size.config.count("hc_count", limit=64)
        self.norm = size.norm(weights, name, self.count * self.hidden)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.multiply(ops.normalise(x, self.hidden, self.norm.epsilon), self.norm.gain)


class _GatedResidual:
    """A layer reads the mean of the streams, gated column by column. If it `writes`, each stream
    gets its result through one more gate."""

    def __init__(self, weights: Weights, name: str, size: Dimensions, writes: bool = True) -> None:
        self.norm = norm = _StreamNorm(weights, f"{name}.hc_norm", size)
        self.count, self.hidden, self.width = norm.count, norm.hidden, norm.count * norm.hidden
        rank = size.config.count("hc_lowrank")
        self.inputs = [weights.linear(f"{name}.input_mix_weight_down", rank, self.width)]
        if writes:
            self.inputs += [weights.linear(f"{name}.block_inject_weight", self.count, self.width)]
        self.up = weights.linear(f"{name}.input_mix_weight_up", self.width, rank)

    def read(self, ops: Ops, streams: Tensor) -> list[Tensor]:
        """The layer's input, and then any gates for `write`."""
        normed, share = self.norm(ops, streams), 1 / self.count
        low, *gates = (ops.scale(x, share) for x in ops.linear(normed, *self.inputs))
        gated = ops.sigmoid_gate(ops.linear(ops.silu(low), self.up)[0], normed)
        return [ops.scale(ops.sum_runs(gated, self.count, self.hidden), share), *gates]

    def write(self, ops: Ops, streams: Tensor, result: Tensor, gates: Tensor) -> Tensor:
        return ops.add(streams, ops.mix_runs(ops.sigmoid(gates), result, self.hidden), 2.0)


class _Streams(Residual):
    """They all begin as the embedding. The head reads them as a layer does, with no other norm."""

    def __init__(self, weights: Weights, size: Dimensions) -> None:
        self.last = _GatedResidual(weights, "model.hyper_connection_mixer", size, writes=False)
        self.width = self.last.width

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        return ops.repeat(embedded, self.last.count, self.last.hidden)

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.last.read(ops, hidden)[0]


class _PerLayerEmbedding:
    """The n-grams' rows give one value, and a key for each stream, which takes the value as far as
    it agrees with that key. A convolution adds the values of earlier n-grams."""

    def __init__(self, weights: Weights, name: str, size: Dimensions, number: int) -> None:
        config, self.hidden = size.config, size.hidden
        self.table = build_ngram_table(config, weights, f"{name}.ple_embedding", number)
        self.norms = [
            _StreamNorm(weights, f"{name}.norm_{x}", size) for x in ("key", "query", "conv")
        ]
        width, taps = self.norms[0].count * self.hidden, config.count("ple_conv_kernel_size")
        self.inputs = [
            weights.linear(f"{name}.{x}_proj", rows, self.table.width)
            for x, rows in {"key": width, "value": self.hidden}.items()
        ]
        self.convolution = build_convolution(
            weights, f"{name}.conv1d", width, taps, silu=True, dilation=config.count("ngram_size")
        )

    def __call__(self, ops: Ops, streams: Tensor, batch: Batch) -> Tensor:
        key_norm, query_norm, last_norm = self.norms
        keys, value = ops.linear(ops.look_up(self.table, batch), *self.inputs)
        products = ops.multiply(key_norm(ops, keys), query_norm(ops, streams))
        scores = ops.scale(ops.sum_runs(products, self.hidden, 1), 1 / math.sqrt(self.hidden))
        taken = ops.mix_runs(ops.sigmoid(ops.signed_sqrt(scores)), value, self.hidden)
        spread = ops.convolve(last_norm(ops, taken), self.convolution, batch)
        return ops.add(streams, ops.add(taken, spread))


class _Block:
    def __init__(
        self, tables: list[int], weights: Weights, layer: int, size: Dimensions, variant: Variant
    ) -> None:
        name, self.ple = f"model.layers.{layer}", None
        if layer in tables:
            self.ple = _PerLayerEmbedding(weights, f"{name}.ple", size, tables.index(layer))
        self.around_mixer = _GatedResidual(weights, f"{name}.attn_hyper_connection", size)
        self.mixer = _mixer(weights, layer, size, variant)
        self.around_mlp = _GatedResidual(weights, f"{name}.mlp_hyper_connection", size)
        self.mlp = _mlp(size.config, weights, f"{name}.mlp")
        self.caches = [*([self.ple.convolution.cache] if self.ple else []), *self.mixer.caches]

    def __call__(self, ops: Ops, streams: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, streams, batch))

    def mix(self, ops: Ops, streams: Tensor, batch: Batch) -> Tensor:
        streams = self.ple(ops, streams, batch) if self.ple else streams
        x, gates = self.around_mixer.read(ops, streams)
        (mixed,) = ops.linear(self.mixer(ops, x, batch), self.mixer.output)
        return self.around_mixer.write(ops, streams, mixed, gates)

    def feed(self, ops: Ops, streams: Tensor) -> Tensor:
        x, gates = self.around_mlp.read(ops, streams)
        return self.around_mlp.write(ops, streams, self.mlp(ops, x), gates)


def build(config: Config, weights: Weights) -> Model:
    count = len(layer_choices(config, "layer_types", "linear_attention", "indexed_attention"))
    numbers = [] if _is_dense(config) else config.get("ple_layer_ids", [])  # They count from 1.
    if any(type(n) is not int or not 1 <= n <= count for n in numbers):
        raise invalid(f"ple_layer_ids must be from 1 to {count}")
    block = partial(_Block, [n - 1 for n in numbers])
    return build_decoder(config, weights, replace(gated_variant(config), residual=_Streams), block)


def _mixer(weights: Weights, layer: int, size: Dimensions, variant: Variant) -> Mixer:
    config, name = size.config, f"model.layers.{layer}"
    if config.get("layer_types")[layer] == "linear_attention":
        return DeltaNet(config, weights, f"{name}.linear_attn")
    if config.get("indexer_budget") is None:
        return GatedAttention(weights, layer, size, variant)
    return IndexedAttention(config, weights, f"{name}.self_attn")


def _mlp(config: Config, weights: Weights, name: str) -> Mlp:
    if _is_dense(config):
        hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
        return GatedMlp(weights, name, hidden, inner)
    return sparse_with_shared(config, weights, name, config.flag("norm_topk_prob", True))


def _is_dense(config: Config) -> bool:
    return bool(config.get("model_type") == "qwen4_text")
