"""Tiny checkpoints with a layer for multi-token prediction, and what that layer should give."""

import re
import shutil
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from outsize.engine.drafts import DraftLayerProposer
from support import gguf_files, tiny
from support.driving import edit_json

BLOCKS = 2
AFTER = f"model.layers.{BLOCKS}."
# The real checkpoints' names: for the parts of a model of one block, and for the layer's others,
# with their shapes in hidden sizes.
DEEPSEEK = (
    {"model.layers.0.": AFTER, "model.norm.": f"{AFTER}shared_head.norm."},
    {f"{AFTER}enorm": [1], f"{AFTER}hnorm": [1], f"{AFTER}eh_proj": [1, 2]},
)
QWEN = (
    {"model.layers.0.": "mtp.layers.0.", "model.norm.": "mtp.norm."},
    {
        "mtp.pre_fc_norm_embedding": [1],
        "mtp.pre_fc_norm_hidden": [1],
        "mtp.fc": [1, 2],
    },
)
ATTENDING = {"layer_types": ["full_attention"]}
# With what makes a model's only block one of the layer's kind.
FAMILIES = {
    "deepseek_v3": (DEEPSEEK, {"first_k_dense_replace": 0}),
    "glm4_moe": (DEEPSEEK, {"first_k_dense_replace": 0}),
    "qwen3_5_text": (QWEN, ATTENDING),
    "qwen3_5_moe_text": (QWEN, ATTENDING),
}


def save(folder, family, **config):
    (renamed, others), own = FAMILIES[family]
    block = tiny.random_model(family, seed=1, num_hidden_layers=1, **config | own)
    stored = load_file(tiny.save(block, folder) / "model.safetensors")
    shutil.rmtree(folder)
    tensors = {
        new + name.removeprefix(old): tensor
        for name, tensor in stored.items()
        for old, new in renamed.items()
        if name.startswith(old)
    }
    for name, shape in others.items():
        is_gain = len(shape) == 1 and family not in tiny.ZERO_CENTRED
        sizes = [count * block.config.hidden_size for count in shape]
        tensors[f"{name}.weight"] = torch.normal(float(is_gain), 0.15, sizes)
    tiny.save(tiny.random_model(family, num_hidden_layers=BLOCKS, **config), folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})
    if renamed is QWEN[0]:
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder


def glm_as_gguf(folder, path):
    """Under the names that the `gguf` library gives, with the layer's copy of the embedding."""
    config, tensors = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    tensors[f"{AFTER}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    config.num_hidden_layers, config.num_experts = BLOCKS + 1, config.n_routed_experts
    gguf_files._add_keys(writer := gguf.GGUFWriter(path, "glm4moe"), config)
    writer.add_nextn_predict_layers(1)
    writer.add_key_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim // 2)
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_group_count(config.n_group)
    writer.add_expert_group_used_count(config.topk_group)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    names, stacks = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, BLOCKS + 1),
        defaultdict(list),
    )
    for name in sorted(tensors):
        plain = re.sub(r"experts\.\d\.", "experts.", name).replace(
            "correction_bias", "correction.bias"
        )
        stacks[names.get_name(plain, [".weight", ".bias"])].append(tensors[name])
    for name, stack in stacks.items():
        writer.add_tensor(name, torch.stack(stack).squeeze(0).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Oracle:
    """The model and its layer, as `transformers` reads and runs them."""

    def __init__(self, folder):
        self.model = model = AutoModelForCausalLM.from_pretrained(folder)
        model.config.num_mtp_layers = 1
        model.config.mtp_layer_types = FAMILIES[model.config.model_type][1].get("layer_types")
        model._keys_to_ignore_on_load_unexpected = ["^mtp", AFTER]  # It knows only real depths.
        self.layer = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def logits(self, tokens, drafted, embedded=None):
        """What follows `tokens`, of which the last are `drafted`."""
        ids, known = torch.tensor([tokens]), len(tokens) - drafted
        embedded = self.model.get_input_embeddings()(ids) if embedded is None else embedded
        hidden = self.model.model(inputs_embeds=embedded[:, : known - 1]).last_hidden_state
        for end in range(known, len(tokens) + 1):
            places, given = torch.arange(1, end)[None], embedded[:, 1:end]
            last = self.layer.forward_layer(0, hidden, places, None, inputs_embeds=given)[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        return self.model.lm_head(last)[0, 0]


@contextmanager
def watching():
    """Each row of logits that a layer drafts from: its tokens, how many were drafted, and it."""
    seen, pick = [], DraftLayerProposer._pick

    def noting(proposer, seq, row):
        drafted = len(seq.tokens) - seq.prompt_length - len(seq.output.token_ids)
        seen.append((list(seq.tokens), drafted, row.logits.clone()))
        return pick(proposer, seq, row)

    with mock.patch.object(DraftLayerProposer, "_pick", noting):
        yield seen
