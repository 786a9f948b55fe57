"""Reshapes a conversation, so that a harmony template neither drops nor refuses any of it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from outsize.errors import InputError
from outsize.text.grammar import Thinking
from outsize.text.harmony import markers
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.messages import INSTRUCTING, reasoning_of, with_reasoning
from outsize.text.rendering import Renderer, Turn

# The model knows only low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def for_template(turns: Sequence[Turn], has_tools: bool, template: Renderer) -> list[Turn]:
    """The template reads instructions only from the first message, so all that come before the
    first reply go there. To move later ones would change a prompt that is cached."""
    needs_tools = has_tools or any("tool_calls" in t or t["role"] == "tool" for t in turns)
    if needs_tools and not (template.knows_tools and template.shows("uct")):
        raise InputError("This harmony chat template cannot show tools. Leave them out.")
    asked = list(takewhile(lambda turn: turn["role"] != "assistant", turns))
    instructions = [turn["content"] for turn in asked if turn["role"] in INSTRUCTING]
    rest = [turn for turn in asked if turn["role"] not in INSTRUCTING] + [*turns[len(asked) :]]
    first = {"role": "system", "content": "\n\n".join(filter(None, instructions))}
    return [first] * bool(instructions) + [turn for _, turn in one_call_a_turn(rest)]


def with_text_defaults(schema: Any) -> Any:
    """The template fails on a default that is not text, for a parameter with several choices."""
    if not isinstance(schema, Mapping):
        return [*map(with_text_defaults, schema)] if isinstance(schema, list) else schema
    own = {key: with_text_defaults(value) for key, value in schema.items()}
    has_choices = isinstance(own.get("enum", own.get("oneOf")), list)
    if has_choices and not isinstance(own.get("default", ""), str):
        own["default"] = json.dumps(own["default"])
    return own


def with_known_effort(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    effort = _NEAREST_EFFORT.get(str(variables.get("reasoning_effort")))
    return {**variables, "reasoning_effort": effort} if effort else variables


def one_call_a_turn(turns: Sequence[Turn]) -> Iterator[tuple[int, Turn]]:
    """Each with the place that it came from. The template shows only a turn's first call, and
    names a result after the call before it."""
    place = 0
    while place < len(turns):
        turn, calls = turns[place], turns[place].get("tool_calls")
        if not isinstance(calls, list) or len(calls) < 2:
            yield place, turn
            place += 1
            continue
        later = range(place + 1, len(turns))
        results = list(takewhile(lambda at: turns[at]["role"] == "tool", later))
        following = place + 1 + len(results)
        answers = [_take_result(call, results, turns) for call in calls]
        for call, answer in zip(calls, answers, strict=True):
            yield place, turn | {"tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            if answer is None and results:  # Results that no id claims go by their order.
                answer = results.pop(0)
            if answer is not None:
                yield answer, turns[answer]
        yield from ((at, turns[at]) for at in results)
        place = following


def _take_result(call: object, results: list[int], turns: Sequence[Turn]) -> int | None:
    wanted = call.get("id") if isinstance(call, Mapping) else None
    found = next((at for at in results if turns[at].get("tool_call_id") == wanted), None)
    if found is not None:
        results.remove(found)
    return found


def with_thinking(turn: Turn) -> Turn:
    thought, content = reasoning_of(turn), turn["content"]
    if content.startswith(markers.CHANNEL):  # A whole reply, as `LLM.chat` gives it.
        parts = HarmonyParser(Thinking.IN_HEADER, None).add(content, last=True)
        content = "".join(part.text for part in parts if part.kind == "text")
        thought = thought or "".join(part.text for part in parts if part.kind == "reasoning")
    if thought and turn.get("tool_calls"):  # The template has room for one text before a call.
        thought, content = "\n\n".join(filter(None, [thought, content])), ""
    return with_reasoning(turn | {"content": content}, thought)
