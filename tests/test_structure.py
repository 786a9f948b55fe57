"""Structured output, tool calls and reasoning, below the server."""

import gc
import json
import re
import weakref

import jsonschema
import pytest
from support import parsing, templates

from outsize import LLM, OutsizeError, SamplingParams, StructuredOutputsParams
from outsize.text.chat import ChatTemplate
from outsize.text.grammar import Grammar, Phase, Thinking
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import AllowedCalls, Tool

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [Tool("weather", "Forecasts", SCHEMA), Tool("clock.now", None, None)]
TRICKY = '{"city": "\\"}語\\\\", "days": 2}'
CALLS = [("call", "weather"), ("arguments", TRICKY), ("call", "clock.now"), ("arguments", "{}")]
_FIRST = f'{{"name": "weather", "arguments": {TRICKY}}}'
_SECOND = '{"name": "clock.now", "arguments": {}}'
WRITTEN = {
    "hermes": f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
    "mistral": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral args": f"[TOOL_CALLS]weather[ARGS]{TRICKY}[TOOL_CALLS]clock.now[ARGS]{{}}",
    "llama3": f"{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "granite": f"<|tool_call|>[{_FIRST}, {_SECOND}]",
}


@pytest.fixture(scope="module")
def llm(tiny_folder, tmp_path_factory):
    with LLM(tiny_folder, cache_dir=tmp_path_factory.mktemp("cache")) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder, list(tiny_folder.iterdir()))


def texts(llm, max_tokens=200, **structure):
    structured = StructuredOutputsParams(**structure)
    params = SamplingParams(n=8, seed=0, max_tokens=max_tokens, structured_outputs=structured)
    return [output.text for output in llm.generate("Hi", params)[0].outputs]


def test_a_schema(llm):
    for text in (replies := texts(llm, json=SCHEMA)):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(replies)) > 4
    assert texts(llm, json=json.dumps(SCHEMA)) == replies


def test_a_closed_model_leaves_no_tokenizer_behind(tiny_folder):
    with LLM(tiny_folder) as llm:
        texts(llm, choice=["yes", "no"])
        tokenizer = weakref.ref(llm.get_tokenizer())
    del llm
    for _ in range(2):  # The first frees the grammars' tables, which hold the rest.
        gc.collect()
    assert tokenizer() is None


def test_json_mode_a_regex_and_a_choice(llm):
    assert all(re.match(r'{\s*["}]', text) for text in texts(llm, 30, json_object=True))
    assert all(re.fullmatch(r"\d{3}/[語a]\.", t) for t in texts(llm, regex=r"\d{3}/[語a]\."))
    assert set(texts(llm, choice=['say "no"', "🙂/\n"])) == {'say "no"', "🙂/\n"}


