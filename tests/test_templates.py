"""Every chat template that TRL ships, against what `transformers` renders with it."""

import itertools
import json
import os
import random
import re

import pytest
from support import parsing, templates

from outsize.text.chat import ChatTemplate
from outsize.text.tools import AllowedCalls, Tool
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.shapes import read_row

SOURCES = templates.trl_templates()
FEW = {"gemma", "qwen3_8", "mistral_large_4", "gptoss", "deepseekv3_v5", "phi4_mini", "smollm2"}
FEW_BY_DEFAULT = [pytest.param(n, marks=() if n in FEW else pytest.mark.thorough) for n in SOURCES]
# What ends an answer, and what ends calls, by the start of the template's name.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4_v2|gemma4_v6": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava|mistral|olmo|tinyllama": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
FORECAST = {
    "type": "object",
    "properties": {
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Its code"},
        "city": {"type": "string", "description": "Where"},
        "days": {"$ref": "#/$defs/Days", "description": "When"},
        "exact": {"type": "boolean", "description": "How"},
        "unit": {"type": "string", "enum": ["1", "2"], "description": "Which"},
    },
    "required": ["city"],
    "$defs": {"Days": {"type": "array", "items": {"type": "number"}}},
}
TOOLS = [Tool("weather", "Forecasts", FORECAST), Tool("weather_now", "Observes", None)]
OFFERED = [tool.for_template() for tool in TOOLS]
GIVEN = {
    "zip": "75001",
    "city": 'a "b" {c} <d>\n語 e\\f',
    "days": [1, 2.5],
    "exact": True,
    "unit": "2",
}
ROLES = dict(
    zip("sduact", ["system", "developer", "user", "assistant", "assistant", "tool"], strict=True)
)
CALLS = [("weather", GIVEN), ("weather_now", {})]
ASKED, REASONING, ANSWER = (
    {"role": "user", "content": "Rain?"},
    "Let me see.\n\n1 < 2.",
    "It will rain.",
)


@pytest.fixture(scope="module")
def shared_tokenizer(tmp_path_factory):
    return templates.tokenizer_for(tmp_path_factory.mktemp("tags"), *SOURCES.values())


@pytest.fixture
def tokenizer(shared_tokenizer, name):
    shared_tokenizer.backend.chat_template = SOURCES[name]
    return shared_tokenizer


def assistant(reasoning, content, calls):
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    turn["tool_calls"] = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {key: value for key, value in turn.items() if value or key == "content"}


def rendered(backend, turns, **options):
    """By `transformers` alone, from whichever shape of content and arguments the template takes."""
    encoded = json.loads(json.dumps(turns))
    for call in encoded[-1].get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for shape in turns, encoded, as_parts:
        try:
            text = backend.apply_chat_template(shape, tokenize=False, **options)
        except Exception:
            continue
        if ASKED["content"] in text:
            return text
    return ""


def written_replies(name, backend, messages):
    """Each message that the template can render, its options, and the text that a model writes for
    it, through the end of the turn."""
    ends = next(ends for start, ends in ENDS.items() if re.match(start, name))
    for reasoning, content, calls in messages:
        if name == "gptoss" and content and calls:
            continue  # Its template writes text before a call as reasoning.
        variables = dict.fromkeys(["enable_thinking", "thinking"], bool(reasoning))
        options = variables | {"tools": OFFERED if calls else None}
        prompt = rendered(backend, [ASKED], add_generation_prompt=True, **options)
        text = rendered(backend, [ASKED, assistant(reasoning, content, calls)], **options)
        shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
        reply = text[len(shared if shared == prompt else re.sub("<[^>]*$", "", shared)) :]
        end = ends[-1 if calls else 0]
        if reasoning not in reply and name.startswith(("deepseek_r1", "olmo3_think")):
            # These leave reasoning to the content, or strip it.
            opening = "" if "<think>" in prompt else "<think>\n"
            closing = "\n</think>\n\n" if "deepseek" in name else "</think>"
            reply = opening + reasoning + closing + reply
        if all(part in reply for part in (reasoning, content, *(name for name, _ in calls))):
            yield (reasoning, content, calls), variables, reply.partition(end)[0], end


def without_ids(text):
    """Mistral's older templates take ids of one shape only, so those are made anew."""
    return re.sub(r'"id": "[0-9a-z]{9}"', '"id": ""', text)


MESSAGES = [("", ANSWER, []), (REASONING, ANSWER, []), ("", "", CALLS[:1]), ("", "", CALLS)]
ALL_MESSAGES = [
    (reasoning, content, calls)
    for reasoning in ("", REASONING)
    for content, calls in itertools.product(["", ANSWER], [[], CALLS[:1], CALLS])
    if content or calls
]


