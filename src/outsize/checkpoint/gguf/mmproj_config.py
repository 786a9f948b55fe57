"""A tower's config and its tensors' names, from the header of an `mmproj` file."""

import re
from collections.abc import Mapping
from typing import Any

from outsize.checkpoint.gguf.file import GgufHeader
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.errors import ModelError

# For each of llama.cpp's projectors: the tower, and how its language models' types begin.
PROJECTORS = {
    "gemma3": ("gemma3_tower", ("gemma3",)),
    "gemma4v": ("gemma4_tower", ("gemma4",)),
    "idefics3": ("idefics3_tower", ("llama",)),
    "qwen3vl_merger": ("qwen_tower", ("qwen3_5", "qwen4")),
}
# These are by how a module's name ends.
_IN_A_BLOCK = {
    "ln1": "layer_norm1 norm1 input_layernorm",
    "ln2": "layer_norm2 norm2 pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"{x}_norm" for x in "qk"},
    "attn_qkv": "qkv.q qkv.k qkv.v",
    "attn_out": "out_proj o_proj attn.proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "fc1 linear_fc1 up_proj",
    "ffn_down": "fc2 linear_fc2 down_proj",
}
_OUTSIDE = {
    "v.patch_embd": "patch_embedding input_proj proj.0",
    "v.patch_embd.weight.1": "proj.1",
    "v.position_embd": "position_embedding pos_embed",
    "v.position_embd.weight": "columns rows",
    "v.post_ln": "post_layernorm merger.norm",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "mm.model.fc": "modality_projection.proj",
    "mm.0": "linear_fc1",
    "mm.2": "linear_fc2",
    "mm.soft_emb_norm": "mm_soft_emb_norm",
    "mm.input_projection": "embedding_projection",
    "mm.input_projection.weight": "mm_input_projection_weight",
}
_STACKED = "attn_qkv", "v.position_embd.weight"  # These hold their modules end to end.
_NAME = re.compile(r"(.*?)(?:\.linear)?(\.weight|\.bias|\.(?:in|out)put_m(?:in|ax))?")
_LAYER = re.compile(r"\.(?:layers|blocks)\.(\d+)\.")


def projector_of(header: GgufHeader) -> str:
    """A file that also has an encoder for sound names each one's apart."""
    return str(
        header.values.get("clip.vision.projector_type") or header.values.get("clip.projector_type")
    )


def locate(name: str) -> tuple[str, int, int]:
    """The tensor that holds a weight, which of its equal parts that is, and how many it has."""
    parsed, layer = _NAME.fullmatch(name), _LAYER.search(name)
    assert parsed
    module, suffix = parsed.groups("")
    own, endings, place = next(
        (own, endings, place)
        for own, endings in (_IN_A_BLOCK if layer else _OUTSIDE).items()
        for place, ending in enumerate(endings.split())
        if module.endswith(f".{ending}")
    )
    tensor = (f"v.blk.{layer[1]}." if layer else "") + own + suffix * (".weight" not in own)
    return (tensor, place, len(endings.split())) if own in _STACKED else (tensor, 0, 1)


def with_mlps_in_order(header: GgufHeader) -> dict[str, StoredTensor]:
    """Early converters called the first matrix of an MLP `ffn_down`, and the second `ffn_up`."""
    width = header.values["clip.vision.embedding_length"]
    if header.tensors["v.blk.0.ffn_up.weight"].shape[-1] == width:
        return header.tensors
    other = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."}
    swap = re.compile(r"\.ffn_(up|down)\.")
    return {swap.sub(lambda x: other[x[0]], name): each for name, each in header.tensors.items()}


def make_config(header: GgufHeader, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """What the file does not state is left to the family's defaults."""
    keys = {name.removeprefix("clip.vision."): value for name, value in header.values.items()}
    family, merge = PROJECTORS[projector_of(header)][0], keys.get("projector.scale_factor")
    layers, heads = keys["block_count"], keys["attention.head_count"]
    config = {
        "model_type": family,
        "hidden_size": keys["embedding_length"],
        "intermediate_size": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "patch_size": keys["patch_size"],
        "text_hidden_size": keys["projection_dim"],
        "preprocessor": (settings := {key: keys[key] for key in ("image_mean", "image_std")}),
    }
    if keys.get("clip.use_silu"):
        raise ModelError("A tower with SiLU is not supported.")
    if family == "qwen_tower":
        pixels = {f"{x}_pixels": keys.get(f"image_{x}_pixels") for x in ("min", "max")}
        return config | {
            "depth": layers,
            "num_heads": heads,
            "out_hidden_size": keys["projection_dim"],
            "spatial_merge_size": keys.get("spatial_merge_size"),
            "num_position_embeddings": tensors["v.position_embd.weight"].shape[0],
            "deepstack_visual_indexes": any(keys.get("is_deepstack_layers", ())),
            "frames_apart": True,
            "preprocessor": settings | pixels,
        }
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    if family == "gemma4_tower":
        (head_dim,) = tensors["v.blk.0.attn_q_norm.weight"].shape
        return config | {
            "head_dim": head_dim,
            "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_dim,
            "rms_norm_eps": keys["attention.layer_norm_epsilon"],
            "pooling_kernel_size": merge,
            "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
            "channels_first": True,
        }
    config |= {
        "image_size": keys["image_size"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
    }
    if family == "gemma3_tower":
        side = keys["image_size"] // keys["patch_size"] // (merge or 4)
        return config | {"mm_tokens_per_image": side**2}
    size = (edge := keys.get("preproc_image_size")) and {"longest_edge": edge}
    return config | {"scale_factor": merge, "preprocessor": settings | {"size": size or None}}
