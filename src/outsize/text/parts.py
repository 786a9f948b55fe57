"""Splits a reply, as it streams, into reasoning, text and tool calls."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import regex

from outsize.text.calls.arguments import ArgumentReader, ObjectScanner, to_json
from outsize.text.grammar import Markers, Phase, Thinking
from outsize.text.patterns import GAP, NOTHING, escape, first_marker, one_of
from outsize.text.tools import NAME, AllowedCalls

Kind = Literal["reasoning", "text", "call", "arguments"]


class Part(NamedTuple):
    """A piece of a reply: reasoning, text, the start of a call, or some of its arguments."""

    kind: Kind
    text: str  # A call's is the tool's name. The others continue the part before, if alike.


class ReplyParser:
    """A state machine that splits a reply into parts, which are the same however the text is cut.

    Each state takes what it can of the held text, and may name the next state.
    """

    _state: Callable[[], None]

    def __init__(
        self, thinking: Thinking, calls: AllowedCalls | None, structured: bool = False
    ) -> None:
        """`structured` says that the answer follows a grammar."""
        self.calls_are_whole = True
        self._markers, self._calls, self._structured = thinking.markers, calls, structured
        self._held, self._last = "", False
        self._parts: list[Part] = []
        self._seen: set[Kind] = set()
        self._gap = ""  # Keeps text apart from earlier text of its kind.
        self._reader: ArgumentReader = ObjectScanner()
        self._start(thinking.phase)

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._held, self._last, before = self._held + text, last, None
        while before != (self._state, len(self._held)):
            before = self._state, len(self._held)
            self._state()
        parts, self._parts = self._parts, []
        return parts

    def _start(self, phase: Phase) -> None:
        raise NotImplementedError

    def _after_call(self) -> None:
        raise NotImplementedError

    def _may_call(self, name: str) -> bool:
        return bool(self._calls and self._calls.tool(name))

    def _open_arguments(self, name: str) -> None:
        assert self._calls
        tool = self._calls.tool(name)
        assert tool
        enforced = self._calls.enforced_schema(tool) is not None
        self._reader = self._calls.format.syntax.reader(tool.parameters, enforced)
        self._parts.append(Part("call", name))
        self._state, self.calls_are_whole = self._arguments, False

    def _arguments(self) -> None:
        written, self._held, self.calls_are_whole = self._reader.read(self._held, self._last)
        self._parts += [Part("arguments", written)] * bool(written)
        if self.calls_are_whole:
            self._state = self._after_call

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._parts.append(Part(kind, self._gap + self._held[:length]))
            self._held, self._gap = self._held[length:], ""
            self._seen.add(kind)


class _Patterns:
    """What a parser looks for. Those that begin a call end where its arguments do begin, or
    where the JSON object that holds its name does. They take any name: with hundreds of tools'
    names in them, they would take seconds to compile."""

    def __init__(self, markers: Markers, calls: AllowedCalls | None) -> None:
        first = later = next_call = trigger = NOTHING
        head = closing = ""
        if calls:
            form, (marked, bare) = calls.format, calls.openings(markers)
            head = form.head_pattern(f"(?P<name>{NAME.pattern})")
            head += r"(?<![\w.-](?=[\w.-]))" if form.syntax.literals else rf"{GAP}(?=\{{)"
            call = rf"{GAP}(?=\{{)" if form.keys else head
            triggers = [form.trigger(opening) for opening in marked]
            trigger = one_of([first for first, _ in triggers])
            later = one_of([first + "".join(rest) for first, rest in triggers]) + call
            unmarked = one_of(["".join(form.pieces(each)) for each in bare])
            first = one_of([later, unmarked + (f"(?={head})" if form.keys else head)])
            later = NOTHING if calls.otherwise else first if markers.framed else later
            next_call = form.tail_pattern + "".join(form.pieces(form.between)) + call
            closing = "".join(f"(?:{p})?" for p in [form.tail_pattern, *form.pieces(form.last)])
        self.first_call = regex.compile(rf"\s*{first}" if calls else NOTHING)
        self.later_call = regex.compile(later)
        self.next_call = regex.compile(next_call)
        self.trigger = regex.compile(trigger)
        self.head = regex.compile(head)
        self.closing = regex.compile(rf"{closing}\s*")
        leads = [escape(lead.lstrip()) for lead in (markers.answer_open, markers.preamble_open)]
        lead = rf"\s*{one_of(leads)}" if markers.framed else escape(markers.answer_open)
        self.lead = regex.compile(f"(?:{lead})?")
        self.in_text = regex.compile(f"(?P<call>{later})|{_frames(markers)}")


def _frames(markers: Markers) -> str:
    """The pattern of the markers that text may hold, and that are no part of it."""
    own = [markers.answer_open, markers.answer_close, markers.preamble_open, markers.preamble_close]
    frames = {frame for frame in own if frame.strip()}
    # No frame may begin with another, or where a reply is cut would decide which is found.
    frames = {
        frame.removeprefix(next((f for f in frames - {frame} if frame.startswith(f)), ""))
        for frame in frames
    }
    return one_of([escape(frame) for frame in sorted(frames)])


class MarkerParser(ReplyParser):
    """The parser for any template's own markers."""

    def _start(self, phase: Phase) -> None:
        self._patterns = _Patterns(self._markers, self._calls)
        self._opening, self._object = "", ""  # Of a JSON call that is read whole.
        reasoning = {Phase.MAYBE: self._maybe_reasoning, Phase.BEGUN: self._reasoning_start}
        self._state = reasoning.get(phase, self._answer_start)

    def _maybe_reasoning(self) -> None:
        text, opening = self._held.lstrip(), self._markers.opening
        if text.startswith(opening):
            self._state = self._reasoning_start
        elif self._last or not opening.startswith(text):
            self._state = self._answer_start

    def _reasoning_start(self) -> None:
        """A model may open its reasoning although the prompt has."""
        self._held, opening = self._held.lstrip(), self._markers.opening
        if self._held.startswith(opening):
            self._held = self._held.removeprefix(opening)
        elif self._last or not opening.startswith(self._held):
            self._state = self._reasoning

    def _reasoning(self) -> None:
        """What looks like calls waits, and is calls if the reply ends with its reasoning open."""
        end, closed = first_marker(self._held, [self._markers.closing])
        if not closed:
            end = len(self._held) if self._last else end  # Reasoning that is cut off is reasoning.
            call = self._patterns.later_call.search(self._held, partial=not self._last)
            if call and self._calls and self._calls.unchecked:
                waits = not self._last or self._only_calls(self._held[call.start() :])
                end = min(end, call.start()) if waits else end
        self._emit("reasoning", len(self._held[:end].rstrip()))
        if closed or self._last:
            self._held = self._held.lstrip().removeprefix(self._markers.closing)
            self._state = self._after_reasoning

    def _only_calls(self, text: str) -> bool:
        parser = MarkerParser(Thinking(Phase.NEVER, self._markers), self._calls)
        parts = parser.add(text, last=True)
        with suppress(ValueError, RecursionError):
            for part in parts:
                if part.kind != "call":
                    json.loads(part.text if part.kind == "arguments" else "")
            return bool(parts) and parser.calls_are_whole
        return False

    def _after_reasoning(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._answer_start

    def _answer_start(self) -> None:
        if self._may_become(self._patterns.first_call) or self._may_become(self._patterns.lead):
            return
        if found := self._call_at_start(self._patterns.first_call):
            self._open_call(found)
        else:
            self._held, self._state = self._patterns.lead.sub("", self._held, count=1), self._text

    def _text(self) -> None:
        found = self._patterns.in_text.search(self._held, partial=True)
        start = found.start() if found else len(self._held)
        if found and not found.partial and (self._last or found.end() < len(self._held)):
            if found["call"] is None:
                self._emit("text", start)
                self._held = self._held.removeprefix(found[0])
            elif self._is_offered(found):
                self._emit("text", len(self._held[:start].rstrip()))
                self._held = found.string  # In which the match has its place.
                self._open_call(found)
            else:
                self._emit("text", found.end())
        elif not self._last:
            self._emit("text", len(self._held[:start].rstrip()) if self._holds_space else start)
        elif self._patterns.trigger.match(self._held, start):  # A call was cut off before its name.
            self._held = self._held[:start].rstrip()
            self._emit("text", len(self._held))
        else:
            self._held = self._held.removesuffix(self._markers.answer_close)
            self._emit("text", len(self._held))

    @property
    def _holds_space(self) -> bool:
        """Whether white space at the end of the text may turn out to be the template's."""
        return self._calls is not None or self._markers.answer_close.isspace()

    def _open_call(self, found: Any) -> None:
        assert self._calls
        self._held, self._opening = self._held[found.end() :], found[0]
        if self._calls.format.keys:
            self._state, self.calls_are_whole = self._json_call, False
        else:
            self._open_arguments(found["name"])

    def _json_call(self) -> None:
        """It streams if its name comes first."""
        if found := self._call_at_start(self._patterns.head):
            self._held = self._held[found.end() :]
            self._open_arguments(found["name"])
        elif not self._patterns.head.fullmatch(self._held, partial=True):
            self._reader, self._object, self._state = ObjectScanner(), "", self._whole_json_call

    def _whole_json_call(self) -> None:
        assert self._calls
        written, self._held, self.calls_are_whole = self._reader.read(self._held, self._last)
        self._object += written
        if not self.calls_are_whole:
            return
        if call := _call_in(self._object, self._calls):
            self._parts += call
            self._held, self._state = "}" + self._held, self._after_call
        else:
            self._parts.append(Part("text", self._opening + self._object))
            self._state = self._text

    def _after_call(self) -> None:
        following, closing = self._patterns.next_call, self._patterns.closing
        if self._may_become(following) or self._may_become(closing):
            return
        if found := self._call_at_start(following):
            self._open_call(found)
        elif any(each.fullmatch(self._held, partial=True) for each in (following, closing)):
            self._held = ""
        else:
            self._held = closing.sub("", self._held, count=1)
            self._gap, self._state = "\n\n" * ("text" in self._seen), self._text

    def _call_at_start(self, pattern: Any) -> Any:
        found = pattern.match(self._held)
        return found if found and self._is_offered(found) else None

    def _is_offered(self, found: Any) -> bool:
        name = found.groupdict().get("name")
        return name is None or self._may_call(name)

    def _may_become(self, pattern: Any) -> bool:
        """Whether more text is needed to tell where the pattern ends, or if it is there at all."""
        return not self._last and bool(pattern.fullmatch(self._held, partial=True))


def _call_in(text: str, calls: AllowedCalls) -> list[Part]:
    """The parts of a call that is a JSON object with its members in any order, if it is one."""
    with suppress(ValueError, RecursionError):
        members = json.loads(text, strict=False)
        name = members.get(calls.format.keys[0], members.get("name"))
        given = next((members[key] for key in calls.format.arguments_keys if key in members), None)
        arguments = json.loads(given) if given and isinstance(given, str) else given or {}
        if isinstance(arguments, dict) and calls.tool(name):
            written = to_json(arguments).encode(errors="backslashreplace").decode()
            return [Part("call", name), Part("arguments", written)]
    return []