@pytest.mark.parametrize(
    "messages", [MESSAGES, pytest.param(ALL_MESSAGES, marks=pytest.mark.thorough)], ids=["", "all"]
)
@pytest.mark.parametrize("name", SOURCES)
def test_a_reply_parses_back_and_is_just_what_is_trained(name, tokenizer, messages):
    row_tokenizer = RowTokenizer(tokenizer, 20_000)
    template, vocabulary, count = row_tokenizer.template, parsing.vocabulary_of(tokenizer), 0
    for message, variables, reply, end in written_replies(name, tokenizer.backend, messages):
        tools, count = OFFERED if message[2] else None, count + 1
        row = {"messages": [ASKED, assistant(*message)], "tools": tools}
        conversation = read_row(row, {}, True)[1]._replace(variables=variables)
        (example,) = row_tokenizer.tokenize(conversation).examples
        trained = tokenizer.decode(example.tokens[example.trained].tolist())
        assert without_ids(trained) == without_ids(reply) + end
        assert tokenizer.backend.convert_tokens_to_ids(end) in template.end_token_ids

        prompt = template.prompt([ASKED], tools=tools, variables=variables)
        if prompt.text.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = f"</think>{reply}"  # The model has to close what its prompt opened.
        reply += end * (end == "<|call|>")
        # A forced call has no text before it, and JSON in its schema's order, which Inkling sorts.
        for forced in (False, True)[: 1 + (not message[1] and name != "inkling")]:
            calls = AllowedCalls(template.format.calls, TOOLS, forced, True, None)
            assert parsing.message(calls if tools else None, reply, prompt.thinking) == message
            assert not tools or parsing.allows(vocabulary, calls, reply, prompt.thinking), (
                forced,
                reply,
            )
    assert count


def conversation(shape):
    """A turn for each letter, with a word of its own. A call's arguments are cut off."""
    turns, call_id = [], "none"
    for place, letter in enumerate(shape):
        turn = {"role": ROLES[letter.lower()], "content": f"W{place}W" * letter.islower()}
        if letter == "c":
            call_id, function = (
                f"id{place}",
                {"name": "weather", "arguments": f'{{"city": "W{place}W'},
            )
            turn = {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}
        turns.append(turn | {"tool_call_id": call_id} if letter == "t" else turn)
    return turns


@pytest.mark.parametrize("name", FEW_BY_DEFAULT)
def test_no_order_of_turns_is_refused_and_no_text_is_lost(name, tokenizer):
    template, rng = ChatTemplate(tokenizer), random.Random(name)
    for _ in range(30):
        shape = "".join(rng.choices("sduuuaaccttUA", k=rng.randint(1, 7)))
        variables = {"reasoning_effort": rng.choice(["none", "minimal", "medium", "max"])}
        text = template.escaped(
            conversation(shape), tools=rng.choice([None, OFFERED]), variables=variables
        )
        assert all(f"W{n}W" in text for n, letter in enumerate(shape) if letter.islower()), shape


@pytest.mark.parametrize("name", ["gptoss", "qwen3_coder_v2"])
def test_a_schema_that_trips_the_template_is_still_shown(name, tokenizer):
    schema = {"properties": {"level": {"enum": [1, 2], "default": 1}, "anything": True}}
    text = ChatTemplate(tokenizer).escaped([ASKED], tools=[Tool("f", "", schema).for_template()])
    assert "level" in text
    assert "anything" in text


@pytest.mark.parametrize("name", FEW_BY_DEFAULT)
def test_the_exported_template_prompts_as_training_did(name, tokenizer):
    template = ChatTemplate(tokenizer)
    if not (source := template.source_with_tools()):
        assert "Forecasts" in rendered(tokenizer.backend, [ASKED], tools=OFFERED)
        return
    results = [{"role": "tool", "content": "Wet", "tool_call_id": f"call{n:05}"} for n in range(2)]
    turns = [ASKED, assistant("", "So.", CALLS), *results, assistant("", ANSWER, []), ASKED]
    for given in turns, [{"role": "system", "content": "Be brief."}, *turns]:
        options = {"tools": OFFERED, "add_generation_prompt": True}
        assert rendered(
            tokenizer.backend, given, chat_template=source, **options
        ) == template.escaped(given, **options)
    assert rendered(tokenizer.backend, [ASKED], chat_template=source) == rendered(
        tokenizer.backend, [ASKED]
    )
