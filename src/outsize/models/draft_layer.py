"""Layers for multi-token prediction (DeepSeek-AI, 2024), which some checkpoints hold.

Such a layer is a block of its model's own family. It takes the model's hidden state at a position,
and the embedding of the next token, and its result goes through the model's head. So it is built
as a model of one block, whose weights are renamed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from outsize.formats.layouts import BF16
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.models import glm5_next
from outsize.models.config import Config
from outsize.models.decoder import layer_count
from outsize.models.families import FAMILIES
from outsize.models.model import MakeWeight, Model, Weights
from outsize.ops.batch import ONE_TOKEN, Batch
from outsize.ops.interface import Ops
from outsize.ops.tracing import Trace
from outsize.system.collecting import without_collecting

_COUNT_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"
_FIRST = "enorm.weight"

# What a checkpoint has for each beginning of a name. N is the number of the model's blocks.
_APPENDED = {
    "model.layers.0.": "model.layers.{N}.",
    "model.norm.": "model.layers.{N}.shared_head.norm.",
    "model.hyper_connection_mixer.": "model.layers.{N}.hyper_connection_mixer.",
    **{f"{name}.": f"model.layers.{{N}}.{name}." for name in ("enorm", "hnorm", "eh_proj")},
    # Nemotron's layer is two blocks, which GGUF holds as one.
    "model.layers.1.mixer.": "model.layers.{N}.mixer.",
    "model.layers.1.norm.": "model.layers.{N}.post_attention_layernorm.",
    "model.norm_f.": "model.layers.{N}.shared_head.norm.",
}
_NEMOTRON = {
    "model.layers.": "mtp.layers.",
    "model.norm_f.": "mtp.layers.1.final_layernorm.",
    **{f"{name}.": f"mtp.layers.0.{name}." for name in ("enorm", "hnorm", "eh_proj")},
}
_QWEN = {
    "model.layers.0.": "mtp.layers.0.",
    "model.norm.": "mtp.norm.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
}
_QWEN_STREAMS = _QWEN | {
    "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
}
_DEEPSEEK_STREAMS = {
    "model.layers.0.": "mtp.0.",
    **{f"model.{name}.": f"mtp.0.{name}." for name in ("norm", "hc_head")},
    **{f"{name}.": f"mtp.0.{name}." for name in ("enorm", "hnorm", "e_proj", "h_proj")},
}


class _Layout(NamedTuple):
    """How a family's checkpoints hold the layer."""

    config: Mapping[str, Any]  # What makes a model of that block alone.
    names: Mapping[str, str] = _APPENDED
    zero_centred: bool = False
    streams: bool = False  # Whether it takes each residual stream, rather than the head's input.
    stream_gains: bool = False  # Whether each of those has its own gains.
    build: Callable[[Config, Weights], Model] | None = None  # If not as the family's blocks are.


