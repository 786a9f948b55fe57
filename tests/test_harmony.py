"""gpt-oss's reply format, on a small Llama with its markers and a template like its own."""

import itertools
import json
import random
from functools import partial

import jsonschema
import pytest
from support import scripting, templates, tiny
from support.driving import edit_json, greedy

from outsize import LLM, OutsizeError
from outsize.engine.constraint import Constraint, Vocabulary
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.text.chat import ChatTemplate
from outsize.text.grammar import Grammar, Phase, Thinking
from outsize.text.harmony import markers
from outsize.text.harmony.format import HarmonyFormat
from outsize.text.harmony.grammar import call_grammar
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import AllowedCalls, Tool
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.shapes import read_row

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [Tool("weather", "Forecasts", SCHEMA), Tool("weather.now", None, None)]
OFFERED = [tool.for_template() for tool in TOOLS]
ARGUMENTS = '{"city": "\\"}語", "days": 2}'
IN_HEADER = Thinking(Phase.IN_HEADER)
HI = [{"role": "user", "content": "Hi"}]

OPEN = "<|start|>assistant"
NEXT = f"<|end|>{OPEN}"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm < 2.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
ANSWER = f"{FINAL}Sunny.<|return|>"
HEADERS = [
    f"{address}{kind}<|message|>"
    for address in (
        " to=functions.weather<|channel|>commentary",
        "<|channel|>commentary to=functions.weather",
        "<|channel|>analysis to=functions.weather",
    )
    for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")
]
CALL = f"{HEADERS[6]}{ARGUMENTS}<|call|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its configs name the wrong ends: <|end|>, and neither <|return|> nor <|call|>."""
    folder = tmp_path_factory.mktemp("harmony")
    tiny.save(tiny.random_model(max_position_embeddings=2000), folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(markers.ALL), special_tokens=True)
    tokenizer.chat_template = templates.HARMONY
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder, list(folder.iterdir()))


@pytest.fixture(scope="module")
def engine(folder, tmp_path_factory):
    engine = Engine.open(str(folder), Options.parse(cache_dir=tmp_path_factory.mktemp("cache")))
    yield engine
    engine.close()


@pytest.fixture
def wants(monkeypatch, tokenizer):
    return partial(scripting.wants, monkeypatch, tokenizer)


@pytest.fixture
def post(engine):
    """Gives the reply, or its events."""

    def post(route, **body):
        response = scripting.post(engine, route, body)
        assert response.status_code == 200, response.text
        return scripting.events(response) if body.get("stream") else response.json()

    return post


def chat(post, **body):
    return post("chat/completions", **{"messages": HI, "max_tokens": 300} | body)["choices"][0]


def calls_of(required=False, otherwise=None):
    return AllowedCalls(HarmonyFormat.calls, TOOLS, required, True, otherwise)


