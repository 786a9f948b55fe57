"""A GGUF file's tensors, and where each of a model's weights lies in them."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from outsize.checkpoint.gguf.file import GgufHeader, row_bytes
from outsize.checkpoint.gguf.joined import JoinedGgufPart
from outsize.checkpoint.gguf.names import following, locate
from outsize.checkpoint.gguf.part import TRANSPOSED, GgufPart, is_paired, paired_order
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.memory.weight import Role, Weight
from outsize.models.config import Config
from outsize.models.model import Model

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# These call the norm before the MLP `post_attention_norm`, or have another of that name.
_POST_NORMED = (
    *("gemma3", "gemma4", "glm4moe", "gpt-oss", "muse-glimmer"),
    *("qwen35", "qwen35moe", "qwen3next"),
)
_NOT_BY_HEAD = "norm.weight", "out_proj.weight"  # Of a recurrent layer's rows.
_SHARD, _PART = re.compile(r"shard_\d+"), re.compile(r"\.\d+$")


class Placement(NamedTuple):
    """A weight in a tensor. Its row `r` is the tensor's row `first + order[r]`, as a `GgufPart`
    has it, or lies in another tensor if that order is negative. A vector's rows are its values."""

    weight: Weight
    first: int = 0
    order: np.ndarray | None = None
    columns: np.ndarray | None = None  # The weight's column for each of the tensor's.

    @property
    def rows(self) -> int:
        """How many of the weight's it takes."""
        return self.weight.shape[0] if self.order is None else int((self.order >= 0).sum())


@dataclass
class Tensor:
    """One of the file's. It can be made from its `placements`, or copied if it is `stored`."""

    shape: tuple[int, ...]
    placements: list[Placement] = field(default_factory=list)
    stored: StoredTensor | None = None
    scales: Sequence[str] = ()  # The tensors that scale the stored one, and go with its bytes.
    adapted: bool = False  # Whether the adapter changes it.


Layout = dict[str, Tensor]


def lay_out_model(model: Model, config: Config, architecture: str, family: str) -> Layout:
    """As llama.cpp's converter would, with no tensors fused. `family` is what the file reads as."""
    layers = range(len(model.blocks) * (architecture in _POST_NORMED))
    present = {f"blk.{layer}.post_attention_norm.weight" for layer in layers}
    found: dict[str, list[Placement]] = {}
    for weight in model.weights:
        columns = _column_order(weight, config)
        for name, order in _row_orders(weight, _name(weight, present), config, family).items():
            earlier = found.setdefault(name, [])  # Experts and parts follow one another.
            first = earlier[-1].first + earlier[-1].rows if earlier else 0
            earlier.append(Placement(weight, first, order, columns))
    return {name: Tensor(_shape(own, model, config), own) for name, own in found.items()}


def lay_out_file(
    source: GgufSource, header: GgufHeader, model: Model, adapted: Container[str]
) -> tuple[Layout, bool]:
    """The source's own tensors. Only matrices get placements, since vectors are always copied.

    Also says whether Qwen's key heads had to be repeated, as `qwen3_5` has them once it is read.
    An adapter changes each copy in its own way, so they cannot be folded back into one.
    """
    layout = {name: Tensor(stored.shape, stored=stored) for name, stored in header.tensors.items()}
    found = source.parts(list(model.weights))
    parts = [x for x in found if isinstance(x, GgufPart) and not isinstance(x, JoinedGgufPart)]
    repeats = any(part.weight.name in adapted and _repeats_rows(part) for part in parts)
    for part in parts:
        weight, name = part.weight, part.tensor.name
        scales = [each.name for each in part.tensors[1:]]
        if repeats and (_repeats_rows(part) or "attn_qkv_gate" in name):
            own = None if _repeats_rows(part) else part.tensor
            shape = weight.parameters // part.tensor.shape[-1], part.tensor.shape[-1]
            layout.pop(name, None)
            layout[_name(weight, ())] = Tensor(shape, [Placement(weight)], own, scales)
        elif weight.role is not Role.VECTOR:
            whole = header.tensors[name]  # The part's may be a piece of it.
            skipped = (part.tensor.start - whole.start) // row_bytes(whole.format, whole.shape[-1])
            layout[name].placements.append(Placement(weight, skipped + part.first, part.order))
            layout[name].scales = scales
    return layout, repeats


