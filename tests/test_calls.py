"""Calls as models really write them, and arguments as their schemas type them."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
from support import parsing, templates, tiny

from outsize.engine.constraint import Constraint
from outsize.text.calls.grammar import call_grammar
from outsize.text.chat import ChatTemplate
from outsize.text.patterns import atoms
from outsize.text.tools import AllowedCalls, Tool

SOURCES = templates.trl_templates() | templates.OTHERS
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [Tool("f", None, {"properties": {"a": {"type": "string"}}}), Tool("f.g", None, None)]
F, G = ("f", {"a": "1"}), ("f.g", {})
JSON = '{"name": "f", "arguments": {"a": "1"}}'
TAGGED = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>"


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    """Gives a template's form, how its replies start, and its vocabulary."""
    known = {}

    def reading(name):
        if name not in known:
            tokenizer = templates.tokenizer_for(tmp_path_factory.mktemp("tags"), SOURCES[name])
            template = ChatTemplate(tokenizer)
            known[name] = (
                template.format.calls,
                template.prompt(HI).thinking,
                parsing.vocabulary_of(tokenizer),
            )
        return known[name]

    return reading


STRAYS = [
    ("qwen3", f"<tool_call>{JSON}</tool_call>", "", [F]),
    ("qwen3", f"<tool_call>\n{json.dumps(json.loads(JSON), indent=4)}\n</tool_call>\n", "", [F]),
    ("qwen3", '<tool_call>{"arguments":{"a":"1"},"name":"f"}</tool_call>', "", [F]),
    ("qwen3", '<tool_call>{"type":"function","name":"f","parameters":{"a":"1"}}', "", [F]),
    ("qwen3", f'<tool_call>{JSON}\n\n<tool_call> {{"name": "f.g"}} </tool_call>', "", [F, G]),
    ("qwen3", f"So.<tool_call>{JSON}</tool_call> And.\n<tool_call>{JSON}", "So.\n\nAnd.", [F, F]),
    ("qwen3", f"\n{JSON}", "", [F]),
    ("qwen3", '{"name": "Ada", "arguments": {}}', '{"name": "Ada", "arguments": {}}', []),
    ("qwen3_coder", TAGGED, "", [F]),
    ("qwen3_coder", f"<tool_call>{TAGGED.replace(chr(10), '')}</tool_call>Done.", "Done.", [F]),
    ("qwen3_5_think", f"Hm.\n<tool_call>\n{TAGGED}\n</tool_call>", "", [F]),
    (
        "glm4moe",
        "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><tool_call>f.g",
        "",
        [F, G],
    ),
    (
        "glm4_7",
        "</think><tool_call> f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        "",
        [F],
    ),
    (
        "llama3_2",
        '<|python_tag|>{"type": "function", "name": "f", "arguments": {"a": "1"}}',
        "",
        [F],
    ),
    ("llama3_2", f"{JSON}\n{JSON}", "", [F, F]),
    ("llama3_2", f"As in {JSON}", f"As in {JSON}", []),
    ("phi4_mini", f"import functools\nfunctools[{JSON},{JSON}]", "import functools", [F, F]),
    ("mistral_medium_3_5", '[TOOL_CALLS] f[CALL_ID]abc[ARGS] {"a": "1"}', "", [F]),
    ("call ids", '[TOOL_CALLS]f[ARGS]{"a": "1"}', "", [F]),
    ("ids last", f'[TOOL_CALLS] [{JSON[:-1]}, "id": "a1"}},\n{JSON}]', "", [F, F]),
    ("ids last", f"[TOOL_CALLS]{JSON}", "", [F]),
    (
        "olmo3_instruct",
        "<function_calls>\nf( a = '\\x31', )\n\nf.g()\n</function_calls>",
        "",
        [F, G],
    ),
    ("gemma4", '<|tool_call>call:f{"a": "1"}<tool_call|>', "", [F]),
    (
        "lfm2_2_5",
        """<|tool_call_start|>[f(a='g('x', 'y')')]<|tool_call_end|>""",
        "",
        [("f", {"a": "g('x', 'y')"})],
    ),
]


