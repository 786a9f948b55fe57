"""Harmony's reply format, and a conversation in the shape that its template shows in full."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from outsize.errors import InputError
from outsize.text.calls.form import CallFormat
from outsize.text.calls.history import ToolHistory, Tools
from outsize.text.formats import ReplyFormat
from outsize.text.grammar import Grammar, Phase, Thinking
from outsize.text.harmony.grammar import ANY_ANSWER, call_grammar
from outsize.text.harmony.markers import ASSISTANT, CALL, CHANNEL, END, FUNCTIONS, MESSAGE, RETURN
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.messages import INSTRUCTING, Turn, paragraphs, reasoning_of, with_reasoning
from outsize.text.patterns import NAME
from outsize.text.tools import AllowedCalls

_TO, _HEAD = f" to={FUNCTIONS}", f"{NAME}{CHANNEL}commentary json{MESSAGE}"


class HarmonyFormat(ReplyFormat):
    """gpt-oss's reply format. It is written out, since a template shows only some of its forms."""

    parser = HarmonyParser
    efforts = ("low", "medium", "high")
    calls = CallFormat((_TO,), _HEAD, CALL + ASSISTANT + _TO, CALL)
    reply_tokens = frozenset[str]()  # Its grammar names them by their ids, and not as text.

    def end_marker(self, has_calls: bool) -> str:
        return CALL if has_calls else RETURN

    def reply_start(self, prompt: str, continued: bool, begun: bool) -> Thinking:
        if prompt.endswith(ASSISTANT):
            return Thinking(Phase.IN_HEADER)
        ended = prompt.endswith((END, RETURN, CALL))
        return Thinking(Phase.BEFORE_HEADER if ended else Phase.IN_FINAL)

    def grammar(
        self, thinking: Thinking, calls: AllowedCalls | None, has_tools: bool
    ) -> Grammar | None:
        # Earlier calls may tempt the model to another, which would leave the reply with no answer.
        return call_grammar(calls) if calls else ANY_ANSWER if has_tools else None

    def with_reasoning_apart(self, turn: Turn) -> Turn:
        thought, content = reasoning_of(turn), turn["content"]
        if content.startswith(CHANNEL):  # A whole reply, as `LLM.chat` gives it.
            parts = HarmonyParser(Thinking(Phase.IN_HEADER), None).add(content, last=True)
            content = "".join(part.text for part in parts if part.kind == "text")
            thought = thought or "".join(part.text for part in parts if part.kind == "reasoning")
        if thought and turn.get("tool_calls"):  # The template has room for one text before a call.
            thought, content = paragraphs(thought, content), ""
        return with_reasoning(turn | {"content": content}, thought)


class HarmonyHistory(ToolHistory):
    """The tools, calls and results of a conversation, for a harmony template."""

    def shown(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """The template reads instructions only from the first message, so all that come before the
        first reply go there. To move later ones would change a prompt that is cached."""
        needs_tools = tools or any("tool_calls" in t or t["role"] == "tool" for t in turns)
        if needs_tools and not (self._renderer.knows_tools and self._renderer.shows("uct")):
            raise InputError("This harmony chat template cannot show tools. Leave them out.")
        asked = list(takewhile(lambda turn: turn["role"] != "assistant", turns))
        instructions = [turn["content"] for turn in asked if turn["role"] in INSTRUCTING]
        rest = [turn for turn in asked if turn["role"] not in INSTRUCTING] + turns[len(asked) :]
        first = [{"role": "system", "content": paragraphs(*instructions)}] * bool(instructions)
        return first + [turn for _, turn in one_call_a_turn(rest)], _with_text_defaults(tools)

    def source(self) -> None:
        return None


def one_call_a_turn(turns: Sequence[Turn]) -> Iterator[tuple[int, Turn]]:
    """The turns, each with the place that it came from, and each result after its own call.

    The template shows only a turn's first call, and names a result after the call before it.
    """
    moved: set[int] = set()
    for place, turn in enumerate(turns):
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield from [(place, turn)] * (place not in moved)
            continue
        later = range(place + 1, len(turns))
        results = list(takewhile(lambda at: turns[at]["role"] == "tool", later))
        claimed = [_take_result(call.get("id"), results, turns) for call in calls]
        for call, result in zip(calls, claimed, strict=True):
            yield place, turn | {"tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            if result is None and results:  # Results that no id claims go by their order.
                result = results.pop(0)
            if result is not None:
                moved.add(result)
                yield result, turns[result]


def _take_result(call_id: object, results: list[int], turns: Sequence[Turn]) -> int | None:
    found = (n for n, at in enumerate(results) if turns[at].get("tool_call_id") == call_id)
    return next(map(results.pop, found), None)


def _with_text_defaults(schema: Any) -> Any:
    """The template fails on a default that is not text, for a parameter with several choices."""
    if not isinstance(schema, Mapping):
        return [*map(_with_text_defaults, schema)] if isinstance(schema, list) else schema
    own = {key: _with_text_defaults(value) for key, value in schema.items()}
    has_choices = isinstance(own.get("enum", own.get("oneOf")), list)
    if has_choices and not isinstance(own.get("default", ""), str):
        own["default"] = json.dumps(own["default"])
    return own
