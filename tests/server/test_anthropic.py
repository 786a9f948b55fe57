"""Anthropic's SDK against a real server process."""

import anthropic
import jsonschema
import openai
import pytest
from support.requests import HELLO, SCHEMA

TOOLS = [{"name": "weather", "description": "Forecasts", "input_schema": SCHEMA}]


@pytest.fixture
def ask(claude):
    def whole_and_streamed(messages=HELLO, **fields):
        fields = {"model": "tiny", "messages": messages, "max_tokens": 400} | fields
        whole = claude.messages.create(**fields, extra_body={"seed": 0})
        with claude.messages.stream(**fields, extra_body={"seed": 0}) as stream:
            streamed = stream.get_final_message()
        assert essence(streamed) == essence(whole)
        return whole

    return whole_and_streamed


def essence(message):
    fields = {"type", "text", "thinking", "name", "input"}
    blocks = [block.model_dump(include=fields) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def test_text(ask, claude, client):
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    message = ask(system=system, max_tokens=12)
    expected = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "system", "content": "Be brief"}, *HELLO],
        max_tokens=12,
        seed=0,
    )
    text = message.content[0].text
    assert text == expected.choices[0].message.content
    assert message.stop_reason == "max_tokens"
    counted = claude.messages.count_tokens(model="tiny", messages=HELLO, system=system).input_tokens
    usage = ask(system=system, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 0
    assert (
        usage.input_tokens + usage.cache_read_input_tokens
        == counted
        == expected.usage.prompt_tokens
    )

    letter = next(letter for letter in text if letter.isascii())
    stopped = ask(system=system, stop_sequences=[letter])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", letter)


def test_thinking_tools_and_their_results(ask):
    thinking = {"type": "enabled", "budget_tokens": 8}
    message = ask(tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}, thinking=thinking)
    thought, call = message.content
    assert (thought.type, call.name, message.stop_reason) == ("thinking", "weather", "tool_use")
    jsonschema.validate(call.input, SCHEMA)

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "9"}],
    }
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    format = {"format": {"type": "json_schema", "schema": {"enum": ["done"]}}}
    final = ask([*HELLO, *turns], tools=TOOLS, tool_choice={"type": "none"}, output_config=format)
    assert (final.content[0].text, final.stop_reason) == ('"done"', "end_turn")


def test_a_last_assistant_turn_is_continued(ask, client):
    message = ask([*HELLO, {"role": "assistant", "content": "Well"}], max_tokens=6)
    prompt = "user: Hello<|end|>\nassistant: Well"
    expected = client.completions.create(model="tiny", prompt=prompt, max_tokens=6, seed=0)
    assert message.content[0].text == expected.choices[0].text


def test_an_image_is_refused(ask):
    image = {"type": "image", "source": {"type": "url", "url": "cat.png"}}
    with pytest.raises(anthropic.BadRequestError, match="image is not supported"):
        ask([{"role": "user", "content": [image]}])


def test_an_overflow_is_worded_as_gateways_expect(claude, client):
    """LiteLLM looks for these words, and Claude Code reads the numbers."""
    long = [{"role": "user", "content": "x" * 30_000}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 30022 tokens > 30000"):
        claude.messages.create(model="tiny", messages=long, max_tokens=1)
    for attempt in (
        lambda: client.chat.completions.create(model="tiny", messages=long),
        lambda: client.responses.create(model="tiny", input=long),
        lambda: client.completions.create(model="tiny", prompt="x" * 70_000),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            attempt()
        assert "This model's maximum context length is 30000 tokens" in str(refusal.value)
        assert refusal.value.code == "context_length_exceeded"
