"""Folders that PEFT and TRL write with their defaults, and ours as they read them."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from support import tiny, tuning
from support.driving import prompt_logprobs, signature
from support.marks import thorough
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import outsize
from outsize import LLM

TOKENS = list(range(3, 30))
MULTIMODAL = ["gemma3", *map(thorough, ["mistral3", "qwen3_5", "qwen3_5_moe"])]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def multimodal(family, folder):
    kind, tied = "mistral" if family == "mistral3" else f"{family}_text", family == "gemma3"
    text = tiny.random_model(kind, tie_word_embeddings=tied, num_hidden_layers=2)
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "out_hidden_size": 72}
    config = AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)


def ours(model):
    with LLM(model, kv_cache="f32") as llm:
        return prompt_logprobs(llm, TOKENS, tiny.VOCAB_SIZE)


def assert_same(found, model):
    torch.testing.assert_close(found, theirs(model), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_peft_s_adapter_for_a_multimodal_model_loads(family, tmp_path, out):
    whole = AutoModelForImageTextToText.from_pretrained(multimodal(family, tmp_path / "model"))
    targets = ["q_proj", "v_proj", "qkv"] if family.endswith("moe") else "all-linear"
    adapted = get_peft_model(whole, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(out)
    assert any("vis" in name for name in tuning.tensors(out))
    assert_same(ours(out), adapted)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_our_adapter_for_a_multimodal_model_loads_in_peft(family, tmp_path, out):
    folder = multimodal(family, tmp_path / "model")
    outsize.train(folder, tuning.chats(2, longest=9), out, lora_rank=2, max_steps=1, lr=0.1)
    found, whole = ours(out), AutoModelForImageTextToText.from_pretrained(folder)
    assert (found - theirs(whole)).abs().max() > 0.1
    names = {"^model.layers": "model.language_model.layers"} if "qwen" in family else None
    assert_same(found, adapted := PeftModel.from_pretrained(whole, out, key_mapping=names))
    assert not any("vis" in name and "lora" in name for name in adapted.state_dict())
    if family != "mistral3":  # `transformers` has no causal class for that.
        assert_same(found, AutoPeftModelForCausalLM.from_pretrained(out))


@pytest.mark.parametrize("tied", [False, thorough(True)])
def test_an_adapter_on_the_head_comes_with_a_copy_of_it(tied, save, out):
    model = AutoModelForCausalLM.from_pretrained(save(tiny.random_model(tie_word_embeddings=tied)))
    config = LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    (adapted := get_peft_model(model, config)).save_pretrained(out)
    assert "base_model.model.lm_head.base_layer.weight" in tuning.tensors(out)
    assert_same(ours(out), adapted)


def test_a_layer_that_takes_no_adapter_is_named(save, out):
    model = AutoModelForCausalLM.from_pretrained(save(tiny.random_model("deepseek_v3")))
    get_peft_model(model, LoraConfig(target_modules=["kv_b_proj"])).save_pretrained(out)
    with pytest.raises(outsize.OutsizeError, match="kv_b_proj is not a layer that takes"):
        LLM(out)


@pytest.mark.parametrize("lora", [True, thorough(False)])
def test_trl_s_output_folder_stands_for_its_latest_checkpoint(lora, save, call, out, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    folder, tokenizer = save(tiny.random_model(num_hidden_layers=1)), tiny.tokenizer()
    tokenizer.chat_template = "Own. " + tiny.TEMPLATE
    short = {
        "max_steps": 10,
        "save_steps": 9,
        "learning_rate": 0.02,
        "use_cpu": True,
        "bf16": False,
    }
    trainer = SFTTrainer(
        str(folder),
        SFTConfig(out, **short),
        train_dataset=Dataset.from_list(tuning.chats(1, longest=5)),
        processing_class=tokenizer,
        peft_config=LoraConfig() if lora else None,
    )
    trainer.train()
    assert_same(found := ours(out), trainer.model)
    assert not torch.allclose(found, ours(out / "checkpoint-9"), atol=1e-3)
    with LLM(out) as llm:
        (result,) = llm.chat(
            [{"role": "user", "content": "?"}], outsize.SamplingParams(max_tokens=1)
        )
    assert result.prompt.startswith("Own.")
    if lora:
        with LLM(folder, lora=out) as llm:
            llm.generate(
                ["?"] * 2, outsize.SamplingParams(max_tokens=1), adapter=["out", "checkpoint-9"]
            )
        merged = tmp_path / "merged"
        assert call("merge", out, "--out", merged).code == 0
        assert_same(ours(merged), trainer.model)
        assert (merged / "chat_template.jinja").read_text().startswith("Own.")

    (out / "checkpoint-10/trainer_state.json").unlink()  # As if it were still being written.
    assert signature(out) == signature(out / "checkpoint-9")
    trainer.save_model()
    shutil.copy(folder / "config.json", out)  # Some trainers put it beside an adapter too.
    assert_same(ours(out), trainer.model)