_GROUPED = _Layout({"first_k_dense_replace": 0})
_INDEXED = _Layout(
    {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
)
_QWEN_3 = _Layout(
    {"layer_types": ["full_attention"], "mlp_only_layers": [], "decoder_sparse_step": 1},
    _QWEN | {"eh_proj.": "mtp.fc."},
    zero_centred=True,
)
_QWEN_4 = _Layout(
    {"layer_types": ["indexed_attention"], "ple_layer_ids": []},
    _QWEN_STREAMS,
    zero_centred=True,
    streams=True,
    stream_gains=True,
)
_LAYOUTS = {
    "deepseek_v3": _GROUPED,
    "deepseek_v32": _INDEXED,
    "deepseek_v4": _Layout(
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
        _DEEPSEEK_STREAMS,
        streams=True,
    ),
    "glm4_moe": _GROUPED,
    "glm5_next_text": _INDEXED._replace(build=glm5_next.build_with_one_stream),
    "glm_moe_dsa": _INDEXED,
    "nemotron_h": _Layout({"layers_block_type": ["full_attention", "moe"]}, _NEMOTRON),
    **dict.fromkeys(["qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"], _QWEN_3),
    **dict.fromkeys(["qwen4_exp_text", "qwen4_moe_text", "qwen4_text"], _QWEN_4),
}


@dataclass(frozen=True, eq=False)
class DraftLayer(Model):
    """It has no embedding or head among its weights, since it uses its model's."""

    # The first block's input, from the embeddings and from what `state` gives.
    enter: Callable[[Ops, Tensor, Tensor, Batch], Tensor]
    # What it takes of the rows that leave a model's last block, or its own.
    state: Callable[[Model, Ops, Tensor], Tensor]

    def entry(self, model: Model) -> Trace:
        """What one token takes on its way from the model to the first block."""
        hidden = (ops := Trace()).take(1, model.residual_size)
        self.enter(ops, model.embed(ops, ONE_TOKEN), self.state(model, ops, hidden), ONE_TOKEN)
        return ops


def is_promised(config: Config) -> bool:
    return bool(next((config.get(key) for key in _COUNT_KEYS if key in config.values), 0))


def first_name(config: Config, as_gguf: bool) -> str | None:
    """That of a tensor which shows that a checkpoint has the layer, if its family can."""
    return _Renamer(config, as_gguf)(_FIRST) if config.get("model_type") in _LAYOUTS else None


def build_draft_layer(config: Config, make_weight: MakeWeight, as_gguf: bool = False) -> DraftLayer:
    """Of several layers, the first."""
    layout, rename = _LAYOUTS[config.get("model_type")], _Renamer(config, as_gguf)
    own = set[Weight]()

    def make(name: str, shape: tuple[int, ...], role: Role) -> Weight:
        if not (stored := rename(name)):  # The embedding and the head, which only stand in.
            return Weight.lay_out(name, shape, role, BF16, "original")
        own.add(weight := make_weight(stored, shape, role))
        return weight

    values = {**config.values, **layout.config}
    if kinds := config.get("mtp_layer_types"):
        values["layer_types"] = kinds[:1]
    with without_collecting():
        one, weights = Config(values | {"num_hidden_layers": 1}), Weights(make)
        model = (layout.build or FAMILIES[config.get("model_type")])(one, weights)
    projection = _Projection(config, weights, model, layout, bool(rename("eh_proj.")))

    def enter(ops: Ops, embedded: Tensor, state: Tensor, batch: Batch) -> Tensor:
        rows = projection(ops, embedded, state)
        return rows if layout.streams else model.expand(ops, rows, batch)

    def state(of: Model, ops: Ops, rows: Tensor) -> Tensor:
        return rows if layout.streams else of.collapse(ops, rows)

    def renamed(stacks: Mapping[str, Stack]) -> dict[str, Stack]:
        return {rename(name) or name: x for name, x in stacks.items() if x.parts[0] in own}

    parts = {each.name: getattr(model, each.name) for each in fields(model) if each.init}
    parts |= {"weights": [weight for weight in weights.declared if weight in own], "tied": {}}
    parts |= {"stacks": renamed(weights.stacks), "alternatives": renamed(weights.alternatives)}
    parts["head"] = model.collapse
    return DraftLayer(**parts, enter=enter, state=state)


class _Projection:
    """From an embedding and each stream of a hidden state, both normalised, to that stream anew.
    Unless its matrix is `joined`, there is one for each of the two."""

    def __init__(
        self, config: Config, weights: Weights, model: Model, layout: _Layout, joined: bool
    ) -> None:
        self.hidden = hidden = model.hidden_size
        self.streams = model.residual_size // hidden if layout.streams else 1
        epsilon = config.number("rms_norm_eps", config.get("layer_norm_epsilon"))
        shift = float(layout.zero_centred)
        self.enorm = weights.norm("enorm", hidden, epsilon, shift)
        gains = hidden * (self.streams if layout.stream_gains else 1)
        self.hnorm = weights.norm("hnorm", gains, epsilon, shift)
        columns = {"eh_proj": 2 * hidden} if joined else {"e_proj": hidden, "h_proj": hidden}
        self.matrices = [weights.linear(name, hidden, count) for name, count in columns.items()]

    def __call__(self, ops: Ops, embedded: Tensor, state: Tensor) -> Tensor:
        hidden, streams, gain = self.hidden, self.streams, self.hnorm.gain
        x = ops.rms_norm(embedded, self.enorm)
        if gain.shape[0] == hidden:
            state = ops.rms_norm(state, self.hnorm)
        else:
            state = ops.multiply(ops.normalise(state, hidden, self.hnorm.epsilon), gain)
        both = ops.join(ops.repeat(x, streams, hidden) if streams > 1 else x, state, streams)
        both = both.view(-1, 2 * hidden)  # A row for each stream.
        inputs = ops.split(both, hidden, hidden) if self.matrices[1:] else [both]
        parts = [ops.linear(*pair)[0] for pair in zip(inputs, self.matrices, strict=True)]
        return reduce(ops.add, parts).view(-1, streams * hidden)


class _Renamer:
    """Gives a checkpoint's name for a weight of the one block, or None if it is not the layer's.
    GGUF has every family's where DeepSeek V3 has its own."""

    def __init__(self, config: Config, as_gguf: bool) -> None:
        names = _APPENDED if as_gguf else _LAYOUTS[config.get("model_type")].names
        blocks = len(config.get("layers_block_type", ())) or layer_count(config)
        self._names = {own: name.format(N=blocks) for own, name in names.items()}

    def __call__(self, name: str) -> str | None:
        found = (x + name[len(own) :] for own, x in self._names.items() if name.startswith(own))
        return next(found, None)
