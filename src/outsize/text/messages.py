"""Checks the messages that clients send, and gives them one shape."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from outsize.errors import InputError

Message = Mapping[str, Any]  # As a caller gives it.
Turn = dict[str, Any]  # A message in the one shape that `plain_turns` gives.

INSTRUCTING = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates differ.


def plain_turns(messages: Sequence[Message]) -> list[Turn]:
    """The messages with text for content and objects for arguments.

    Every call has an id. A result that names none answers the earliest call that is still waiting.
    """
    turns, count = [_plain(message) for message in messages], 0
    waiting: list[str] = []
    for turn in turns:
        if turn["role"] == "tool":
            answered = str(turn.get("tool_call_id") or next(iter(waiting), ""))
            turn["tool_call_id"] = answered
            with suppress(ValueError):
                waiting.remove(answered)
        elif "tool_calls" in turn:
            for call in turn["tool_calls"]:
                call["id"], count = call["id"] or f"call_{count}", count + 1
            waiting = [call["id"] for call in turn["tool_calls"]]
    return turns


def with_instructions(
    messages: Sequence[Message], text: str | None, first: bool = False
) -> list[Turn]:
    """Adds to the system message, or makes one: many templates take only one, at the start."""
    turns = [dict(message) for message in messages]
    if not text:
        return turns
    if turns and turns[0].get("role") in INSTRUCTING:
        own = text_of(turns.pop(0).get("content"))
        text = f"{text}\n\n{own}" if first else f"{own}\n\n{text}"
    return [{"role": "system", "content": text}, *turns]


def text_of(content: object) -> str:
    """A message's content, which may be a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("A message's content must be a string, or a list of text parts.")
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = str(part.get("type"))[:40] if isinstance(part, Mapping) else "unknown"
            raise InputError(f"A message has a part that is not text ({kind}). Send text only.")
    return "\n".join(map(str, texts))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def tool_call(call_id: object, name: object, arguments: object) -> dict[str, Any]:
    """A call in OpenAI's form."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reasoning_of(message: Message) -> str:
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    if not isinstance(reasoning, str):
        raise InputError("A message's reasoning must be a string.")
    return reasoning


def with_reasoning(turn: Message, reasoning: str) -> Turn:
    rest = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    return rest | dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning)


def _plain(message: Message) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('Each message must be like {"role": "user", "content": "Hello"}.')
    turn = {name: value for name, value in message.items() if value not in (None, [])}
    content = turn.get("content", "" if turn["role"] != "user" else None)
    if turn["role"] == "assistant":
        reasoning = reasoning_of(turn)
        if isinstance(content, list):  # Mistral's clients send reasoning as a part.
            thoughts = [part for part in content if _is_thought(part)]
            reasoning = reasoning or "".join(text_of(part.get("thinking")) for part in thoughts)
            content = [part for part in content if not _is_thought(part)]
        turn = with_reasoning(turn, reasoning)
    turn["content"] = text_of(content)
    if "tool_calls" in turn:
        try:
            turn["tool_calls"] = [_plain_call(call) for call in turn["tool_calls"]]
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError("Each of tool_calls needs a function with a name.") from error
    return turn


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _plain_call(call: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    return tool_call(str(call.get("id") or ""), "" + name, arguments_object(arguments))


def arguments_object(arguments: object) -> Mapping[str, Any]:
    """As much of a call's arguments as was written, though it was cut off, or is not JSON."""
    value = arguments
    for _ in range(2):  # Some encode it twice.
        value = _decoded(value) if isinstance(value, str) and value.strip() else value
    if isinstance(value, Mapping):
        return value
    return {"arguments": value} if value and str(value).strip() else {}


def _decoded(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    from pydantic_core import from_json

    with suppress(ValueError, TypeError):
        return from_json(text, allow_partial="trailing-strings")
    return text
