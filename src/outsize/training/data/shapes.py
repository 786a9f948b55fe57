"""Recognises a row's columns, and makes it a conversation or a text."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from outsize.errors import InputError

# The columns that each shape needs. The first that a row has is taken.
SHAPES = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "user and assistant": ("user", "assistant"),
    "Alpaca": ("instruction", "output"),
    "prompt and completion": ("prompt", "completion"),
    "text": ("text",),
}
ROLES = (*(name for names in SHAPES.values() for name in names), "input", "system", "tools")
MAX_TURNS = 2048
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')
_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
}


class Conversation(NamedTuple):
    turns: list[dict[str, Any]]
    trained: list[int]  # Places of assistant turns.
    tools: Any = None
    variables: Mapping[str, Any] = {}  # chat_template_kwargs.


class Text(NamedTuple):
    prompt: str
    completion: str


def parse_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """From `user=question,assistant=answer`."""
    pairs: Any = columns or {}
    if isinstance(pairs, str):
        pairs = dict(pair.partition("=")[::2] for pair in pairs.split(","))
    named = {_key(role): _key(name) for role, name in pairs.items()}
    if not all(role in ROLES and name for role, name in named.items()):
        raise InputError(
            "--columns must be like user=question,assistant=answer. The names on the left are: "
            f"{', '.join(ROLES)}."
        )
    return named


def parse_variables(given: object, name: str = "--chat-template-kwargs") -> dict[str, Any]:
    """The variables for a chat template, from an object or its JSON."""
    try:
        variables = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        variables = given
    if variables is not None and not isinstance(variables, Mapping):
        raise InputError(f'{name} must be a JSON object, like {{"enable_thinking": false}}.')
    return {str(key): value for key, value in (variables or {}).items() if value is not None}


def read_row(
    row: object, columns: Mapping[str, str], has_template: bool
) -> tuple[str, Conversation | Text]:
    """Also gives the name of the shape."""
    cells = _cells(row, columns)
    assert isinstance(row, Mapping)
    fitting = [s for s, names in SHAPES.items() if all(cells.get(n) is not None for n in names)]
    asked = [shape for shape, names in SHAPES.items() if columns.keys() & names]
    if not (shape := next((s for s in fitting if s in asked or not asked), None)):
        filled = {name: value for name, value in row.items() if value is not None}
        raise InputError(
            f"the row has {_listed(filled)}, but needs one of: "
            f"{'; '.join(' and '.join(SHAPES[shape]) for shape in asked or SHAPES)}. Name other "
            "columns like --columns user=question,assistant=answer."
        )
    return shape, _shaped(shape, cells, has_template)


def read_prompt(
    row: object, columns: Mapping[str, str], has_template: bool
) -> tuple[str | list[dict[str, Any]], Any, dict[str, Any]]:
    """A text to continue or turns to answer, any tools, and the row's own columns."""
    cells, shapes = _cells(row, columns), ("prompt", "user", "messages", "conversations")
    assert isinstance(row, Mapping)
    asked = [shape for shape in shapes if shape in columns] or shapes
    if not (shape := next((each for each in asked if cells.get(each) is not None), None)):
        filled = {name: value for name, value in row.items() if value is not None}
        raise InputError(
            f"the row has {_listed(filled)}, but needs a prompt, as text or as messages. Name "
            "another column like --columns user=question."
        )
    content, system = cells[shape], _text(cells, "system")
    if shape == "prompt" and isinstance(content, str) and _MESSAGES_AS_JSON.match(content):
        content = _structured(content, shape)
    if shape == "prompt" and not isinstance(content, list):
        content = _text(cells, shape)
    elif shape == "user" and not has_template:
        content = "\n\n".join(filter(None, [system, _text(cells, shape)])) + "\n\n"
    else:
        given = [_turn(shape, _text(cells, shape))] if shape == "user" else content
        content = _turns(_structured(given, shape), shape)
        content = content[:-1] if content[1:] and content[-1]["role"] == "assistant" else content
        content = [_turn("system", system)] * bool(
            system and content[0]["role"] != "system"
        ) + content
    others = {str(name).strip(): value for name, value in row.items() if _key(name) != "prompt"}
    return content, _structured(cells.get("tools") or None, "tools"), others


def _cells(row: object, columns: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError('each row must be an object, like {"text": "Hello"}.')
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if cells.setdefault(_key(name), value) is not value and _key(name) in (
            *ROLES,
            *columns.values(),
        ):
            raise InputError(f"two columns are named {_key(name)}. Rename one.")
    if missing := [name for name in columns.values() if name not in cells]:
        raise InputError(f"there is no column {missing[0]}, only {_listed(row)}.")
    return cells | {role: cells[name] for role, name in columns.items()}


def _text(cells: Mapping[str, Any], name: str) -> str:
    value = cells.get(name)
    if value is not None and type(value) not in (str, int, float):
        raise InputError(f"{name} must be text, not {type(value).__name__}.")
    return "" if value is None else str(value)


def _shaped(shape: str, cells: Mapping[str, Any], has_template: bool) -> Conversation | Text:
    text = partial(_text, cells)
    context: list[dict[str, Any]] = []
    if shape == "text":
        return Text("", text("text"))
    if shape == "prompt and completion":
        if not isinstance(cells["prompt"], list):
            return Text(text("prompt"), text("completion"))
        context = _turns(cells["prompt"], "prompt")
        reply = cells["completion"]
        reply = reply if isinstance(reply, list) else [_turn("assistant", text("completion"))]
        turns = _turns(reply, "completion")
    elif shape in ("messages", "ShareGPT"):
        (name,) = SHAPES[shape]
        turns = _turns(_structured(cells[name], name), name)
    else:
        question, answer = map(text, SHAPES[shape])
        question = "\n\n".join(filter(None, [question, text("input") if shape == "Alpaca" else ""]))
        if not has_template:
            return Text("\n\n".join(filter(None, [text("system"), question, ""])) + "\n\n", answer)
        turns = [_turn("user", question), _turn("assistant", answer)]
    if text("system") and (context or turns)[0]["role"] != "system":
        context.insert(0, _turn("system", text("system")))
    trained = [
        place
        for place, turn in enumerate(turns, len(context))
        if turn["role"] == "assistant"
        and turn.get("weight") != 0
        and (turn.get("content") or turn.get("tool_calls"))
    ]
    return Conversation(context + turns, trained, _structured(cells.get("tools") or None, "tools"))


def _turns(messages: object, name: str) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence) or not 0 < len(messages) <= MAX_TURNS:
        raise InputError(f"{name} must be a list of 1 to {MAX_TURNS:,} messages.")
    turns = []
    for message in messages:
        given = message.items() if isinstance(message, Mapping) else ()
        turn = {_key(field): value for field, value in given if value is not None}
        speaker = turn.pop("from", turn.get("role"))
        if _key(speaker) not in _SPEAKERS:
            raise InputError(
                f"each of {name} needs a role of system, user, assistant or tool, not "
                f"{str(speaker)[:40]!r}."
            )
        if "value" in turn:
            turn.setdefault("content", turn.pop("value"))
        if "content" not in turn and not turn.get("tool_calls"):
            raise InputError(f"a message of {name} has no content.")
        turns.append(turn | {"role": _SPEAKERS[_key(speaker)]})
    return turns


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _structured(value: Any, name: str) -> Any:
    """A CSV cell holds its list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} must be a list, or a list written as JSON.") from error


def _key(name: object) -> str:
    return str(name).strip().lower()


def _listed(row: Mapping[Any, Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(row)[:12]) or "no values"