def joined(parts):
    runs = itertools.groupby(parts, lambda part: part[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


def split(text, seed=0, thinking=IN_HEADER, structured=False):
    """The parts, which must not depend on how the text is cut."""
    rng, results = random.Random(seed), []
    for longest in 1, 3, 9, 40, 10_000:
        splitter, rest, parts = HarmonyParser(thinking, calls_of(), structured), text, []
        while rest:
            cut = rng.randint(1, longest)
            parts += splitter.add(rest[:cut])
            rest = rest[cut:]
        results.append(joined(parts + splitter.add("", last=True)))
    assert all(result == results[0] for result in results), text
    return results[0]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (THOUGHT + ANSWER, [("reasoning", "Hm < 2."), ("text", "Sunny.")]),
        (PREAMBLE + ANSWER, [("text", "Looking.\n\nSunny.")]),
        (f"{ANALYSIS}cut <", [("reasoning", "cut <")]),
        (f"{THOUGHT}<|channel|>fin", [("reasoning", "Hm < 2.")]),
        (f"{FINAL}a <|b|> to=c<|en", [("text", "a <|b|> to=c")]),
        (f"{ANALYSIS}a{FINAL}b<|message|>c", [("reasoning", "a"), ("text", "bc")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [("text", "{}")]),
        ("<|channel|>commentary to=browser.open<|message|>{}<|call|>", [("reasoning", "{}")]),
        (HEADERS[0] + '{"a": "<|end|>"}', [("call", "weather"), ("arguments", '{"a": "<|end|>"}')]),
    ],
)
def test_channels_become_parts(text, parts):
    assert split(text) == parts


def test_a_structured_answer_may_spell_a_marker():
    assert split(f'{FINAL}"<|end|>"', structured=True) == [("text", '"<|end|>"')]


def test_any_cut_of_any_reply_gives_the_same_parts_and_no_marker():
    pieces = [
        *markers.ALL,
        NEXT,
        ANALYSIS,
        FINAL,
        PREAMBLE,
        CALL,
        "<",
        "<|e",
        "語",
        " a\n",
        "final",
    ]
    for seed in range(400):
        rng = random.Random(seed)
        text = "".join(rng.choices(pieces, k=rng.randint(1, 14)))
        for _, said in split(
            text, seed, rng.choice([Thinking(Phase.IN_HEADER), Thinking(Phase.IN_FINAL)])
        ):
            assert not any(marker in said for marker in markers.ALL), text


def allows(tokenizer, grammar, text, thinking=IN_HEADER):
    """A ~ is left out, and makes the marker that it is in ordinary text."""
    vocabulary = Vocabulary(tokenizer, tiny.VOCAB_SIZE, [tiny.EOS])
    constraint = Constraint.of(vocabulary, grammar, thinking, None)
    for token in (token for piece in text.split("~") for token in tokenizer.encode(piece, False)):
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return constraint.complete


@pytest.mark.parametrize("header", HEADERS)
def test_each_form_of_call_is_allowed_and_parsed(tokenizer, header):
    written = f"{header}{ARGUMENTS}<|call|>"
    for text in written, THOUGHT + written:
        assert allows(tokenizer, call_grammar(calls_of(required=True)), text)
        assert split(text)[-2:] == [("call", "weather"), ("arguments", ARGUMENTS)]


def test_what_each_grammar_allows(tokenizer):
    schema = Grammar.json(SCHEMA)
    grammars = {
        "auto": call_grammar(calls_of()),
        "required": call_grammar(calls_of(required=True)),
        "either": call_grammar(calls_of(otherwise=schema)),
        "schema": schema,
    }
    for text, expected in {
        THOUGHT + ANSWER: "auto",
        THOUGHT + CALL: "auto required either",
        THOUGHT + PREAMBLE + CALL: "auto",
        f"{THOUGHT}{FINAL}{ARGUMENTS}<|return|>": "auto either schema",
        f"{PREAMBLE}{FINAL}{ARGUMENTS}<|return|>": "auto",
        CALL.replace("2}", "9}"): "auto either",
        CALL.replace("weather", "weather.now"): "auto either",
        CALL.replace("weather", "shell"): "",
        CALL.replace("2}", "2"): "",
        f"{ANALYSIS}a<|return|>": "",
        f"{ANALYSIS}<|~end|>{NEXT}{CALL}": "",
    }.items():
        allowing = [name for name, grammar in grammars.items() if allows(tokenizer, grammar, text)]
        assert allowing == expected.split(), text
    assert allows(tokenizer, grammars["auto"], OPEN + CALL, Thinking(Phase.BEFORE_HEADER))
    assert allows(tokenizer, grammars["auto"], f"so.{NEXT}{CALL}", Thinking(Phase.IN_FINAL))


def test_chat_completions(post, wants):
    wants(THOUGHT + ANSWER + "more")
    choice = chat(post)
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm < 2.", "Sunny.")
    assert choice["finish_reason"] == "stop"
    message = chat(post, max_tokens=13)["message"]
    assert (message["reasoning"], message["content"]) == ("Hm ", "")

    wants(THOUGHT + PREAMBLE + CALL + "more")
    choice = chat(post, tools=OFFERED)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": ARGUMENTS}
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Looking.", "tool_calls")
    chunks = post("chat/completions", messages=HI, tools=OFFERED, stream=True)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == "Looking."
    pieces = [c["function"]["arguments"] for delta in deltas for c in delta.get("tool_calls", ())]
    assert "".join(pieces) == ARGUMENTS


def test_responses(post, wants):
    prompts = wants(THOUGHT + PREAMBLE + CALL)
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    body = {"tools": tools, "reasoning": {"effort": "xhigh"}}
    thought, text, call = output = post("responses", input="Hi", **body)["output"]
    assert [item["content"][0]["text"] for item in (thought, text)] == ["Hm < 2.", "Looking."]
    assert (call["name"], call["arguments"]) == ("weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Dry"}
    events = post("responses", input=[*HI, *output, result], stream=True, **body)
    deltas = [(event["type"], event["delta"]) for event in events if "delta" in event]
    assert [text for _, text in joined(deltas)] == ["Hm < 2.", "Looking.", ARGUMENTS]
    assert "Reasoning: high" in prompts[1]
    assert f"{ANALYSIS}Hm < 2.\n\nLooking.{NEXT}{HEADERS[1]}{ARGUMENTS}<|call|>" in prompts[1]


def test_messages(post, wants):
    prompts = wants(THOUGHT + CALL)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    body = {"messages": HI, "tools": tools, "output_config": {"effort": "low"}}
    reply = post("messages", **body)
    thought, call = reply["content"]
    assert (thought["thinking"], call["input"]) == ("Hm < 2.", json.loads(ARGUMENTS))
    assert reply["stop_reason"] == "tool_use"
    assert "Reasoning: low" in prompts[0]
    events = post("messages", stream=True, **body)
    deltas = [event["delta"].values() for event in events if event["type"].endswith("block_delta")]
    assert [text for _, text in joined(map(tuple, deltas))] == ["Hm < 2.", ARGUMENTS]

    wants("ny.<|return|>")
    begun = [*HI, {"role": "assistant", "content": "Sun"}]
    assert post("messages", messages=begun)["content"] == [{"type": "text", "text": "ny."}]


def test_a_model_is_held_to_the_tool_choice_and_the_schema(post, wants):
    wants(THOUGHT + ANSWER)
    for choice in "required", {"type": "function", "function": {"name": "weather"}}:
        message = chat(post, tools=OFFERED[:1], tool_choice=choice)["message"]
        jsonschema.validate(json.loads(message["tool_calls"][0]["function"]["arguments"]), SCHEMA)
        assert (message["reasoning"], message["content"]) == ("Hm < 2.", None)
    message = chat(post, structured_outputs={"json": SCHEMA})["message"]
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert message["reasoning"] == "Hm < 2."
    assert chat(post, structured_outputs={"regex": "[0-9]{3}"})["message"]["content"].isdigit()

    wants(THOUGHT + CALL)
    message = chat(post, tools=OFFERED, tool_choice="none", max_tokens=80)["message"]
    assert (message["reasoning"], "tool_calls" in message) == ("Hm < 2.", False)
    assert message["content"]


@pytest.mark.parametrize("structure", [None, {"choice": ["yes"]}])
def test_a_budget_ends_the_reasoning(post, wants, structure):
    wants(ANALYSIS + "a" * 60)
    body = {"structured_outputs": structure, "max_tokens": 50}
    message = chat(post, thinking_token_budget=5, **body)["message"]
    assert message["reasoning"] == "aaaaa"
    assert set(message["content"]) == set("yes" if structure else "a")
    assert "reasoning" not in chat(post, reasoning_effort="none", **body)["message"]


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(name, **fields):
    return {"role": "tool", "tool_call_id": name, "content": name.upper(), **fields}


def call_text(name):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"


def result_text(name):
    header = f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"
    return f'{header}"{name.upper()}"{NEXT}'


def test_history_keeps_every_call_with_its_result_and_every_instruction(tokenizer):
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "developer", "content": "Be kind."},
        calling("a", "b", "c", reasoning_content="Three."),
        *(result("c"), result("b", tool_call_id="lost"), result("a")),
    ]
    text = ChatTemplate(tokenizer).prompt(messages).text
    assert "Be brief.\n\nBe kind." in text
    exchanges = "".join(call_text(name) + result_text(name) for name in "abc")
    assert text.endswith(f"Hi{NEXT}{ANALYSIS}Three.{NEXT}{exchanges}")
    with pytest.raises(OutsizeError, match="cannot show tools"):
        ChatTemplate(tokenizer, "<|channel|><|message|>").prompt(messages)


