"""Tiny models with vision towers, made and saved by `transformers`, and pictures for them."""

from contextlib import closing

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from outsize.checkpoint.hub import find_source
from outsize.checkpoint.vision import find_tower
from outsize.memory.pool import Pool
from outsize.memory.store import Store
from outsize.memory.weight_cache import WeightCache
from outsize.memory.workspace import Workspace
from outsize.models.vision.families import build_processor
from outsize.ops.compute import Compute
from outsize.ops.eager import EagerOps
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel
from support import tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
VOCAB_SIZE = 300
QWEN = "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"
COLOURS = {"image_mean": [0.5, 0.4, 0.45], "image_std": [0.3, 0.5, 0.4]}
ENCODER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# For each kind: the names and texts of its special tokens, and what its template writes.
_TOKENS = {
    "idefics3": {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
        "video_token": "<video>",
    },
    "qwen": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "gemma3": {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
}
_WRITTEN = {
    "idefics3": "<image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
}


def picture(width, height, seed=0):
    """Smooth colours with noise on them, so that a wrong filter or a shift shows."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 200, (3, 4, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + rng.integers(0, 56, (height, width, 3), np.uint8))


def kind_of(family):
    return "qwen" if family in QWEN else "idefics3" if family == "smolvlm" else family


def tokenizer(family):
    kind, result = kind_of(family), tiny.tokenizer()
    result.add_tokens([*_TOKENS[kind].values(), *_ROWS * (kind == "idefics3")], special_tokens=True)
    return type(result)(
        tokenizer_object=result.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=_TOKENS[kind],
        chat_template=TEMPLATE.replace("IMAGE", _WRITTEN[kind]),
    )


def image_processor(family, **settings):
    name, own = {
        "idefics3": (
            "Idefics3",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 24}},
        ),
        "qwen": (
            "Qwen2VL",
            {"size": {"shortest_edge": 256, "longest_edge": 2500}, "patch_size": 4},
        ),
        "gemma3": ("Gemma3", {"size": {"height": 48, "width": 48}, "image_seq_length": 9}),
        "gemma4": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
    }[kind_of(family)]
    colours = {} if family == "gemma4" else COLOURS
    return getattr(transformers, f"{name}ImageProcessorPil")(**colours | own | settings)


def random_vlm(family, vision=None, text=None, seed=0):
    """With `tiny.random_model` for its language model."""
    kind, known = kind_of(family), tokenizer(family)
    ids = {f"{name}_id": known.convert_tokens_to_ids(x) for name, x in _TOKENS[kind].items()}
    own, whole = {
        "idefics3": ({"image_size": 24}, {"image_token_id": ids["image_token_id"]}),
        "qwen": ({"out_hidden_size": 72, "num_position_embeddings": 25}, ids),
        "gemma3": ({"image_size": 48, "vision_use_head": False}, ids | {"mm_tokens_per_image": 9}),
        "gemma4": ({"head_dim": 12, "num_key_value_heads": 1, "position_embedding_size": 210}, ids),
    }[kind]  # fmt: skip
    own |= {"depth": 2, "num_heads": 2} if kind == "qwen" else {}
    name = "llama" if kind == "idefics3" else f"{family}_text"
    text = {"vocab_size": VOCAB_SIZE} | (text or {})
    if kind == "qwen":  # Each of the three axes must turn its columns enough to matter.
        text = {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}} | text
    if family == "gemma4":
        text = {"vocab_size_per_layer_input": VOCAB_SIZE} | text
    language = tiny.random_model(name, seed, **text)
    config = AutoConfig.for_model(
        family,
        text_config=language.config.to_dict(),
        vision_config=ENCODER | own | (vision or {}),
        tie_word_embeddings=False,
        **whole,
    )
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, values in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith(("put_min", "put_max")):
                values.uniform_(0.5, 2).mul_(1 if name.endswith("max") else -1)
            elif isinstance(values, torch.nn.Parameter) or ".std_" in name:
                is_gain = "std_scale" in name or ("norm" in name and name.endswith("weight"))
                values.normal_(is_gain, 0.15)
    model.get_decoder().load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    return model.eval()


def tiny_vlm(folder, family, vision=None, text=None, settings=None, **saving):
    """Saves one with its tokenizer, template and processor's settings, and gives the model."""
    (model := random_vlm(family, vision, text)).save_pretrained(folder, **saving)
    tokenizer(family).save_pretrained(folder)
    image_processor(family, **settings or {}).save_pretrained(folder)
    return model


def model_inputs(family, text, pictures, **settings):
    """What the family's processor gives the model, for a rendered prompt with its own BOS.

    Some processors cannot be made without torchvision, so each is only asked what it writes for
    a picture."""
    kind, known, images = kind_of(family), tokenizer(family), image_processor(family, **settings)
    asked = {"return_row_col_info": True} if kind == "idefics3" else {}
    inputs = dict(images([pictures] if asked else pictures, return_tensors="pt", **asked))
    if kind == "idefics3":
        writer = transformers.Idefics3Processor(images, known, image_seq_len=9)
    elif kind == "gemma3":
        writer = transformers.Gemma3Processor(images, known, image_seq_length=9)
    else:
        writer = object.__new__(
            transformers.Qwen3VLProcessor if kind == "qwen" else transformers.Gemma4Processor
        )
        vars(writer).update(_TOKENS[kind], image_processor=images)
    first, *rest = text.split(writer.image_token)
    assert len(rest) == len(pictures)
    text = first + "".join(writer.replace_image_token(inputs, n) + x for n, x in enumerate(rest))
    inputs["input_ids"] = torch.tensor([known.encode(text, add_special_tokens=False)])
    if kind != "idefics3":
        key = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[key] = (inputs["input_ids"] == known.image_token_id).long()
    unused = "rows", "cols", "num_crops", "num_soft_tokens_per_image"
    return {key: value for key, value in inputs.items() if key not in unused}


def open_tower(model, cache, mmproj=None, **options):
    """Its files, as a `PackedModel`."""
    source = find_tower(find_source(str(model), cache), cache, mmproj and str(mmproj))
    return PackedModel(source, Options.parse(cache_dir=cache, activations="fp32", **options))


def encode(files, image, max_tokens=None):
    """A picture's embeddings, by the least that can run a tower."""
    files.prepare()
    tower, processor, rows = files.model, build_processor(files.config, max_tokens), []
    pool, workspace = Pool(1 << 30), Workspace(1 << 29)
    workspace.resize(1 << 29)
    with closing(WeightCache(tower.pins, files.open_file(), pool, 4)) as weights:
        pool.settle([weights])
        compute, tiles = Compute(files.options.processor.start()), processor.layout(*image.size)[1]
        for tile, patches in zip(tiles, processor.patches(image), strict=True):
            workspace.top, batch = 0, tower.batch(tile)
            ops = EagerOps(compute, Store(weights, workspace, None))
            hidden = tower.expand(ops, torch.from_numpy(patches), batch).clone()
            for block, trace in zip(tower.blocks, tower.trace(tile).blocks, strict=True):
                workspace.top = 0
                hidden = block(ops, hidden, batch).clone()
                assert workspace.top <= trace.peak
            rows.append(tower.head(ops, hidden).clone())
    return torch.cat(rows)


def their_rows(model, inputs):
    """A picture's embeddings, from `model_inputs`."""
    own = {key: x for key, x in inputs.items() if key.startswith(("pixel", "image"))}
    with torch.no_grad():
        return model.model.get_image_features(**own, return_dict=True).pooler_output[0]
