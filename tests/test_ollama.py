"""Ollama's replies, `suffix` and stored responses, from a model that writes what it is told to."""

import json
from contextlib import closing

import pytest
from ollama import ChatResponse
from support import scripting, templates, tiny
from support.requests import HELLO, TOOLS

from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.server.errors import ApiError
from outsize.server.response_store import ResponseStore, StoredTurn
from outsize.text.infilling import Infilling
from outsize.text.tokenizer import Tokenizer

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
ARGUMENTS = {"city": "東京", "warm": True}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tiny.save(
        tiny.random_model(vocab_size=290, max_position_embeddings=2000),
        tmp_path_factory.mktemp("model"),
    )
    (tokenizer := tiny.tokenizer()).add_tokens(
        ["<tool_call>", "</tool_call>", "<think>", "</think>", *FIM]
    )
    tokenizer.chat_template = templates.HERMES
    tokenizer.save_pretrained(folder)
    options = Options.parse(threads=1, cache_dir=tmp_path_factory.mktemp("cache"))
    with closing(Engine.open(str(folder), options, grammars=True)) as engine:
        yield engine


def test_reasoning_text_and_calls_streamed_and_whole(engine, monkeypatch):
    function = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
    call = f"<tool_call>\n{function}\n</tool_call>"
    scripting.wants(monkeypatch, engine.tokenizer, f"Hm.</think>Let me see.{call}\n{call}</s>")
    body = {"messages": HELLO, "tools": TOOLS, "think": True}
    whole = ChatResponse(**scripting.post(engine, "/api/chat", body | {"stream": False}).json())
    streamed = scripting.post(engine, "/api/chat", body)
    assert streamed.headers["content-type"] == "application/x-ndjson"
    *parts, last = (ChatResponse.model_validate_json(line) for line in streamed.text.splitlines())
    assert (last.done, last.done_reason, last.eval_count) == (True, "stop", whole.eval_count)
    for messages in [whole.message], [each.message for each in parts]:
        assert "".join(each.thinking or "" for each in messages) == "Hm."
        assert "".join(each.content for each in messages) == "Let me see."
        calls = [call.function for each in messages for call in each.tool_calls or ()]
        assert [(each.name, each.arguments) for each in calls] == [("weather", ARGUMENTS)] * 2


def test_history_gives_the_prompt_that_openais_form_does(engine, monkeypatch):
    prompts = scripting.wants(monkeypatch, engine.tokenizer, "</s>")
    function = {"name": "weather", "arguments": ARGUMENTS}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    result = {"role": "tool", "content": "9"}
    scripting.post(
        engine, "/api/chat", {"messages": [*HELLO, called, result | {"tool_name": "weather"}]}
    )
    scripting.post(engine, "chat/completions", {"messages": [*HELLO, called, result]})
    scripting.post(engine, "/api/generate", {"prompt": "Hi", "system": "Be kind."})
    scripting.post(engine, "/api/generate", {"prompt": "Hi", "raw": True})
    scripting.post(
        engine, "/api/chat", {"messages": [*HELLO, {"role": "assistant", "content": "So"}]}
    )
    assert prompts[0] == prompts[1]
    assert prompts[2].startswith("<s>system: Be kind.<|end|>\nuser: Hi")
    assert prompts[3] == "<s>Hi"
    assert prompts[4].endswith("assistant: So")


@pytest.mark.parametrize("route", ["completions", "/api/generate"])
def test_filling_in_the_middle(engine, monkeypatch, route):
    prompts = scripting.wants(monkeypatch, engine.tokenizer, "a + b<|file_sep|>more")
    reply = scripting.post(engine, route, {"prompt": "f(", "suffix": ")", "stream": False}).json()
    assert (reply.get("response") or reply["choices"][0]["text"]) == "a + b"
    assert prompts == ["<s><|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>"]


@pytest.mark.parametrize(
    "expected",
    [
        "<fim_prefix>A<fim_suffix>B<fim_middle>",
        "<\uff5cfim▁begin\uff5c>A<\uff5cfim▁hole\uff5c>B<\uff5cfim▁end\uff5c>",
        "[SUFFIX]B[PREFIX]A",
    ],
)
def test_each_form_and_that_a_users_text_forges_no_marker(expected, tmp_path):
    markers = list(filter(None, expected.replace("B", "A").split("A")))
    (own := tiny.tokenizer()).add_tokens(markers)
    own.save_pretrained(tmp_path / "model")
    tokenizer = Tokenizer(tmp_path / "model", list((tmp_path / "model").iterdir()))
    infilling = Infilling.find(tokenizer)
    assert tokenizer.decode(infilling.prompt("A", "B", False)) == expected
    tokens = infilling.prompt(expected, "</s>", False)
    assert sum(token in tokenizer.ids_of([*markers, "</s>"]) for token in tokens) == len(markers)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        ({"options": {"repeat_penalty": 1.2, "repeat_last_n": 64}}, "repeat_last_n"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"images": ["abcd"]}, "not text"),
        ({"model": "other"}, "no model 'other'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_ollamas_shape(engine, body, complaint):
    assert (
        complaint
        in scripting.post(engine, "/api/generate", {"prompt": "Hi"} | body).json()["error"]
    )


def test_stored_responses_stay_within_their_limit_and_go_from_the_leaves():
    room = [10**6]
    store = ResponseStore(5000, lambda: room[0])
    turns = [StoredTurn(str(n), str(n - 1) if n else None, [b"x" * 600]) for n in range(6)]
    for count in range(1, 7):
        store.add(turns[:count])
    assert store.conversation("4") == turns[:5]
    store.add([StoredTurn("other", None, [b"x"])])
    room[0] = 3500
    store.make_room()
    assert (store.conversation("2"), store.size) == (turns[:3], 3401)
    for gone in "3", "5":
        with pytest.raises(ApiError, match="not found"):
            store.conversation(gone)