def test_training_marks_each_reply_after_the_prompt_that_it_would_have(tokenizer):
    def marked(example):
        tokens = (tokenizer.decode([token]) for token in example.tokens.tolist())
        runs = joined(zip(example.trained, tokens, strict=True))
        return "".join(f"[{text}]" if on else text for on, text in runs).partition(f"Hi{NEXT}")[2]

    messages = [
        *HI,
        *(calling("a", "b", thinking="Two."), result("a"), result("b")),
        {"role": "assistant", "content": "Done.", "reasoning_content": "Good."},
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "No."},
    ]
    row = read_row({"messages": messages}, {}, True)[1]
    a, b = (call_text(name) for name in "ab")
    after_a, after_b = (result_text(name) for name in "ab")
    assert [
        marked(example) for example in RowTokenizer(tokenizer, 2000).tokenize(row).examples
    ] == [
        f"[{ANALYSIS}Two.{NEXT}{a}]{after_a}[{b}]{after_b}"
        f"[{ANALYSIS}Good.{NEXT}{FINAL}Done.<|return|>]",
        f"{a}{after_a}{b}{after_b}{FINAL}Done.<|end|><|start|>user<|message|>And?{NEXT}"
        f"[{FINAL}No.<|return|>]",
    ]


def test_the_commands_show_reasoning_apart_and_remember_the_answer(folder, call, wants):
    prompts = wants(THOUGHT + ANSWER)
    ran = call("run", folder, "Hi")
    assert ran.out == "Sunny.\n"
    assert "Thinking: Hm < 2.\n" in ran.err
    call("run", folder, "-", stdin=b"Hi\rthere\r\n\r\n")
    assert prompts[-1].endswith(f"Hi\nthere{NEXT}")
    assert call("chat", folder, stdin=b"Hi\nAnd?\n").out == "Sunny.\nSunny.\n"
    assert f"Hi{NEXT}{FINAL}Sunny.<|end|><|start|>user" in prompts[-1]


def test_python_gives_the_whole_reply_and_takes_it_back(folder, wants):
    prompts = wants(THOUGHT + CALL + "more")
    with LLM(folder) as llm:
        assert llm.chat(HI, greedy(200))[0].outputs[0].text + "<|call|>" == THOUGHT + CALL
        llm.chat([*HI, {"role": "assistant", "content": f"{THOUGHT}{FINAL}Sunny."}, *HI], greedy())
    assert f"Hi{NEXT}{FINAL}Sunny.<|end|>" in prompts[1]
    assert "Hm" not in prompts[1]
