"""Renders a chat template, and finds out what it accepts by rendering probe conversations."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from outsize.errors import InputError, brief
from outsize.text.messages import Turn, tool_call
from outsize.text.tools import Tool

# Every text in a probe is one of these words, so that it can be found in the rendering.
PROBE_NAMES = ("probe_first", "probe_second", "probe_third")
PROBE_IDS = ("probeidaa", "probeidbb", "probeidcc")  # Mistral's templates want nine letters.
PROBE_KEYS = ("probe_key_a", "probe_key_b")
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "?"} for key in PROBE_KEYS},
    "required": [],
}
PROBE_TOOLS = [Tool(name, "?", _PROBE_SCHEMA).for_template() for name in PROBE_NAMES]
PROBE_QUESTION: Turn = {"role": "user", "content": "probe_question"}
IMAGE_PART = {"type": "image"}
_PROBE_PARTS = [
    {"type": "text", "text": "probe_before"},
    IMAGE_PART,
    {"type": "text", "text": "probe_after"},
]
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "x": "tool"}


class Renderer:
    """A chat template's Jinja, which `transformers` renders in a sandbox, and what it accepts."""

    def __init__(self, backend: Any, source: str | None) -> None:
        self._backend = backend
        self._given = source
        own = source or backend.chat_template or ""
        # A model may have several, of which `tool_use` is for conversations with tools.
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own
        self._shown: dict[str, bool] = {}

    def render(self, turns: Sequence[Turn], /, **options: Any) -> str:
        """The rendering of turns, whose content and arguments get the shapes that it wants."""
        if self.wants_parts:
            turns = [_with_parts(turn) for turn in turns]
        if any("tool_calls" in turn for turn in turns) and self.wants_encoded_arguments:
            turns = [_with_encoded_arguments(t) if "tool_calls" in t else t for t in turns]
        return self._render(turns, **options)

    def attempt(self, turns: Sequence[Turn], /, **options: Any) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.render(turns, **options)
        except InputError:
            return ""

    def shows(self, shape: str) -> bool:
        """Whether a conversation of this shape is accepted, and all its text shown in order.

        A letter is a turn: system, developer, user, assistant, tool, c for an assistant's call,
        b for both text and a call, or x for a result with another call's id. A capital is a turn
        with no text.
        """
        if shape not in self._shown:
            turns = [_probe_turn(letter, place) for place, letter in enumerate(shape)]
            text = self.attempt(turns, tools=PROBE_TOOLS, add_generation_prompt=True)
            places = [text.find(turn["content"]) for turn in turns if turn["content"]]
            self._shown[shape] = bool(text) and -1 not in places and places == sorted(places)
        return self._shown[shape]

    @cached_property
    def image_text(self) -> str:
        """What it writes for an image between two of the user's texts."""
        text = self.attempt([PROBE_QUESTION | {"content": _PROBE_PARTS}])
        between, found, _ = text.partition("probe_before")[2].partition("probe_after")
        return between if found else ""

    @cached_property
    def result_with_image(self) -> str:
        """Its rendering of a tool's result that has an image."""
        *before, result = (_probe_turn(letter, place) for place, letter in enumerate("uct"))
        return self.attempt([*before, result | {"content": _PROBE_PARTS}])

    def source_for(self, tools: object) -> str:
        return str(self._backend.get_chat_template(self._given, tools))

    @cached_property
    def reserved(self) -> set[str]:
        """Names that are options of rendering, and so cannot be a template's variables."""
        own = inspect.signature(self._backend.apply_chat_template).parameters
        return {*own, "messages", "conversations"} - {"documents"}

    @cached_property
    def knows_tools(self) -> bool:
        return PROBE_NAMES[0] in self.attempt([PROBE_QUESTION], tools=PROBE_TOOLS)

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content must be a list of parts, as for some models that take images."""
        text, parts = PROBE_QUESTION["content"], _with_parts(PROBE_QUESTION)
        return not self._gives(text, [PROBE_QUESTION]) and self._gives(text, [parts])

    @cached_property
    def wants_encoded_arguments(self) -> bool:
        """Whether arguments must be given as JSON text, as for DeepSeek."""
        arguments = {PROBE_KEYS[0]: "?"}
        for content in "", None:
            turn = probe_calls(arguments) | {"content": content}
            if self._gives(PROBE_KEYS[0], [PROBE_QUESTION, turn]):
                return self._gives(repr(arguments), [PROBE_QUESTION, turn])
            if self._gives(PROBE_KEYS[0], [PROBE_QUESTION, _with_encoded_arguments(turn)]):
                return True
        return False

    def _gives(self, sign: str, turns: Sequence[Turn]) -> bool:
        try:
            return sign in self._render(turns, tools=[] if len(turns) > 1 else None)
        except InputError:
            return False

    def _render(self, turns: Sequence[Turn], /, tools: Any = None, **options: Any) -> str:
        # Unlike `apply_chat_template`, this keeps a content of None, which some templates want.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [list(turns)],
                tools=tools,
                chat_template=self.source_for(tools),
                **self._backend.special_tokens_map | options,
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(f"The chat template refused the messages: {brief(error)}.") from error
        return str(texts[0])


def probe_calls(*arguments: Mapping[str, Any], ids: Sequence[str] = PROBE_IDS) -> Turn:
    """An assistant's turn with a call for each of `arguments`."""
    calls = list(map(tool_call, ids, PROBE_NAMES, arguments))
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _probe_turn(letter: str, place: int) -> Turn:
    if letter == "c":
        return probe_calls({})
    if letter == "b":
        return probe_calls({}) | {"content": f"probe_text_{place}"}
    turn = {"role": _ROLES[letter.lower()], "content": f"probe_text_{place}" * letter.islower()}
    return turn | {"tool_call_id": PROBE_IDS[letter == "x"]} if turn["role"] == "tool" else turn


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn if isinstance(content, list) else turn | {"content": [text_part(content)]}


def _with_encoded_arguments(turn: Turn) -> Turn:
    def encoded(call: Turn) -> Turn:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": [*map(encoded, turn["tool_calls"])]}
