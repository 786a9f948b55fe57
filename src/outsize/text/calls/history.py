"""Writes into a conversation's text the tools, calls and results that its template cannot show."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import resources
from typing import Any

from outsize.text.calls.arguments import to_json
from outsize.text.calls.keywords import KeywordSyntax
from outsize.text.formats import ReplyFormat, id_with_name
from outsize.text.messages import Turn, with_instructions
from outsize.text.patterns import ID, INDEX, NAME
from outsize.text.rendering import PROBE_QUESTION, PROBE_TOOLS, Renderer, probe_calls
from outsize.text.reshaping import RESULT_TAGS, result_as_user

Tools = Sequence[Mapping[str, Any]] | None

_GUIDE_START = "You can call these tools, each described in JSON:\n"
_GUIDE_END = "\n\nTo call one, write this, and wait for its result:\n"


class ToolHistory:
    """The tools, calls and results of a conversation, in a form that its template can show."""

    def __init__(self, renderer: Renderer, reply_format: ReplyFormat) -> None:
        self._renderer, self._format = renderer, reply_format

    def shown(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """The turns and tools to give the template."""
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = self._with_calls(self._with_ids(turns))
        attempt = self._renderer.attempt
        if not tools or (self._shows_tools and attempt([PROBE_QUESTION], tools=tools)):
            return turns, tools
        functions = [tool.get("function", tool) for tool in tools]
        if self._has_tools_field:
            given = turns[0]["role"] == "system"
            system = turns[0] if given else {"role": "system", "content": ""}
            return [system | {"tools": to_json(functions)}, *turns[given:]], None
        guide = _GUIDE_START + "\n".join(map(to_json, functions)) + self._guide_end
        return with_instructions(turns, guide), None

    def source(self) -> str | None:
        """The template, after Jinja that does to the messages what `shown` does."""
        if self._shows_tools and self._shows_results and self._format.keeps_calls:
            return None
        form, shows = self._format.calls, self._renderer.shows
        syntax = form.syntax if isinstance(form.syntax, KeywordSyntax) else None
        settings = {
            "guide": False if self._shows_tools else [_GUIDE_START, self._guide_end],
            "tools_field": self._has_tools_field,
            "calls": not self._format.keeps_calls and [form.openings[0], form.between, form.last],
            "call": [form.head, form.tail],
            "joint": self._joint,
            "slots": [NAME, INDEX, ID],
            "keywords": [syntax.assign, syntax.separator, syntax.close] if syntax else False,
            "results": False if self._shows_results else RESULT_TAGS,
            "system": shows("su"),
            "repeats": shows("uu"),
            "parts": self._renderer.wants_parts,
            "encoded": self._renderer.wants_encoded_arguments,
        }
        preamble = resources.files(__package__).joinpath("preamble.jinja").read_text()
        own = self._renderer.source_for(PROBE_TOOLS)
        return f"{{%- set outsize = {json.dumps(settings)} -%}}\n{preamble}{own}"

    def _with_ids(self, turns: list[Turn]) -> list[Turn]:
        """The turns, with ids in the shape that the template needs."""
        if not (self._format.names_calls_by_id or self._wants_short_ids):
            return turns
        ids: dict[str, str] = {}
        shown, numbers = [], itertools.count()
        for turn in turns:
            calls = []
            for call in turn.get("tool_calls", ()):
                short = hashlib.sha256(ascii(call["id"]).encode()).hexdigest()[:9]
                named = id_with_name(call["function"]["name"], next(numbers))
                ids[call["id"]] = short if self._wants_short_ids else named
                calls.append(call | {"id": ids[call["id"]]})
            if turn["role"] == "tool":
                turn = turn | {"tool_call_id": ids.get(turn["tool_call_id"], "0" * 9)}
            shown.append(turn | {"tool_calls": calls} if calls else turn)
        return shown

    def _with_calls(self, turns: list[Turn]) -> list[Turn]:
        shown: list[Turn] = []
        for place, turn in enumerate(turns):
            if "tool_calls" in turn and not self._format.keeps_calls:
                turn = dict(turn)
                calls = [tuple(call["function"].values()) for call in turn.pop("tool_calls")]
                written = self._format.calls.write(calls)
                turn["content"] = self._joint.join(filter(None, [turn["content"], written]))
            elif turn["role"] == "tool" and not self._shows_results:
                turn = result_as_user(turn)
                if place and turns[place - 1]["role"] == "tool":
                    turn["content"] = f"{shown.pop()['content']}\n{turn['content']}"
            shown.append(turn)
        return shown

    @property
    def _joint(self) -> str:
        """What goes between text and calls, unless the template has shown its own way."""
        return "" if self._format.writes_calls and self._format.calls.openings[0] else "\n"

    @property
    def _guide_end(self) -> str:
        return _GUIDE_END + self._format.calls.write([("tool_name", {"argument": "value"})]).strip()

    @cached_property
    def _shows_tools(self) -> bool:
        """A model that is taught a form needs the guide, whatever its template shows."""
        knows_form = self._format.writes_calls or not self._format.calls.taught
        return self._renderer.knows_tools and knows_form

    @cached_property
    def _has_tools_field(self) -> bool:
        """Phi-4-mini's template reads tools from the system message."""
        system = {"role": "system", "content": "", "tools": "probe_tools"}
        return "probe_tools" in self._renderer.attempt([system, PROBE_QUESTION])

    @cached_property
    def _shows_results(self) -> bool:
        """A template that knows no tools may still print any role, which its model never saw."""
        knows_tools = self._format.writes_calls or self._renderer.knows_tools
        return knows_tools and self._renderer.shows("uct" if self._format.keeps_calls else "uat")

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Mistral's models know nothing but nine letters and digits."""
        probe = [PROBE_QUESTION, probe_calls({}, ids=["call_0"])]
        refuses = self._format.keeps_calls and not self._renderer.attempt(probe)
        return refuses or "[TOOL_CALLS]" in self._renderer.source
