"""What the result of tuning on chats tells other engines, and Outsize."""

import json

import pytest
from peft import AutoPeftModelForCausalLM
from support import tiny
from support.driving import edit_json, greedy
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import outsize
from outsize import LLM

QUESTION = [{"role": "user", "content": "?"}]
CHATS = [{"messages": [*QUESTION, {"role": "assistant", "content": "Yes"}]}]
BY_HEART = {"max_steps": 25, "lr": 0.03, "lr_scheduler": "constant"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"é": "<1>"}}}
CALLS = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]


@pytest.fixture
def base(save):
    """It stops at `</s>`, though its template ends a turn with `<|end|>`."""
    return save(tiny.random_model(num_hidden_layers=1))


def reply(model, adapter=None, **options):
    with LLM(model, **options) as llm:
        (output,) = llm.chat(QUESTION, greedy(), adapter=adapter)[0].outputs
    return output.text, output.finish_reason


def assert_stops(folder, model):
    """`transformers` goes by the generation config, and llama.cpp by the tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    settings = GenerationConfig.from_pretrained(folder)
    (tokens,) = model.generate(**prompt, generation_config=settings, max_new_tokens=8)
    assert tokenizer.decode(tokens).endswith("assistant: Yes<|end|>")
    assert settings.eos_token_id == [tiny.END_OF_TURN, tiny.EOS]
    assert tokenizer.eos_token_id == tiny.END_OF_TURN
    assert reply(folder) == ("Yes", "stop")


def test_a_base_model_stops_at_the_end_token_that_it_was_taught(base, out):
    (base / "generation_config.json").unlink()
    outsize.train(base, CHATS, out, **BY_HEART)
    assert_stops(out, AutoModelForCausalLM.from_pretrained(out))


def test_so_does_an_adapter_alone_named_or_merged(base, out, call, tmp_path):
    outsize.train(base, CHATS, out, lora_rank=8, **BY_HEART)
    assert_stops(out, AutoPeftModelForCausalLM.from_pretrained(out))
    assert reply(base, "out", lora=out) == ("Yes", "stop")
    call("merge", out, "--out", merged := tmp_path / "merged")
    assert_stops(merged, AutoModelForCausalLM.from_pretrained(merged))


@pytest.mark.parametrize("rows", [CHATS, [{"text": "Plain."}]], ids=["known", "untaught"])
def test_files_that_need_no_change_are_copied(rows, base, out):
    if rows is CHATS:
        edit_json(base / "generation_config.json", eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    outsize.train(base, rows, out, eval_data=CHATS)
    for name in "generation_config.json", "tokenizer_config.json", "chat_template.jinja":
        assert (out / name).read_bytes() == (base / name).read_bytes()


def test_a_template_that_prints_the_eos_token_renders_as_it_did(base, out):
    (base / "chat_template.jinja").write_text("{{ eos_token }}" + tiny.TEMPLATE)
    outsize.train(base, CHATS, out)
    text = AutoTokenizer.from_pretrained(out).apply_chat_template(QUESTION, tokenize=False)
    assert text.startswith("</s><s>user")
    assert tiny.END_OF_TURN in GenerationConfig.from_pretrained(out).eos_token_id


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json"])
def test_other_engines_prompt_with_tools_as_training_did(place, base, out, capsys):
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text("{}")
    edit_json(base / place, chat_template=tiny.TEMPLATE)
    turns = [*CALLS, {"role": "assistant", "content": "Two."}]
    rows = [{"messages": turns, "tools": TOOLS}]
    outsize.train(base, rows, out, dry_run=True)
    trained = capsys.readouterr().out.replace("[[", "").replace("]]", "")
    outsize.train(base, rows, out)
    text = AutoTokenizer.from_pretrained(out).apply_chat_template(turns, TOOLS, tokenize=False)
    assert text.count('"add"') == 2
    assert text.rstrip() in trained
    template = (out / "chat_template.jinja").read_text()
    assert (
        json.loads((out / "tokenizer_config.json").read_text()).get("chat_template", template)
        == template
    )
    with LLM(base) as before, LLM(out) as after:
        prompts = {llm.chat(CALLS, greedy(1), tools=TOOLS)[0].prompt for llm in (before, after)}
    assert prompts == {text.partition("Two.")[0]}


def test_train_takes_the_template_s_variables(base, out, capsys):
    (base / "chat_template.jinja").write_text("{{ mood }}" + tiny.TEMPLATE)
    outsize.train(base, CHATS, out, chat_template_kwargs='{"mood": "Glad."}', dry_run=True)
    assert "Glad.<s>user" in capsys.readouterr().out
