"""Takes apart the tensors that llama.cpp's converter joins. No byte is read or moved."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from outsize.checkpoint.safetensors_file import StoredTensor

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.*)")
_STREAM_VECTOR = re.compile(r"(blk\.\d+\.hc_(attn|ffn)|output_hc)_(base|scale)\.weight")
_MOST_QUERIES = 4
_Tensors = dict[str, StoredTensor]
_Config = Mapping[str, Any]


def split_fused(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    """The tensors under their usual names. Raises ValueError for one that cannot be cut so.

    `ffn_gate_up_exps` keeps its name, and becomes a stack of twice as many matrices. The parts of a
    vector have their numbers after its name. What the family has no use for is left out.
    """
    found: _Tensors = {}
    for name, tensor in _OWN.get(config["model_type"], _as_they_are)(tensors, config).items():
        block, _, kind = name.rpartition(".")[0].rpartition(".")
        first, others = _pieces(kind, block, tensors, config)
        if name.endswith("scale"):  # It is for all the pieces.
            found |= {name.replace(kind, own): tensor for own in (first, *others)}
        elif others:
            found |= {name.replace(kind, own): x for own, x in _cut(tensor, first, others)}
        elif _STREAM_VECTOR.fullmatch(name):
            unit = config["hc_mult"] if "base" in name else 1
            rest = {"1": unit, "2": unit * unit} if block else {}
            found |= {f"{name}.{own}": x for own, x in _cut(tensor, "0", rest)}
        else:
            found[name] = _halved(tensor) if kind == "ffn_gate_up_exps" else tensor
    return found


def _pieces(
    kind: str, block: str, tensors: Container[str], config: _Config
) -> tuple[str, dict[str, int]]:
    """The first of a tensor's pieces, and the rows of the others. It has those that they leave."""
    heads = config.get("linear_num_value_heads", 0)
    if kind == "attn_qkv_gate":
        return "attn_qkv", {"attn_gate": heads * config.get("linear_value_head_dim", 0)}
    if kind == "ssm_beta_alpha":
        return "ssm_beta", {"ssm_alpha": heads}
    if kind in ("hc_attn_down_inject", "hc_ffn_down_inject"):
        return kind.removesuffix("_inject"), {kind.replace("_down", ""): config["hc_count"]}
    # Phi-3 and Qwen's recurrent layers multiply by theirs whole.
    if (
        kind != "attn_qkv"
        or config["model_type"] == "phi3"
        or (heads and f"{block}.ssm_a" in tensors)
    ):
        return kind, {}
    return "attn_q", dict.fromkeys(["attn_k", "attn_v"], _kv_rows(block, config))


def _kv_rows(block: str, config: _Config) -> int:
    layer, heads, dim = int(block.removeprefix("blk.")), "num_key_value_heads", "head_dim"
    kind = dict(enumerate(config.get("layer_types", ()))).get(layer)
    if kind == "linear_attention":
        dim = "linear_head_dim"
    elif kind == "hybrid_sliding":
        heads, dim = f"swa_{heads}", "swa_head_dim"
    elif kind == "full_attention" and "global_head_dim" in config:
        heads, dim = "num_global_key_value_heads", "global_head_dim"
    return int(config[heads] * config[dim])


def _as_they_are(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    return dict(tensors)


def _without(tensors: Mapping[str, StoredTensor], unused: Callable[[int, str], bool]) -> _Tensors:
    """`unused` is given the layer and the rest of the name of each tensor in a block."""
    places = ((name, _BLOCK.match(name)) for name in tensors)
    return {name: tensors[name] for name, at in places if not at or not unused(int(at[1]), at[2])}


def _gemma4(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    """Its router's two vectors are named as NVFP4's scales are, and early files have keys and
    values for the layers that share another's."""
    first = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    kept = _without(tensors, lambda n, name: n >= first and name.startswith(("attn_k", "attn_v")))
    vectors = "ffn_gate_inp.scale", "ffn_down_exps.scale"
    return {
        name.replace(".scale", ".gain") if name.endswith(vectors) else name: tensor
        for name, tensor in kept.items()
    }


def _glm(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    """Some files have an indexer even for a layer that shares another's choice."""
    shared = {n for n, kind in enumerate(config["indexer_types"]) if kind == "shared"}
    return _without(tensors, lambda layer, name: layer in shared and name.startswith("indexer"))


def _muse_glimmer(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    """The gains of its heads' norms are constants, which the config has."""
    return _without(tensors, lambda _, name: name.startswith(("attn_q_norm", "attn_k_norm")))


def _inkling(tensors: Mapping[str, StoredTensor], config: _Config) -> _Tensors:
    found, head = dict(tensors), tensors["output.weight"]
    if padding := head.shape[0] - config["unpadded_vocab_size"]:
        found["output.weight"] = dict(_cut(head, "rows", {"padding": padding}))["rows"]
    for name, tensor in tensors.items():
        layer, kind = at.groups() if (at := _BLOCK.match(name)) else (0, "")
        if kind == "attn_rel_bias.weight":  # As one of DeepSeek's heads is.
            found[name] = replace(tensor, shape=(1, *tensor.shape))
        elif kind in ("attn_res_query.weight", "loop_msg_query.weight") and tensor.shape[1:]:
            if (count := found.pop(name).shape[0]) > _MOST_QUERIES:
                raise ValueError(f"{name} has too many rows")
            stem, first = name, 0
            if kind.startswith("loop"):
                stem, first = kind, count * (int(layer) - config["loop_layer_index_start"])
            rest = {str(first + row): 1 for row in range(1, count)}
            found |= {f"{stem}.{own}": x for own, x in _cut(tensor, str(first), rest)}
    return found


def _cut(
    tensor: StoredTensor, first: str, others: Mapping[str, int]
) -> Iterator[tuple[str, StoredTensor]]:
    rows, *columns = tensor.shape
    counts, start = {first: rows - sum(others.values()), **others}, tensor.start
    if min(counts.values()) <= 0 or (tensor.format.scales and not columns):
        raise ValueError(f"{tensor.name} does not suit the file's own keys")
    for name, count in counts.items():
        size = tensor.size // rows * count
        yield name, replace(tensor, shape=(count, *columns), start=start, size=size)
        start += size


def _halved(tensor: StoredTensor) -> StoredTensor:
    if len(tensor.shape) < 2 or tensor.shape[1] % 2:
        raise ValueError(f"{tensor.name} has no halves")
    experts, rows, *columns = tensor.shape
    return replace(tensor, shape=(2 * experts, rows // 2, *columns))


_OWN = {
    "gemma4_text": _gemma4,
    "glm_moe_dsa": _glm,
    "glm5_next_text": _glm,
    "inkling2_loop_text": _inkling,
    "muse_glimmer_text": _muse_glimmer,
}