def mark_adapted(layout: Layout, adapted: Container[str]) -> None:
    """An adapter on a head that is tied leaves the embedding alone, so the head gets a tensor."""
    (table,) = layout[EMBEDDING].placements
    if table.weight.name in adapted:
        layout[HEAD] = Tensor(table.weight.shape, [table])
    for name, tensor in layout.items():
        names = (each.weight.name for each in tensor.placements)
        tensor.adapted = name != EMBEDDING and any(each in adapted for each in names)


def _repeats_rows(part: GgufPart) -> bool:
    return part.order is not None and len(part.order) > part.order.max() + 1


def _name(weight: Weight, present: Container[str]) -> str:
    """That of its whole tensor, which `split_fused` may cut or rename."""
    name = locate(_SHARD.sub("shard_0", weight.name), present)[0]
    return _PART.sub("", name).replace(".gain", ".scale")


def _shape(placements: Sequence[Placement], model: Model, config: Config) -> tuple[int, ...]:
    weight, rows = placements[0].weight, sum(each.rows for each in placements)
    name, stack = weight.name, model.stacks.get(weight.name)
    if ".experts." in name:
        return len(placements), *weight.shape
    if ".kv_b_proj." in name:
        heads, rank = config.count("num_attention_heads"), weight.shape[1]
        each = rows // heads
        return (heads, rank, each) if name.endswith(TRANSPOSED) else (heads, each, rank)
    if weight.role is not Role.VECTOR:
        return rows, weight.shape[1]
    if stack and name.endswith("conv1d.weight"):
        taps = stack.shape[-1]
        return (1, rows // taps, 1, taps) if ".self_attn." in name else (rows // taps, taps)
    if name.endswith(("mixer.A_log", "mixer.D")):
        return rows, 1
    if name.endswith("mixer.norm.weight"):
        return config.count("n_groups"), rows // config.count("n_groups")
    return stack.shape if stack else (rows,)


def _row_orders(
    weight: Weight, name: str, config: Config, family: str
) -> dict[str, np.ndarray | None]:
    """The tensors that hold a weight, each with its `Placement.order`."""
    rows, numbers = weight.shape[0], np.arange(weight.shape[0])
    if is_paired(weight.name, family):
        usual = config.count("hidden_size") // config.count("num_attention_heads")
        return {name: paired_order(rows, config.count("head_dim", usual))}
    if others := following(name):  # A convolution's thirds, or an indexer's queries and key.
        last = rows // 3 if weight.role is Role.VECTOR else config.count("indexer_head_dim")
        pieces = np.split(numbers, range(rows - len(others) * last, rows, last))
        return {x: _order_of(own, rows) for x, own in zip([name, *others], pieces, strict=True)}
    if name.endswith("ssm_in.weight") and family == "qwen3_next":
        keys, by_head = config.count("linear_key_head_dim"), config.count("linear_num_key_heads")
        qk, vz = np.split(numbers.reshape(by_head, -1), [2 * keys], 1)
        *qkv, z = (x.ravel() for pair in (qk, vz) for x in np.split(pair, 2, 1))
        taken = {"attn_qkv": np.concatenate(qkv), "attn_gate": z}
        return {name.replace("ssm_in", x): _order_of(own, rows) for x, own in taken.items()}
    if _has_tiled_heads(weight, config) and not weight.name.endswith(_NOT_BY_HEAD):
        heads, taps = config.count("linear_num_value_heads"), config.count("linear_conv_kernel_dim")
        values = heads * config.count("linear_value_head_dim")
        tiled = min(rows, values * (taps if "conv1d" in name else 1))  # Queries and keys stay.
        kept = rows - tiled
        return {name: np.concatenate([numbers[:kept], kept + _tiled_order(tiled, config)])}
    return {name: None}


def _column_order(weight: Weight, config: Config) -> np.ndarray | None:
    if _has_tiled_heads(weight, config) and weight.name.endswith("out_proj.weight"):
        return np.argsort(_tiled_order(weight.shape[1], config))
    return None


def _has_tiled_heads(weight: Weight, config: Config) -> bool:
    return ".linear_attn." in weight.name and config.get("model_type") != "qwen3_next"


def _tiled_order(rows: int, config: Config) -> np.ndarray:
    """A checkpoint has each key head's value heads together. In a file the key heads take turns."""
    keys, values = (config.count(f"linear_num_{x}_heads") for x in ("key", "value"))
    return np.arange(rows).reshape(values // keys, keys, -1).transpose(1, 0, 2).ravel()


def _order_of(taken: np.ndarray, rows: int) -> np.ndarray:
    """That of a tensor which is made of those rows, of a weight's so many."""
    order = np.full(rows, -1)
    order[taken] = np.arange(len(taken))
    return order
