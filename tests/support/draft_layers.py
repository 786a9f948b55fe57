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
QWEN_4 = (
    {"model.layers.0.": "mtp.layers.0.", "model.hyper_": "mtp.hyper_"},
    {
        "mtp.pre_fc_norm_embedding": [1],
        "mtp.pre_fc_norm_hidden": ["hc_count"],
        "mtp.fc_embedding": [1, 1],
        "mtp.fc_hidden": [1, 1],
    },
)
DEEPSEEK_4 = (
    {
        "model.layers.0.attn.norm": "mtp.0.attn.kv_norm",
        "model.layers.0.": "mtp.0.",
        "model.norm.": "mtp.0.norm.",
        "model.hc_head.hc_": "mtp.0.hc_head_",
    },
    {"mtp.0.enorm": [1], "mtp.0.hnorm": [1], "mtp.0.e_proj": [1, 1], "mtp.0.h_proj": [1, 1]},
)
GLM_5 = {"model.layers.0.hc_": None} | DEEPSEEK[0], DEEPSEEK[1]
NEMOTRON = (
    {"backbone.layers.": "mtp.layers.", "backbone.norm_f.": "mtp.layers.1.final_layernorm."},
    {"mtp.layers.0.enorm": [1], "mtp.layers.0.hnorm": [1], "mtp.layers.0.eh_proj": [1, 2]},
)
ATTENDING = {"layer_types": ["full_attention"]}
INDEXED = {"layer_types": ["indexed_attention"]}
# With what makes a model's only block one of the layer's kind.
FAMILIES = {
    "deepseek_v3": (DEEPSEEK, {"first_k_dense_replace": 0}),
    "deepseek_v32": (DEEPSEEK, INDEXED | {"mlp_layer_types": ["sparse"]}),
    "deepseek_v4": (DEEPSEEK_4, {"layer_types": ["sliding_attention"], "num_hash_layers": 0}),
    "glm4_moe": (DEEPSEEK, {"first_k_dense_replace": 0}),
    "glm5_next_text": (GLM_5, INDEXED | {"mlp_layer_types": ["sparse"]}),
    "glm_moe_dsa": (DEEPSEEK, INDEXED | {"mlp_layer_types": ["sparse"]}),
    "nemotron_h": (NEMOTRON, {"layer_types": ["full_attention", "moe"], "num_hidden_layers": 2}),
    "qwen3_5_text": (QWEN, ATTENDING),
    "qwen3_5_moe_text": (QWEN, ATTENDING),
    "qwen3_next": (QWEN, ATTENDING),
    "qwen4_text": (QWEN_4, INDEXED),
    "qwen4_exp_text": (QWEN_4, INDEXED | {"ple_layer_ids": []}),
    "qwen4_moe_text": (QWEN_4, INDEXED | {"ple_layer_ids": []}),
}


def one_block(family, **config):
    own = {"num_hidden_layers": 1} | FAMILIES[family][1]
    return tiny.random_model(family, seed=1, **config | own)


def save(folder, family, **config):
    (renamed, others), block, tensors = FAMILIES[family][0], one_block(family, **config), {}
    for name, tensor in load_file(tiny.save(block, folder) / "model.safetensors").items():
        old = next((old for old in renamed if name.startswith(old)), None)
        if new := renamed.get(old):
            tensors[new + name.removeprefix(old)] = tensor
    shutil.rmtree(folder)
    for name, shape in others.items():
        is_gain = len(shape) == 1 and family not in tiny.ZERO_CENTRED
        counts = [getattr(block.config, str(count), count) for count in shape]
        sizes = [count * block.config.hidden_size for count in counts]
        tensors[f"{name}.weight"] = torch.normal(float(is_gain), 0.15, sizes)
    blocks = 4 if family == "nemotron_h" else BLOCKS
    tiny.save(tiny.random_model(family, num_hidden_layers=blocks, **config), folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})
    if family.startswith(("qwen3_5", "qwen4")):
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
        self.family = model.config.model_type
        self.streams = self.family.startswith(("qwen4", "deepseek_v4"))
        self.open_layer(folder)
        for block in self.model.model.layers[-1], self.block:
            block.register_forward_hook(lambda _, given, out: setattr(self, "left", out))

    def open_layer(self, folder):
        config, own = self.model.config, FAMILIES[self.family][1]
        config.num_mtp_layers, config.mtp_layer_types = 1, own.get("layer_types")
        config.mtp_mlp_layer_types = own.get("mlp_layer_types")
        self.model._keys_to_ignore_on_load_unexpected = ["^mtp", AFTER]  # It knows real depths.
        self.layer = MtpModel.from_pretrained(self.model)
        self.block = self.layer.layers[0].mtp_block
        if self.family == "glm_moe_dsa":  # Its block also gives its choice, which trips `MtpLayer`.
            self.block.register_forward_hook(lambda _, given, out: out[0])

    def run_layer(self, hidden, embedded, positions):
        return self.layer.forward_layer(0, hidden, positions, None, inputs_embeds=embedded)

    @torch.no_grad()
    def logits(self, tokens, drafted, embedded=None, positions=None):
        """What follows `tokens`, of which the last are `drafted`."""
        ids, known = torch.tensor([tokens]), len(tokens) - drafted
        positions = torch.arange(len(tokens))[None] if positions is None else positions
        given = {"position_ids": positions[..., : known - 1], "use_cache": False}
        if embedded is None:
            embedded, given["input_ids"] = (
                self.model.get_input_embeddings()(ids),
                ids[:, : known - 1],
            )
        else:
            given["inputs_embeds"] = embedded[:, : known - 1]
        hidden = self.model.model(**given).last_hidden_state
        hidden = self.left if self.streams else hidden
        for end in range(known, len(tokens) + 1):
            last = self.run_layer(hidden, embedded[:, 1:end], positions[..., 1:end])
            hidden = torch.cat([hidden, (self.left if self.streams else last)[:, -1:]], 1)
        return self.model.lm_head(last)[0, -1]


class PlainOracle(Oracle):
    """For layers that `transformers` cannot run: its blocks, wired as other engines wire them."""

    def open_layer(self, folder):
        tensors, self.layer = load_file(folder / "model.safetensors"), one_block(self.family).model
        self.own = [tensors[f"{name}.weight"] for name in FAMILIES[self.family][0][1]]
        self.block = self.layer.layers[0]
        if self.streams:
            self.block.register_forward_pre_hook(lambda _, given: (self.entering, *given[1:]))
        elif self.family == "glm5_next_text":  # Equal streams that never mix are one residual.
            count = self.model.config.hc_mult
            for connection in self.block.attn_hc, self.block.ffn_hc:
                connection.forward = lambda x: (torch.ones(count), torch.eye(count), x[:, :, 0])

    def run_layer(self, hidden, embedded, positions):
        epsilon = getattr(self.model.config, "rms_norm_eps", 1e-5)
        embedded, hidden = (
            torch.rms_norm(x, gain.shape, gain, epsilon)
            for x, gain in zip((embedded, hidden), self.own, strict=False)
        )
        if self.streams:
            self.entering = (embedded @ self.own[2].T)[:, :, None] + hidden @ self.own[3].T
        else:
            embedded = torch.cat([embedded, hidden], -1) @ self.own[2].T
        return self.layer(inputs_embeds=embedded, use_cache=False).last_hidden_state


def oracle_for(folder, family):
    is_known = FAMILIES[family][0] in (DEEPSEEK, QWEN, QWEN_4)
    return (Oracle if is_known else PlainOracle)(folder)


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
