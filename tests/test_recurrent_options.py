"""The options of the families with recurrent layers that the general tests cannot cover."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.driving import prompt_logprobs

from outsize import LLM
from outsize.errors import ModelError
from outsize.formats.layouts import BF16
from outsize.memory.weight import Weight
from outsize.models.families import build_model, read_config

TOKENS = torch.randint(tiny.VOCAB_SIZE, [40], generator=torch.Generator().manual_seed(0))


def oracle(model):
    with torch.no_grad():
        return model(TOKENS[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def assert_matches(model, folder):
    with LLM(folder, kv_cache="f32") as llm:
        found = prompt_logprobs(llm, TOKENS.tolist(), tiny.VOCAB_SIZE)
    torch.testing.assert_close(found, oracle(model), rtol=0, atol=3e-4)


def rewrite_config(folder, dropped, **added):
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(config | added))


def test_time_steps_are_clamped(save):
    """`transformers` does that only to a prompt's, so its generation is no oracle."""
    model = tiny.random_model("nemotron_h", time_step_limit=[0.4, 1.1])
    assert (oracle(model) - oracle(tiny.random_model("nemotron_h"))).abs().max() > 0.05
    assert_matches(model, save(model))


def test_a_model_needs_no_attention(save):
    model = tiny.random_model("nemotron_h", layer_types=["mlp", "linear_attention"])
    assert_matches(model, save(model))


def test_nvidias_own_keys_are_read(save):
    folder = save(model := tiny.random_model("nemotron_h"))
    keys = {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.0, float("inf")]}
    rewrite_config(folder, ["layers_block_type"], num_hidden_layers=4, **keys)
    assert_matches(model, folder)


def test_moonshots_own_keys_are_read(save):
    folder = save(model := tiny.random_model("kimi_linear"))
    layers = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 3, "head_dim": 20}
    dropped = ["layer_types", "mlp_layer_types", *tiny.KIMI_DELTA]
    rewrite_config(folder, dropped, linear_attn_config=layers, mla_use_nope=True)
    assert_matches(model, folder)


def test_qwen3_nexts_projections_may_be_split_as_in_gguf(save):
    folder = save(model := tiny.random_model("qwen3_next"))
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if "qkvz" in name]:
        by_key_head = tensors.pop(name).unflatten(0, (2, -1)).split([10, 10, 36, 36], 1)
        *qkv, z = (part.flatten(0, 1) for part in by_key_head)
        tensors |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    save_file(tensors, path)
    rewrite_config(folder, [], linear_split_qkvz=True)
    assert_matches(model, folder)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("kimi_linear", "attn_res_block_size", 12),
        ("kimi_linear", "mla_use_nope", False),
        ("kimi_linear", "linear_head_dim", 256),
        ("nemotron_h", "mlp_hidden_act", "gelu"),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "n_groups", 7),
        ("nemotron_h", "ssm_state_size", 512),
        ("nemotron_h", "time_step_limit", [2.0, 1.0]),
        ("qwen3_next", "output_gate_type", "tanh"),
    ],
)
def test_what_cannot_run_is_refused_by_name(family, key, value):
    with pytest.raises(ModelError, match=key):
        build_model(
            read_config({"model_type": family, key: value}),
            lambda name, shape, role: Weight.lay_out(name, shape, role, BF16, "original"),
        )
