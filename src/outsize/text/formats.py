"""Works out how a model writes its replies, from its template's rendering of probe replies."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

from outsize.errors import InputError
from outsize.text import response_template
from outsize.text.calls.derivation import PROBE_ARGUMENTS, derive_call_format
from outsize.text.calls.form import CallFormat
from outsize.text.calls.known import known_format, with_known_strays
from outsize.text.grammar import Markers, Thinking
from outsize.text.messages import with_reasoning
from outsize.text.parts import MarkerParser
from outsize.text.patterns import NAME, atoms, common_start, is_tag
from outsize.text.rendering import (
    PROBE_IDS,
    PROBE_KEYS,
    PROBE_NAMES,
    PROBE_TOOLS,
    Renderer,
    Turn,
    probe_call,
)
from outsize.text.tools import Calls, Tool

_QUESTION, _ANSWER, _REASONING = "probe_question", "probe_answer", "probe_reasoning"
_ASKED: Turn = {"role": "user", "content": _QUESTION}
_ANSWERED: Turn = {"role": "assistant", "content": _ANSWER}
_NEXT: Turn = {"role": "user", "content": "probe_next"}
_RESULT: Turn = {"role": "tool", "content": "probe_next", "tool_call_id": PROBE_IDS[0]}
_THINKING = {"enable_thinking": True, "thinking": True}
_CLOSING = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class ReplyFormat:
    """How a template writes an assistant's reasoning, text and calls, and the end of its turn."""

    def __init__(self, renderer: Renderer, backend: Any, added: Sequence[str]) -> None:
        self._renderer, self._backend, self._added = renderer, backend, added

    @cached_property
    def markers(self) -> Markers:
        """Those of reasoning are the usual ones, if it has none."""
        markers = Markers(*self._reasoning) if self._reasoning else Markers()
        _, asked, lead = self._before_answer.partition(self._prompt() or _ANSWER)
        lead = lead if asked and markers.closing not in lead and markers.opening not in lead else ""
        if lead.strip() and markers.reasoning_close.endswith(lead):
            markers = replace(markers, reasoning_close=markers.reasoning_close.removesuffix(lead))
        markers = replace(markers, answer_open=lead, answer_close=self._answer_ending[0])
        if not markers.framed:
            return markers
        # An answer has a header, and so text before calls may have another.
        both = self._after_prompt([self._calling([PROBE_ARGUMENTS]) | _ANSWERED])
        opening, found, rest = both.partition(_ANSWER)
        closing = common_start(rest, markers.reasoning_close) if found else markers.reasoning_close
        return replace(markers, preamble_open=opening if found else lead, preamble_close=closing)

    @property
    def reasons(self) -> bool:
        return self._reasoning is not None

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template reads reasoning from a field of the message."""
        return bool(self._reasoned)

    @cached_property
    def opened_reasoning(self) -> str:
        """How a prompt ends if it opens reasoning, perhaps with its first words."""
        _, opening, begun = self._prompt(**_THINKING).rpartition(self.markers.opening)
        return (opening + begun).rstrip() if opening and self.markers.closing not in begun else ""

    @property
    def answer_end(self) -> str:
        """The marker that ends a reply. It may be the one that starts the next turn."""
        return self._answer_ending[1]

    @cached_property
    def call_end(self) -> str:
        """The marker that ends a reply with calls."""
        if not self.writes_calls or (self.answer_end and self.answer_end in self._calls_tail):
            return self.answer_end
        one, two = (self._reply_with_calls([PROBE_ARGUMENTS] * n) for n in (1, 2))
        final = self._tags(self._calls_tail)[-1:]
        if final and (not two or two.count(final[0]) == one.count(final[0]) == 1):
            return final[0]  # Such as Gemma's, which asks for the results.
        answered = self._render([self._calling([PROBE_ARGUMENTS]), _RESULT])
        following = answered.rpartition(PROBE_KEYS[1])[2].removeprefix(self._calls_tail)
        return next(iter(self._tags(following)), self.answer_end)

    @cached_property
    def writes_calls(self) -> bool:
        return bool(self._calls_tail)

    @cached_property
    def keeps_calls(self) -> bool:
        """Whether the template may be left to write earlier calls. Llama 3's refuses two in a turn,
        and some of DeepSeek's lose the markers of all but the first turn's."""
        turn = self._calling([PROBE_ARGUMENTS] * 2)
        results = [_RESULT | {"tool_call_id": each} for each in PROBE_IDS[:2]]
        once, twice = self._render([turn]), self._render([turn, *results, turn, *results])
        first = next(iter(self._tags(self._readable.openings[0])), "") if self._readable else ""
        return once.count(PROBE_KEYS[0]) == 2 and twice.count(first) >= 2 * bool(first)

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Kimi's template shows no tool's name, but ids like `functions.name:0`."""
        text = self._render([self._calling([PROBE_ARGUMENTS], named_by_id=False)])
        return PROBE_IDS[0] in text and PROBE_NAMES[0] not in text

    @property
    def calls(self) -> CallFormat:
        if not self._readable:
            written = self._write([{"key": "value"}]).strip().replace(PROBE_NAMES[0], "tool")
            raise InputError(
                f"This model's chat template writes a tool call as {written[:200]!r}, which "
                "Outsize cannot read. Leave the tools out, or give the model another template."
            )
        return self._readable

    @property
    def literals(self) -> list[str]:
        """All that a reply may hold besides what it says."""
        own = astuple(self.markers)
        return [*own, *(self._readable.literals if self._readable else ())]

    @cached_property
    def turn_markers(self) -> str:
        """Text that holds all the markers that set turns apart."""
        turns = [_ANSWERED, _NEXT, self._calling([PROBE_ARGUMENTS]), _RESULT]
        system = {"role": "system", "content": "?"}
        probes = [[_ASKED, *turns], [_ASKED, *turns[:2]], [system, _ASKED]]
        return "".join(self._renderer.attempt(p, add_generation_prompt=True) for p in probes)

    @cached_property
    def _readable(self) -> CallFormat | None:
        if not self.writes_calls:
            stated = response_template.call_format(self._backend)
            return stated or known_format(self._renderer.source, self._added)
        with suppress(ValueError):
            form = with_known_strays(derive_call_format(self._write))
            if self._reads_back(form):
                return form
        return response_template.call_format(self._backend)

    def _reads_back(self, form: CallFormat) -> bool:
        tools = [Tool(name, None, None) for name in PROBE_NAMES]
        thinking = replace(Thinking.NEVER, markers=self.markers)
        text = self._write([PROBE_ARGUMENTS] * 2) or self._write([PROBE_ARGUMENTS])
        parts = MarkerParser(thinking, Calls(form, tools, False, True, None)).add(text, last=True)
        read = [part.text if part.kind == "call" else json.loads(part.text) for part in parts]
        calls = [each for name in PROBE_NAMES[:2] for each in (name, PROBE_ARGUMENTS)]
        return NAME in form.head and read == calls[: 2 * text.count(PROBE_KEYS[0])]

    @cached_property
    def _reasoned(self) -> str:
        """A reply with reasoning. Some templates show it only before calls."""
        for turn in _ANSWERED, self._calling([PROBE_ARGUMENTS]):
            if _REASONING in (
                text := self._render([with_reasoning(turn, _REASONING)], **_THINKING)
            ):
                return text
        return ""

    @cached_property
    def _reasoning(self) -> tuple[str, str] | None:
        """What opens it, and all from its end to the answer."""
        before, _, after = self._reasoned.partition(_REASONING)
        if self._reasoned:
            others = self._prompt(**_THINKING), self._render([_ANSWERED, _NEXT], **_THINKING)
            opening = before.removeprefix(common_start(before, *others))
            if not opening.strip() and (tags := self._tags(before)):  # Every reply has it.
                opening = before[before.rindex(tags[-1]) :]
            closing, found, _ = after.partition(_ANSWER)
            if not found and (tags := self._tags(after)):
                closing = after[: after.index(tags[0]) + len(tags[0])]
            if opening.strip() and closing.strip():
                return opening, closing
        if stated := response_template.reasoning_markers(self._backend):
            return stated
        # A template that only strips reasoning, or only opens it, still names its markers.
        prompt = self._prompt(**_THINKING)
        opened = "".join(self._tags(prompt)[-1:]).replace("<", "</").replace("[", "[/")
        if not (named := _CLOSING.search(opened + self._renderer.source)):
            return None
        opening = named[0].replace("/", "", 1)
        if prompt.rstrip().endswith(opening) and not prompt.endswith("\n"):
            return opening, named[0]
        return f"{opening}\n", f"\n{named[0]}\n\n"

    @cached_property
    def _answer_ending(self) -> tuple[str, str]:
        """What follows an answer before the marker that ends it, and that marker."""
        final = self._render([_ANSWERED]).partition(_ANSWER)[2]
        earlier = self._render([_ANSWERED, _NEXT]).partition(_ANSWER)[2].partition("probe_next")[0]
        own = common_start(final, earlier)
        tags = self._tags(own) or self._tags(final)[:1]
        if self._render([]) == self._prompt():  # It asks for another reply after every turn.
            tags = tags[:1]
        if not tags:
            return "", next(iter(self._tags(earlier)), "")
        return final[: final.index(tags[-1])], tags[-1]

    @cached_property
    def _before_answer(self) -> str:
        return self._render([_ANSWERED]).partition(_ANSWER)[0]

    @cached_property
    def _calls_tail(self) -> str:
        """What follows the last argument. Some templates finish only a turn with several calls."""
        one, two = ([PROBE_ARGUMENTS] * count for count in (1, 2))
        text = self._reply_with_calls(two) or self._reply_with_calls(one)
        return text.rpartition(PROBE_KEYS[1])[2]

    def _write(self, arguments: Sequence[Mapping[str, Any]]) -> str:
        """The text of calls alone, without empty reasoning before it or the end of the turn."""
        text = self._reply_with_calls(arguments)
        lead = text.partition(PROBE_NAMES[0])[0]
        if self.reasons and self.markers.closing in lead:
            text = text.partition(self.markers.closing)[2]
        if self.call_end and self.call_end in text.rpartition(PROBE_NAMES[len(arguments) - 1])[2]:
            text = text.rpartition(self.call_end)[0]
        return text

    def _reply_with_calls(self, arguments: Sequence[Mapping[str, Any]]) -> str:
        for content in "", None:  # Some templates write calls only for a turn with no content.
            turn = self._calling(arguments, self.names_calls_by_id) | {"content": content}
            if PROBE_NAMES[len(arguments) - 1] in (text := self._render([turn])):
                own = text.startswith(self._before_answer)
                return text.removeprefix(self._before_answer) if own else self._after_prompt([turn])
        return ""

    def _calling(self, arguments: Sequence[Mapping[str, Any]], named_by_id: bool = False) -> Turn:
        calls = [probe_call(number, given) for number, given in enumerate(arguments)]
        for number, call in enumerate(calls if named_by_id else ()):
            call["id"] = id_with_name(call, number)
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _after_prompt(self, turns: list[Turn]) -> str:
        text = self._render(turns)
        return text.removeprefix(common_start(text, self._prompt()))

    def _prompt(self, **variables: Any) -> str:
        return self._render([], add_generation_prompt=True, **variables)

    def _render(self, turns: list[Turn], **options: Any) -> str:
        """What follows the question."""
        tools = PROBE_TOOLS if any("tool_calls" in turn for turn in turns) else None
        text = self._renderer.attempt([_ASKED, *turns], tools=tools, **options)
        return text.partition(_QUESTION)[2]

    def _tags(self, text: str) -> list[str]:
        """The markers in a text: tags, and added tokens of any other shape."""
        odd = [re.escape(t) for t in self._odd_tokens if t in text]
        pieces = re.split(f"({'|'.join(odd)})", text) if odd else [text]
        return [
            atom
            for place, piece in enumerate(pieces)
            for atom in ([piece] if place % 2 else filter(is_tag, atoms(piece)))
        ]

    @cached_property
    def _odd_tokens(self) -> list[str]:
        eos = self._backend.eos_token
        return [
            t
            for t in self._added
            if not is_tag(t) and (t == eos or re.fullmatch(r"[^\w\s<]\S+[^\w\s]", t))
        ]


def id_with_name(call: Mapping[str, Any], number: int) -> str:
    return f"functions.{call['function']['name']}:{number}"
