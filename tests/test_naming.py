"""Checkpoints' names for tensors, against what `transformers` saves and loads."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import tiny, tuning
from support.driving import edit_json, prompt_logprobs, signature
from support.marks import thorough
from support.quantising import KINDS, quantise
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import outsize
from outsize import LLM

TOKENS = list(range(3, 30))


def ours(model, **options):
    with LLM(model, kv_cache="f32", **options) as llm:
        return prompt_logprobs(llm, TOKENS, tiny.VOCAB_SIZE)


def assert_same(found, model):
    with torch.no_grad():
        expected = model.eval()(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def multimodal(family, kind, folder, shape=None, **vision):
    text = tiny.random_model(kind, **shape or {})
    vision |= {"hidden_size": 16, "intermediate_size": 16, "text_hidden_size": 72}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "depth": 1, "num_heads": 1}
    given = {"text_config": text.config.to_dict(), "vision_config": vision}
    config = AutoConfig.for_model(family, tie_word_embeddings=False, **given)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return whole


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["smolvlm", thorough("idefics3")])
def test_a_merged_model_keeps_its_tower(family, tmp_path, call):
    whole = multimodal(family, "llama", folder := tmp_path / "model", image_size=32, patch_size=8)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    assert_same(ours(folder), whole)
    tower = {name: x.clone() for name, x in whole.state_dict().items() if "text_model" not in name}
    config = LoraConfig(target_modules=".*text_model.*v_proj", init_lora_weights=False)
    (adapted := get_peft_model(whole, config)).save_pretrained(tmp_path / "adapter")
    out = tmp_path / "merged"
    assert (
        call("merge", folder, tmp_path / "adapter", "--out", out, "--save-dtype", "fp32").code == 0
    )
    merged = AutoModelForImageTextToText.from_pretrained(out)
    assert all(torch.equal(merged.state_dict()[name], x) for name, x in tower.items())
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"do_resize": True}
    assert_same(found := ours(out), merged)
    assert_same(found, adapted)


def test_kimi_k25_is_read_as_save_pretrained_writes_it(tmp_path):
    whole = multimodal("kimi_k25", "deepseek_v3", tmp_path)
    assert_same(ours(tmp_path), whole)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("muse_glimmer", "muse_glimmer_text"),
        thorough("mistral3", "ministral3"),
        thorough("glm5_next", "glm5_next_text"),
        thorough("inkling2_loop", "inkling2_loop_text"),
        thorough("qwen4_exp", "qwen4_exp_text"),
    ],
)
def test_a_text_half_is_read_and_written(family, kind, tmp_path):
    whole = multimodal(family, kind, folder := tmp_path / "model")
    assert_same(before := ours(folder), whole)
    outsize.train(folder, tuning.chats(2, longest=9), out := tmp_path / "out", max_steps=1, lr=0.01)
    found = ours(out)
    assert (found - before).abs().max() > 0.1
    loader = AutoModelForCausalLM if family == "mistral3" else AutoModelForImageTextToText
    assert_same(found, loader.from_pretrained(out))


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v4",
        "kimi_linear",
        *map(thorough, ["glm5_next_text", "minimax_m2", "nemotron_h", "gemma4_text"]),
        "inkling2_loop_text",
    ],
)
def test_the_modules_names_are_read_too(family, tmp_path):
    model = tiny.random_model(family)
    as_modules = tiny.save(model, tmp_path / "modules", save_original_format=False)
    assert torch.equal(ours(as_modules), ours(tiny.save(model, tmp_path / "original")))


def test_a_missing_piece_of_a_convolution_is_named(save):
    tensors = load_file(path := save(tiny.random_model("kimi_linear")) / "model.safetensors")
    del tensors[name := "model.layers.0.self_attn.k_conv1d.weight"]
    save_file(tensors, path)
    with pytest.raises(outsize.OutsizeError, match=f"lacks {name}"):
        LLM(path.parent)


@pytest.mark.thorough
def test_kimi_k25_s_experts_in_int4(tmp_path):
    """Under the published names and settings, which are within the text half's config."""
    shape = {"hidden_size": 96, "moe_intermediate_size": 32}
    multimodal("kimi_k25", "deepseek_v3", source := tmp_path / "source", shape)
    tensors = load_file(path := source / "model.safetensors")
    save_file(
        {name.replace("model.blocks", "model.layers"): x for name, x in tensors.items()}, path
    )
    config, method, _ = KINDS["ct-int4-g32"]
    config = config | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]}
    folder, twin = quantise(source, tmp_path, None, method, lambda name: ".experts." in name)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"quantization_config": config})
    assert torch.equal(ours(folder, activations="fp32"), ours(twin))


def test_kimi_k2_is_deepseek_v3(save):
    expected = signature(folder := save(tiny.random_model("deepseek_v3")))
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    assert signature(folder) == expected
