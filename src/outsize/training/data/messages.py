"""Messages and tools, from the forms of ShareGPT, LLaMA-Factory and others to OpenAI's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from outsize.errors import InputError
from outsize.text.image_parts import MessageImages, is_image
from outsize.text.messages import Turn
from outsize.training.data import row_images
from outsize.training.data.cells import as_number, column_key, is_blank, structured

MAX_TURNS = 2048
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_CALLERS = ("function_call", "function-call", "tool_call")  # Speakers whose text is a call.
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "function-response", "tool_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
# OpenAI's, LLaMA-Factory's, Axolotl's and others' fields for whether a message is trained.
_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_PARTIAL_MASKS = ("train_detail", "training_detail", "mask")
_SCHEMA_OBJECTS = ("function", "parameters", "properties", "items")
_MESSAGE = re.compile(r"""\s*\[[\s"']*\{[\s\\]*["']""")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def trainable(images: MessageImages | None) -> str:
    return f"only text {'' if images is None else 'and images '}can be trained"


def as_messages(value: Any) -> list[Any] | None:
    """The list of messages that a cell holds, if it holds one. Other JSON is just text."""
    if not isinstance(value, str):
        return [value] if isinstance(value, dict) else value if isinstance(value, list) else None
    if not _MESSAGE.match(value):
        return None
    try:
        messages: list[Any] = structured(value, "a list of messages")
        fields = _fields(messages[0])
    except InputError:
        if re.match(r"""[\s\["'{]*(role|content)["']\s*:""", value):
            raise
        return None
    is_message = column_key(fields.get("from", fields.get("role"))) in _SPEAKERS
    return messages if is_message and fields.keys() & {"content", "value", "tool_calls"} else None


def read_turns(messages: Any, name: str, images: MessageImages | None = None) -> list[Turn]:
    messages = structured(messages, name)
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_TURNS:
        raise InputError(f"{name} must be a list of 1 to {MAX_TURNS:,} messages.")
    turns: list[Turn] = []
    for message in messages:
        fields = _fields(message)
        speaker = fields.pop("from", fields.get("role"))
        if column_key(speaker) not in _SPEAKERS:
            raise InputError(
                f"each of {name} needs a role of system, user, assistant or tool, not "
                f"{str(speaker)[:40]!r}."
            )
        new = _read_turn(fields, column_key(speaker), name, images)
        if column_key(speaker) in _CALLERS and turns and _continues(turns[-1], new):
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *new["tool_calls"]]
        else:
            turns.append(new)
    return turns


def read_tools(tools: Any) -> Any:
    listed = [_decoded(tool, True) for tool in _listed(structured(tools, "tools") or None)]
    return [tool if callable(tool) else _wrapped(tool) for tool in listed] or None


def _wrapped(tool: Any) -> Any:
    """LLaMA-Factory leaves out the wrapper that tools have when the model is served."""
    if not (isinstance(tool, dict) and isinstance(tool.get("function", tool), dict)):
        raise InputError('tools must be a list like [{"name": "f", "parameters": {}}].')
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def is_trained(turn: Turn) -> bool:
    """Whether a turn is trained. A weight or a mask that says more than yes or no is refused."""
    for field in _PARTIAL_MASKS:
        if turn.get(field):
            raise InputError(
                f"a message has {field}, but can only be trained whole or not at all. Give it a "
                "weight of 1 or 0 instead."
            )
    weights = {field: as_number(turn[field]) for field in _WEIGHTS if field in turn}
    if turn["role"] != "assistant":
        if asking := [field for field in ("train", "training", "loss") if weights.get(field)]:
            raise InputError(
                f"a {turn['role']} message has {asking[0]} set, but only the assistant's can be "
                "trained. Remove it, or give the row as text."
            )
        return False
    for field, weight in weights.items():
        if weight not in (0, 1):
            raise InputError(
                f"a message's {field} must be 0 or 1, not {str(turn[field])[:40]!r}. To give a "
                "row more weight, repeat it."
            )
    has_reply = bool(turn.get("content") or turn.get("tool_calls"))
    return has_reply and all(weights.values()) and not as_number(turn.get("masked"))


def without_padding(turns: list[Turn], tools: Any, messages: list[Any]) -> Any:
    """Gives the tools, and mends the calls of `turns`, without the nulls that Arrow adds.

    It gives every object in a column the keys of all the others, and `datasets` writes those to
    JSON too. The sign of it is a null where no writer would put one."""
    functions = [tool.get("function") for tool in tools or () if isinstance(tool, dict)]
    declared = {
        str(function.get("name")): properties
        for function in functions
        if isinstance(function, dict)
        and isinstance(parameters := function.get("parameters"), dict)
        and isinstance(properties := parameters.get("properties"), dict)
    }
    padded = any(None in properties.values() for properties in declared.values()) or any(
        isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", 0) is None
        for each in messages
    )
    for function in (call["function"] for each in turns for call in each.get("tool_calls", ())):
        if isinstance(arguments := function["arguments"], dict):
            real = declared.get(function["name"], arguments)
            kept = {k: v for k, v in arguments.items() if v is not None or k in real}
            function["arguments"] = _without_nulls(kept) if padded else kept
    return _without_nulls(tools) if padded else tools


def _decoded(value: Any, is_object: bool, holds_objects: bool = False) -> Any:
    """`datasets` stores as JSON whichever part of a tool differs from one tool to another."""
    if is_object and isinstance(value, str) and value.lstrip().startswith("{"):
        value = structured(value, "tools")
    if not isinstance(value, dict):
        return value
    return {
        name: _decoded(item, holds_objects or name in _SCHEMA_OBJECTS, name == "properties")
        for name, item in value.items()
    }


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _fields(message: Any) -> dict[str, Any]:
    """`datasets` stores each message as JSON where they differ in their fields."""
    if isinstance(message, str) and message.lstrip().startswith("{"):
        message = structured(message, "a message")
    given = message.items() if isinstance(message, Mapping) else ()
    return {column_key(field): value for field, value in given if value is not None}


def _read_turn(fields: Turn, speaker: str, name: str, images: MessageImages | None) -> Turn:
    fields["role"] = _SPEAKERS[speaker]
    if "value" in fields:
        fields.setdefault("content", fields.pop("value"))
    if images is not None:
        _mark_images(fields, images)
    if media := [field for field in MEDIA if not is_blank(fields.get(field))]:
        raise InputError(f"a message of {name} has {media[0]}, but {trainable(images)}.")
    calls = _listed(structured(fields.pop("tool_calls", None), "tool_calls"))
    calls += _listed(fields.pop("function_call", None))
    content = fields.get("content")
    if speaker in _CALLERS and not calls:
        fields["content"], calls = _spoken_calls(content, speaker)
    elif isinstance(content, list) and (fields["role"] != "tool" or _are_parts(content)):
        calls += _read_parts(fields, content)
    elif content is not None and not isinstance(content, str):
        if isinstance(content, dict) and fields["role"] != "tool":
            raise InputError(f"a message of {name} has an object for content, but needs text.")
        fields["content"] = json.dumps(content, ensure_ascii=False, default=str)
    if calls:
        fields["tool_calls"] = [_call(call) for call in calls]
    elif "content" not in fields:
        raise InputError(f"a message of {name} has no content.")
    return fields


def _mark_images(fields: Turn, images: MessageImages) -> None:
    """Those among its parts, and before them any in a field of their own."""
    own = (x for name in row_images.COLUMNS for x in row_images.as_list(fields.pop(name, None)))
    parts: list[Any] = [{"type": "image", "image": each} for each in own]
    content = fields.get("content")
    parts += content if isinstance(content, list) else [content] * isinstance(content, str)
    if not any(map(is_image, parts)):
        return

    def as_text(part: Any) -> str:
        part = {"text": part} if isinstance(part, str) else _fields(part)
        if is_image(part):
            return row_images.stand_in(part, images)
        if not _is_text_part(part := {"text": part.get("value"), **part}):
            raise InputError(f"a message has a part of another kind, but {trainable(images)}.")
        return str(part["text"])

    fields["content"] = "".join(map(as_text, parts))


def _continues(last: Turn, new: Turn) -> bool:
    """Whether a turn of calls belongs to the reply before it."""
    same_weights = all(last.get(field) == new.get(field) for field in _WEIGHTS)
    return last["role"] == "assistant" and same_weights and not new["content"]


def _spoken_calls(content: Any, speaker: str) -> tuple[str, list[Any]]:
    """ShareGPT's calls are the turn's text, which may begin with reasoning."""
    said = ""
    if isinstance(content, str):
        thought, end, rest = content.partition("</think>")
        if end and not thought.lstrip().startswith(("{", "[")):
            said, content = thought + end, rest
        if not content.lstrip().startswith(("{", "[")) and _TAGGED_CALL.search(content):
            said, content = said + _TAGGED_CALL.sub("", content), _TAGGED_CALL.findall(content)
    if not (calls := _listed(structured(content, f"a {speaker} turn"))):
        raise InputError(f"a {speaker} turn has no call.")
    return said.strip(), calls


def _are_parts(content: list[Any]) -> bool:
    """A tool's result may be any list."""
    return all(
        isinstance(part, str) or (isinstance(part, dict) and part.keys() & {"type", "text"})
        for part in content
    )


def _read_parts(fields: Turn, parts: list[Any]) -> list[Any]:
    """LLaMA-Factory's parts are keyed `value`, and may be reasoning or calls. Gives the calls."""
    if all(isinstance(part, str) or _is_text_part(part) for part in parts):
        return []
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in map(_fields, parts):
        kind = part.get("type", "text")
        value = part.get("value", part.get("text", part.get("content")))
        if str(kind) not in found or not (isinstance(value, str) or kind == "tool_call"):
            raise InputError(f"a message has a part that is not text ({str(kind)[:40]}).")
        found[kind].append(value)
    fields["content"] = "".join(found["text"])
    if found["reasoning"]:
        fields["reasoning_content"] = "".join(found["reasoning"])
    return found["tool_call"]


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and str(part.get("type") or "text").endswith("text")


def _call(given: Any) -> dict[str, Any]:
    call = _fields(given.strip() if isinstance(given, str) else given)
    function = _fields(call["function"]) if "function" in call else call
    if not isinstance(name := function.get("name"), str):
        raise InputError("each tool call needs a function with a name, and arguments in JSON.")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = structured(arguments, f"the arguments of {name[:40]}") or {}
    own_id = {"id": call["id"]} if "id" in call else {}
    return own_id | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _listed(value: Any) -> list[Any]:
    return [] if is_blank(value) else list(value) if isinstance(value, list) else [value]