@pytest.mark.parametrize(("name", "reply", "text", "called"), STRAYS)
def test_what_is_plainly_a_call_is_one(reading, name, reply, text, called):
    form, thinking, vocabulary = reading(name)
    calls = AllowedCalls(form, TOOLS, False, True, None)
    assert parsing.message(calls, reply, thinking)[1:] == (text, called)
    assert parsing.allows(vocabulary, calls, reply, thinking)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "llama3_2", "kimi"])
def test_a_call_of_a_tool_that_was_not_given_is_not_one(reading, name):
    form, thinking, _ = reading(name)
    reply, calls = (
        form.write([("h", {"a": "1"})]).strip(),
        AllowedCalls(form, TOOLS, False, True, None),
    )
    assert parsing.message(calls, reply, thinking) == ("", reply, [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_hundreds_of_tools_can_be_forced(reading, name):
    form, thinking, vocabulary = reading(name)
    schema = {"properties": {key: {"type": "string"} for key in ("a", "path", "text", "mode")}}
    calls = AllowedCalls(
        form, [Tool(f"mcp__server__{n}", None, schema) for n in range(500)], True, True, None
    )
    assert parsing.allows(vocabulary, calls, form.write([("mcp__server__7", F[1])] * 2), thinking)


class Place(pydantic.BaseModel):
    lines: list[str]


class Order(pydantic.BaseModel):
    code: str | None
    note: str | None
    place: Place | None
    count: int | list[int]
    either: str | bool


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (
            Order.model_json_schema(),
            {
                "code": "12",
                "note": "None",
                "place": "{'lines': ['1']}",
                "count": "3",
                "either": "3",
            },
            {"code": "12", "note": None, "place": {"lines": ["1"]}, "count": 3, "either": "3"},
        ),
        (
            {
                "allOf": [{"$ref": "#/definitions/a~1b"}],
                "definitions": {"a/b": {"properties": {"x": {"const": "1"}}}},
            },
            {"x": "1"},
            {"x": "1"},
        ),
        ({"properties": {"x": {"enum": ["1", "true"]}}}, {"x": "true"}, {"x": "true"}),
        ({"properties": {"x": {"oneOf": [{"format": "date"}]}}}, {"x": "2020"}, {"x": "2020"}),
        ({"additionalProperties": {"type": "string"}}, {"x": "[]"}, {"x": "[]"}),
        (
            {"properties": {"x": {"type": "number"}}},
            {"x": "NaN", "y": '"a"'},
            {"x": "NaN", "y": '"a"'},
        ),
        ({"properties": {"x": {"anyOf": [{"$ref": "#/properties/x"}] * 9}}}, {"x": "1"}, {"x": 1}),
    ],
)
def test_tagged_values_take_their_types_from_the_whole_schema(reading, schema, written, expected):
    form, thinking, _ = reading("qwen3_coder")
    values = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in written.items())
    calls = AllowedCalls(form, [Tool("f", None, schema)], False, True, None)
    assert parsing.message(calls, f"<function=f>\n{values}</function>", thinking)[2] == [
        ("f", expected)
    ]


STRICT = {
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"anyOf": [{"enum": ["1", "b"]}, {"type": "null"}]},
        "days": {"$ref": "#/$defs/days"},
        "sure": {"type": "boolean"},
    },
    "required": ["days", "code"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 2}},
}
FORMS = ["qwen3", "qwen3_coder", "glm4_7", "deepseekv3_v4", "deepseekv4_1_flash", "gemma4"]
FORMS += ["lfm2_2_5", "lfm2_v2", "olmo3_instruct", "llama3_2", "phi4_mini", "muse_spark", "inkling"]
FORMS += ["kimi", "call ids", "ids last"]


def scribble(vocabulary, constraint, guide, rng):
    """Any text that the grammar allows, drawn now and then back to a guide, so that it ends."""
    tokens, tokenizer = [], vocabulary.tokenizer
    follows = {(): guide[:1]}
    for n, at in itertools.product((12, 4, 1), range(1, len(guide))):
        follows.setdefault(tuple(guide[max(0, at - n) : at]), []).append(guide[at])
    while len(tokens) < 500:
        allowed = constraint.allowed()
        if constraint.complete or (allowed[tiny.EOS] and len(tokens) > 30):
            return tokenizer.decode(tokens)
        ahead = (token for n in (12, 4, 1) for token in follows.get(tuple(tokens[-n:]), ()))
        likely = [token for token in ahead if allowed[token]][: rng.choice([1, 1, 3])]
        others = [token for token in guide if allowed[token]] or [*np.flatnonzero(allowed)]
        token = int(rng.choice(likely if likely and rng.random() < 0.95 else others))
        if token == tiny.EOS:
            return tokenizer.decode(tokens)
        constraint.advance(token)
        tokens.append(token)
    return None


