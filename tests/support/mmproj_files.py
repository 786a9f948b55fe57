"""`mmproj` files of tiny models, written by the `gguf` library as llama.cpp's converter does."""

import gguf
import numpy as np
import torch

from support import vision
from support.gguf_files import Kind, rounded

PROJECTORS = {
    "idefics3": "idefics3",
    "qwen": "qwen3vl_merger",
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
}
_SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
# The names that the converter looks up, for those of `transformers`.
_RENAMED = {
    "gemma3": [
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("model.multi_modal", "multi_modal"),
        ("_weight", ".weight"),
    ],
    "gemma4": [
        ("model.vision_tower.encoder.", "vision_model.model."),
        (".linear.weight", ".weight"),
        ("embedding_table", "embedding_table.weight"),
    ],
    "qwen": [("model.visual.", "visual.")],
}
_MERGER = {"linear_fc1": "mm.0", "linear_fc2": "mm.2", "norm": "v.post_ln"}


def write(model, path, kind="F32", keys=None, extra=None, swapped=False):
    """`model` gets the rounded values. Early converters had the MLPs' names `swapped`."""
    family, writer = vision.kind_of(model.config.model_type), gguf.GGUFWriter(path, "clip")
    for key, value in (_keys(model.config, family) | (keys or {})).items():
        if value is not None:
            writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value), None)
    for name, tensor in _tensors(model, family):
        is_matrix = tensor.dim() == 2 and "position" not in name
        own = Kind[kind if is_matrix else "F32"]
        if (
            is_matrix
            and (tensor.shape[1] % 32 or name == "mm.input_projection.weight")
            and kind == "Q8_0"
        ):
            own = Kind.F16
        data, values = rounded(tensor.contiguous().numpy(), own)
        if is_matrix:
            tensor.copy_(torch.from_numpy(np.asarray(values)))
        if swapped and ".ffn_" in name:
            name = name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")
        writer.add_tensor(name, data, raw_dtype=own)
    for name in extra or ():
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, family):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    for name, tensor in model.state_dict().items():
        if any(word in name for word in ("language_model", "text_model", "lm_head")):
            continue
        for old, new in _RENAMED.get(family, ()):
            name = name.replace(old, new)
        if name.startswith("visual.merger."):
            yield f"{_MERGER[name.split('.')[2]]}.{name.split('.')[3]}", tensor
        elif name == "visual.patch_embed.proj.weight":
            yield from zip(
                ["v.patch_embd.weight", "v.patch_embd.weight.1"], tensor.unbind(2), strict=True
            )
        elif name.endswith("input_proj.weight"):
            yield "v.patch_embd.weight", tensor.view(len(tensor), 4, 4, 3).permute(0, 3, 1, 2)
        else:
            stored = tensor + 1 if "soft_emb_norm" in name else torch.atleast_1d(tensor)
            yield names.get_name(name, _SUFFIXES), stored


def _keys(config, family):
    own, settings = config.vision_config, vision.image_processor(config.model_type)
    keys = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": getattr(own, "image_size", 224),
        "patch_size": own.patch_size,
        "embedding_length": own.hidden_size,
        "feed_forward_length": own.intermediate_size,
        "block_count": own.num_hidden_layers,
        "attention.head_count": own.num_attention_heads,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": list(settings.image_mean),
        "image_std": list(settings.image_std),
    } | {
        "idefics3": {"projector.scale_factor": 2, "preproc_image_size": 64},
        "qwen": {"spatial_merge_size": 2, "image_min_pixels": 256, "image_max_pixels": 2500},
    }.get(family, {})
    where = "vision.projector_type" if family == "gemma4" else "projector_type"
    return {f"vision.{key}": x for key, x in keys.items()} | {
        where: PROJECTORS[family],
        "use_gelu": True,
    }
