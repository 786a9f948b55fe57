"""Makes tests/fixtures/converted-gguf.tar.xz: tiny models as llama.cpp's own converter writes them,
each with the log-probabilities that `transformers` gave it.

    PYTHONPATH=tests python -m support.converting LLAMA_CPP_FOLDER WORK_FOLDER [ARCHITECTURE...]

Without architectures, it converts all of them and writes the fixture.
"""

import json
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support import draft_layers, tiny
from support.families import GEMMA_EXPERTS, SHARED_KV
from support.quantising import as_deepseek_v4

FIXTURE = Path(__file__).parents[1] / "fixtures" / "converted-gguf.tar.xz"
TOKENS = [(7 * n * n + 3 * n) % 260 for n in range(90)]
KEPT = 8  # The tokens whose log-probabilities are stored.
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
LATENT = {"num_key_value_heads": 4}
NEMOTRON_MOE = {"layer_types": ["linear_attention", "moe", "full_attention"], "moe_latent_size": 16}
# The converter cuts Gemma's embedding to the tokenizer's size, and takes Mamba's heads to be of 64.
GEMMA = {"vocab_size": len(tiny.tokenizer()), "pad_token_id": 261, "tie_word_embeddings": True}
MAMBA = {"mamba_head_dim": 16}
SIGMOID = {"scoring_func": "sigmoid"}


def delta_attention(config):
    """The settings of Kimi Delta Attention, as published configs have them."""
    kinds = enumerate(config.layer_types, 1)
    linear = {
        "head_dim": config.linear_head_dim,
        "num_heads": config.linear_num_heads,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
        "gate_lower_bound": getattr(config, "linear_lower_bound", None),
        "full_attn_layers": [layer for layer, kind in kinds if kind != "linear_attention"],
    }
    dense = config.mlp_layer_types.count("dense")
    return SIGMOID | {
        "linear_attn_config": linear,
        "mla_use_nope": True,
        "first_k_dense_replace": dense,
    }


def deepseek_v4(config):
    return {
        "compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        "num_hash_layers": config.mlp_layer_types.count("hash_moe"),
    }


def inkling(config):
    loop = {
        "core_start": config.loop_layer_index_start,
        "core_end": config.loop_layer_index_end,
        "num_passes": config.loop_num_passes,
        "gate_rank": config.loop_gate_rank,
        "is_varloop": False,
    }
    return {"loop_config": loop}


def nemotron(config):
    """The converter takes any config with `num_experts_per_tok` for one with experts."""
    own = {"hybrid_override_pattern": config.hybrid_override_pattern}
    return own if "moe" in config.layer_types else own | {"num_experts_per_tok": None}


def qwen4(config):
    return {
        "layer_types": [x.replace("indexed", "full") for x in config.layer_types],
        "mtp_num_hidden_layers": 1,
    }


# For each: the family, its settings, and those of a published config that `transformers` lacks.
CASES = {
    "mistral3": ("ministral3", {}, lambda _: {}),
    "minimax-m2": ("minimax_m2", {"rotary_dim": 4}, lambda _: SIGMOID),
    "muse-glimmer": ("muse_glimmer_text", {}, lambda _: {}),
    "deepseek32": ("deepseek_v32", LATENT, lambda _: SIGMOID),
    "glm-dsa": ("glm_moe_dsa", LATENT | {"index_topk_pattern": "FSF"}, lambda _: SIGMOID),
    "deepseek4": ("deepseek_v4", {"moe_intermediate_size": 32}, deepseek_v4),
    "glm5-next": ("glm5_next_text", LATENT | {"linear_num_heads": 4}, delta_attention),
    "kimi-linear": ("kimi_linear", LATENT | {"linear_num_heads": 4}, delta_attention),
    "nemotron_h": (
        "nemotron_h",
        MAMBA | {"layer_types": ["linear_attention", "mlp", "full_attention"]},
        nemotron,
    ),
    "nemotron_h_moe": ("nemotron_h", MAMBA | NEMOTRON_MOE, nemotron),
    "qwen3next": ("qwen3_next", {}, lambda _: {}),
    "qwen4exp": ("qwen4_exp_text", {"partial_rotary_factor": 0.5}, qwen4),
    "gemma4": ("gemma4_text", GEMMA | SHARED_KV, lambda _: {}),
    "gemma4.moe": ("gemma4_text", GEMMA | GEMMA_EXPERTS, lambda _: {}),
    "inkling2_loop": ("inkling2_loop_text", {}, inkling),
}
FUSED = "gemma4", "kimi-linear", "minimax-m2", "qwen3next"
WITH_DRAFTS = ("qwen4exp",)
KEPT_TENSORS = {"qwen4exp": "mtp.fc_", "nemotron_h": ".q_proj"}  # For tests to compare.
CLASSES = {
    "glm5_next_text": "Glm5NextForConditionalGeneration",
    "muse_glimmer_text": "MuseGlimmerForConditionalGeneration",
}


def coarse(tensor):
    """A large one gets only three values, so that the fixture is small."""
    is_matrix = tensor.numel() > 256 and abs(tensor.mean()) < 0.1
    return (tensor * 4).round().clamp(-1, 1) / 4 + 0.0 if is_matrix else tensor


def checkpoint(name, folder):
    family, settings, published = CASES[name]
    model = tiny.random_model(family, **SMALL | settings)
    for parameter in model.parameters():
        parameter.data = coarse(parameter.data)
    tiny.save(model, folder)
    changes = published(model.config)
    changes |= {"architectures": [CLASSES.get(family, type(model).__name__)]}
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if changes.get(key, key) is not None}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(path := folder / "model.safetensors")
    if name in WITH_DRAFTS:
        drafting = draft_layers.save(folder.with_name(f"{name}-draft"), family, **SMALL | settings)
        layer = load_file(drafting / "model.safetensors")
        tensors |= {key: coarse(x) for key, x in layer.items() if key.startswith("mtp.")}
    if word := KEPT_TENSORS.get(name):
        save_file({key: x for key, x in tensors.items() if word in key}, f"{folder}.kept")
    if family == "deepseek_v4":
        tensors = as_deepseek_v4(tensors, fp8=False)[0]
    if family == "kimi_linear":  # `save_pretrained` misnames the dense MLP.
        dense = re.compile(r"block_sparse_moe(?=\.\w+_proj)")
        tensors = {dense.sub("mlp", name): x for name, x in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)[:, :KEPT].numpy()


def convert(folder, path, **options):
    """As convert_hf_to_gguf.py does, but with a tokenizer that it does not know."""
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "llama-bpe"
    kind.no_mtp = kind.supports_mtp_export and folder.name not in WITH_DRAFTS  # As --no-mtp does.
    converter = kind(
        folder, gguf.LlamaFileType.ALL_F32, path, eager=True, hparams=config, **options
    )
    for each in converter, getattr(converter, "impl", converter):
        each.set_vocab = lambda each=each: (
            each._set_vocab_gpt2(),
            each.gguf_writer.add_token_merges(["S T"]),
        )
    converter.write()


def main(llama_cpp, work, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for name in names or CASES:
        np.save(f"{work}/{name}.npy", checkpoint(name, folder := Path(work, name)))
        convert(folder, Path(work, f"{name}.gguf"), fuse_qkv=name in FUSED)
    if not names:
        with tarfile.open(FIXTURE, "w:xz", preset=9) as archive:
            for path in filter(Path.is_file, sorted(Path(work).iterdir())):
                archive.add(path, path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
