"""Layers for multi-token prediction (DeepSeek-AI, 2024), which some checkpoints hold.

Such a layer is a block of its model's own family. It takes the model's hidden state at a position,
and the embedding of the next token, and its result goes through the model's head. So it is built
as a model of one block, whose weights are renamed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from outsize.formats.layouts import BF16
from outsize.memory.weight import Role, Weight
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
    **{f"{name}.": f"model.layers.{{N}}.{name}." for name in ("enorm", "hnorm", "eh_proj")},
}
_QWEN = {
    "model.layers.0.": "mtp.layers.0.",
    "model.norm.": "mtp.norm.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
}


@dataclass(frozen=True)
class _Layout:
    """How a family's checkpoints hold the layer."""

    config: Mapping[str, Any]  # What makes a model of that one block.
    names: Mapping[str, str] = field(default_factory=lambda: _APPENDED)
    zero_centred: bool = False


_GROUPED = _Layout({"first_k_dense_replace": 0})
_QWEN_3 = _Layout({"layer_types": ["full_attention"]}, _QWEN, zero_centred=True)
_LAYOUTS = {
    "deepseek_v3": _GROUPED,
    "glm4_moe": _GROUPED,
    "qwen3_5_moe_text": _QWEN_3,
    "qwen3_5_text": _QWEN_3,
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
    """Of several layers, the first. GGUF has every family's where DeepSeek has its own."""
    layout, rename = _LAYOUTS[config.get("model_type")], _Renamer(config, as_gguf)
    own = set[Weight]()

    def make(name: str, shape: tuple[int, ...], role: Role) -> Weight:
        if not (stored := rename(name)):  # The embedding and the head, which only stand in.
            return Weight.lay_out(name, shape, role, BF16, "original")
        own.add(weight := make_weight(stored, shape, role))
        return weight

    weights, hidden = Weights(make), config.count("hidden_size")
    epsilon, shift = config.number("rms_norm_eps"), float(layout.zero_centred)
    enorm, hnorm = (weights.norm(name, hidden, epsilon, shift) for name in ("enorm", "hnorm"))
    projection = weights.linear("eh_proj", hidden, 2 * hidden)
    with without_collecting():
        one = Config({**config.values, "num_hidden_layers": 1, **layout.config})
        model = FAMILIES[config.get("model_type")](one, weights)

    def enter(ops: Ops, embedded: Tensor, state: Tensor, batch: Batch) -> Tensor:
        both = ops.join(ops.rms_norm(embedded, enorm), ops.rms_norm(state, hnorm), 1)
        return model.expand(ops, ops.linear(both, projection)[0], batch)

    parts = {each.name: getattr(model, each.name) for each in fields(model) if each.init}
    for kind in "stacks", "alternatives":
        tensors = parts[kind].items()
        parts[kind] = {rename(name) or name: x for name, x in tensors if x.parts[0] in own}
    parts["weights"] = [weight for weight in model.weights if weight in own]
    parts |= {"tied": {}, "head": model.collapse}
    return DraftLayer(**parts, enter=enter, state=lambda of, ops, rows: of.collapse(ops, rows))


class _Renamer:
    """Gives a checkpoint's name for a weight of the one block, or None if it is not the layer's."""

    def __init__(self, config: Config, as_gguf: bool) -> None:
        names = _APPENDED if as_gguf else _LAYOUTS[config.get("model_type")].names
        self._names = {own: name.format(N=layer_count(config)) for own, name in names.items()}

    def __call__(self, name: str) -> str | None:
        found = (x + name[len(own) :] for own, x in self._names.items() if name.startswith(own))
        return next(found, None)