@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", FORMS)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(reading, name, count):
    (form, thinking, vocabulary), rng, checked = reading(name), random.Random(0), 0
    given = {"text": "a'\"\\ ,)", "code": "12", "unit": "1", "days": [1, "x"], "sure": True}
    written = "</think>" * (thinking.phase.name == "BEGUN") + form.write([("f", given)])
    guide = vocabulary.tokenizer.encode(written, False)
    for required, strict in [(True, True), (False, True), (False, False)] * count:
        calls = AllowedCalls(
            form, [Tool("f", None, STRICT, strict), TOOLS[1]], required, False, None
        )
        constraint = Constraint.of(
            vocabulary, call_grammar(calls, thinking.markers), thinking, None
        )
        if (text := scribble(vocabulary, constraint, guide, rng)) is not None:
            called = parsing.message(calls, text, thinking)[2]
            assert len(called) == 1 if required else len(called) <= 1, text
            for tool, arguments in called:
                jsonschema.validate(arguments, STRICT if strict and tool == "f" else {})
                checked += 1
    assert checked >= count // 4


@pytest.mark.parametrize("count", [10, pytest.param(400, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", [*FORMS, "laguna"])
def test_a_damaged_reply_has_the_same_parts_however_it_is_cut(reading, name, count):
    (form, thinking, _), rng = reading(name), random.Random(0)
    own, called = thinking.markers, form.write([("f", {"a": "1 '", "b": [{"c": None}]}), G])
    text = f"{own.reasoning_open}Hm{own.reasoning_close}{own.answer_open}So.{own.preamble_close}"
    for _ in range(count):
        words = atoms(rng.choice([text + called, called + "And" + called, text]))
        for _ in range(3):
            words[(at := rng.randrange(len(words))) : at + rng.randrange(3)] = [rng.choice(words)]
        reply = "".join(words[: rng.choice([None, rng.randrange(len(words))])])
        parsing.split(AllowedCalls(form, TOOLS, False, True, None), reply, thinking)


def test_a_schema_with_many_arguments_is_enforced_in_any_order(reading):
    (form, thinking, vocabulary), keys = reading("gemma4"), [f"k{n}" for n in range(70)]
    schema = {"properties": dict.fromkeys(keys, {"type": "integer"}), "required": keys[:66]}  # noqa: RUF024
    calls = AllowedCalls(form, [Tool("f", None, schema)], True, True, None)
    for given, allowed in (
        (keys[63::-1] + keys[64:], True),
        (keys[:65], False),
        (keys[:1] + keys, False),
    ):
        reply = f"<|tool_call>call:f{{{','.join(f'{key}:1' for key in given)}}}<tool_call|>"
        assert parsing.allows(vocabulary, calls, reply, thinking) == allowed


def test_a_response_template_gives_what_the_chat_template_does_not_show(tmp_path):
    tokenizer = templates.tokenizer_for(tmp_path, SOURCES["smollm2"])
    tokenizer.backend.response_template = {
        "start_anchor": "assistant\n",
        "fields": {
            "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
            "tool_calls": {
                "open_pattern": r"<do (?P<name>\w+)>",
                "close": "</do>",
                "content": "json",
                "repeats": True,
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
        },
    }
    template, reply = ChatTemplate(tokenizer), '<plan>Hm.</plan>\n<do f>{"a": "1"}</do>'
    theirs = tokenizer.backend.parse_response(reply, prefix="assistant\n")
    called = [tuple(call["function"].values()) for call in theirs["tool_calls"]]
    calls = AllowedCalls(template.format.calls, TOOLS, False, True, None)
    assert parsing.message(calls, reply, template.prompt(HI).thinking) == ("Hm.", "", called)
    assert (theirs["thinking"], called) == ("Hm.", [F])