@pytest.mark.parametrize(
    ("structure", "complaint"),
    [
        ({}, "just one"),
        ({"regex": "a", "choice": ["a"]}, "just one"),
        ({"regex": "(a"}, "Cannot follow"),
        ({"choice": []}, "a list"),
        ({"json": "{"}, "JSON Schema"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "Cannot follow"),
        ({"json": {"enum": ["x" * 600_000]}}, "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_structure_that_cannot_be_followed_is_refused(llm, structure, complaint):
    with pytest.raises(OutsizeError, match=complaint):
        texts(llm, **structure)


def allows(tokenizer, calls, text, thinking=Thinking.NEVER):
    return parsing.allows(parsing.vocabulary_of(tokenizer), calls, text, thinking)


def split(calls, text, thinking=Thinking.NEVER):
    return parsing.split(calls, text, thinking)


def call_format(tokenizer, name):
    return ChatTemplate(tokenizer, templates.trl_templates()[name]).format.calls


def test_a_cut_off_tagged_call_gives_no_stray_text(tokenizer):
    calls = AllowedCalls(call_format(tokenizer, "qwen3_coder"), TOOLS, False, True, None)
    written = "<tool_call>\n<function=weather>\n<parameter=days>\n[1"
    assert split(calls, written) == [("call", "weather"), ("arguments", '{"days": ')]


@pytest.mark.parametrize(
    ("template", "call", "argument", "gap"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function={}>\n{}</function>\n</tool_call>",
            "<parameter={}>\n{}\n</parameter>\n",
            "\n",
        ),
        (
            "glm4moe",
            "<tool_call>{}\n{}</tool_call>",
            "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n",
            "\n",
        ),
        (
            "glm4_7",
            "<tool_call>{}{}</tool_call>",
            "<arg_key>{}</arg_key><arg_value>{}</arg_value>",
            "",
        ),
    ],
    ids=["qwen", "glm-4.5", "glm-4.7"],
)
def test_tagged_calls_become_json(tokenizer, template, call, argument, gap):
    kinds = {"text": {"type": "string"}, "unit": {"type": "string", "enum": ["C", "F"]}}
    kinds |= {"code": {"type": "string", "maxLength": 2}, "days": {"$ref": "#/$defs/days"}}
    schema = {
        "properties": kinds,
        "required": ["text", "days"],
        "$defs": {"days": {"type": "array"}},
    }
    tools, text = [Tool("weather", None, schema), TOOLS[1]], '12 "語"\n</p\\'
    auto, forced = (
        AllowedCalls(call_format(tokenizer, template), tools, x, True, None) for x in (False, True)
    )

    def written(**values):
        arguments = "".join(argument.format(*pair) for pair in values.items())
        return call.format("weather", arguments) + gap + call.format("clock.now", "")

    def parsed(calls, reply):
        assert allows(tokenizer, calls, reply)
        *_, first, (_, arguments), second, last = split(calls, reply)
        assert [first, second, last] == [CALLS[0], *CALLS[2:]]
        return json.loads(arguments)

    loose = "Well.\n" + written(code="12", days="[1, 2]", other="True", more="so")
    assert parsed(auto, loose) == {"code": "12", "days": [1, 2], "other": True, "more": "so"}
    strict = written(text=text, unit="F", code='"12"', days="[]")
    assert parsed(forced, strict) == {"text": text, "unit": "F", "code": "12", "days": []}
    for wrong in written(text=""), written(text="", days="3"), strict.replace("F", "K"):
        assert allows(tokenizer, auto, wrong)
        assert not allows(tokenizer, forced, wrong)


@pytest.mark.parametrize("family", WRITTEN)
def test_each_familys_calls_are_allowed_and_parsed(tokenizer, family):
    form, written = (
        ChatTemplate(tokenizer, templates.FAMILIES[family]).format.calls,
        WRITTEN[family],
    )
    auto, required = (AllowedCalls(form, TOOLS, forced, True, None) for forced in (False, True))
    for calls in auto, required:
        assert allows(tokenizer, calls, written)
        assert split(calls, written) == CALLS
        assert not allows(tokenizer, calls, written.replace("clock", "shell"))
    assert not allows(tokenizer, AllowedCalls(form, TOOLS, False, False, None), written)
    assert allows(tokenizer, auto, written.replace("2}", "9}"))
    assert not allows(tokenizer, required, written.replace("2}", "9}"))

    for plain in '{"name": "Ada"}', " [TOOL <tool <|tool_\n":
        assert allows(tokenizer, auto, plain)
        assert not allows(tokenizer, required, plain)
        assert split(auto, plain) == [("text", plain)]
    if family != "llama3":
        assert allows(tokenizer, auto, f"Let me see.\n\n{written}")
        assert split(auto, f"Let me see.\n\n{written}") == [("text", "Let me see."), *CALLS]

    thought = f"<think>\nNot {written}?\n</think>\n\n{written}"
    assert allows(tokenizer, required, thought, Thinking(Phase.MAYBE))
    assert split(required, thought, Thinking(Phase.MAYBE)) == [
        ("reasoning", f"Not {written}?"),
        *CALLS,
    ]

    written = "<|python_tag|>" * (family == "llama3") + written
    either = AllowedCalls(form, TOOLS, False, True, Grammar.json(SCHEMA))
    assert [allows(tokenizer, either, text) for text in (written, TRICKY, "Hi")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("thinking", "text", "parts"),
    [
        (
            Thinking(Phase.MAYBE),
            "\n<think> a < b </think> c ",
            [("reasoning", "a < b"), ("text", "c ")],
        ),
        (Thinking(Phase.MAYBE), "<think>cut off </thi", [("reasoning", "cut off </thi")]),
        (Thinking(Phase.MAYBE), "<thing> <think>", [("text", "<thing> <think>")]),
        (Thinking(Phase.BEGUN), "a</think>b</think>", [("reasoning", "a"), ("text", "b</think>")]),
        (Thinking.NEVER, "<think>a</think>", [("text", "<think>a</think>")]),
    ],
)
def test_reasoning_is_split_from_the_answer(thinking, text, parts):
    assert split(None, text, thinking) == parts


def test_a_schema_binds_the_answer_and_not_the_reasoning(llm):
    structured = StructuredOutputsParams(json=SCHEMA)
    params = SamplingParams(
        n=4, seed=0, max_tokens=300, structured_outputs=structured, thinking_token_budget=12
    )
    options = {"chat_template": templates.HERMES, "chat_template_kwargs": {"enable_thinking": True}}
    for output in llm.chat([{"role": "user", "content": "Hi"}], params, **options)[0].outputs:
        thought, answer = output.text.split("</think>")
        assert len(thought.encode()) >= 12
        assert not thought.lstrip().startswith("{")
        jsonschema.validate(json.loads(answer), SCHEMA)


@pytest.mark.parametrize("family", [*WRITTEN, "none"])
def test_history_renders_as_the_model_wrote_it(tokenizer, family):
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in (("weather", TRICKY), ("clock.now", ""))
    ]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_weather", "content": "Sunny"},
    ]
    template = ChatTemplate(tokenizer, templates.FAMILIES.get(family))
    text = template.prompt(messages, tools=[tool.for_template() for tool in TOOLS]).text
    assert f"assistant: {WRITTEN.get(family, WRITTEN['hermes'])}<|end|>" in text
    assert "Forecasts" in text
    assert "Sunny" in text
    assert "None" not in text


def test_templates_are_sandboxed(llm):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(OutsizeError, match="unsafe"):
        llm.chat(messages, chat_template="{{ messages.__class__.__mro__ }}")
    with pytest.raises(OutsizeError, match="cannot set chat_template"):
        llm.chat(messages, chat_template_kwargs={"chat_template": "Hi"})
