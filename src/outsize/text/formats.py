"""Works out how a model writes its replies, from its template's rendering of probe replies."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from itertools import count
from typing import Any

from outsize.errors import InputError
from outsize.text import rendering, response_template
from outsize.text.calls.derivation import PROBE_ARGUMENTS, derive_call_format
from outsize.text.calls.form import CallFormat
from outsize.text.calls.grammar import call_grammar
from outsize.text.calls.known import known_format, with_known_strays
from outsize.text.grammar import Grammar, Markers, Phase, Thinking
from outsize.text.messages import Turn, reasoning_of, with_reasoning
from outsize.text.parts import MarkerParser, ReplyParser
from outsize.text.patterns import NAME, atoms, common_start, is_tag
from outsize.text.rendering import PROBE_IDS, PROBE_KEYS, PROBE_NAMES, Renderer, probe_calls
from outsize.text.reshaping import EFFORTS
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import AllowedCalls, Tool

_ANSWER, _REASONING = "probe_answer", "probe_reasoning"
_ANSWERED: Turn = {"role": "assistant", "content": _ANSWER}
_CALLING = probe_calls(PROBE_ARGUMENTS)
_NEXT: Turn = {"role": "user", "content": "probe_next"}
_RESULT: Turn = {"role": "tool", "content": "probe_next", "tool_call_id": PROBE_IDS[0]}
_THINKING = {"enable_thinking": True, "thinking": True}
_CLOSING = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class ReplyFormat:
    """How a template writes an assistant's reasoning, text and calls, and the end of its turn."""

    parser: type[ReplyParser] = MarkerParser
    efforts: Sequence[str] = EFFORTS  # Those that the model may know.

    def __init__(self, renderer: Renderer, tokenizer: Tokenizer) -> None:
        self._renderer, self._backend, self._added = renderer, tokenizer.backend, tokenizer.added

    def reply_start(self, prompt: str, continued: bool, begun: bool) -> Thinking:
        """How the reply starts. It may continue a last message, which may have begun reasoning."""
        own, bare = self.markers, prompt.rstrip()
        if begun or bare.endswith((own.opening, self._opened_reasoning or own.opening)):
            return Thinking(Phase.BEGUN, own)
        if continued:
            return Thinking(Phase.NEVER, replace(own, answer_open=""))
        # Where each part is a message, what closes reasoning ends any other message too.
        if own.framed or not bare.endswith(own.closing):
            return Thinking(Phase.MAYBE if self.reasons else Phase.NEVER, own)
        gap = own.reasoning_close.rpartition(own.closing)[2] * (bare == prompt)
        return Thinking(Phase.NEVER, replace(own, answer_open=gap))

    def grammar(
        self, thinking: Thinking, calls: AllowedCalls | None, has_tools: bool
    ) -> Grammar | None:
        """What tools ask of a reply, if anything."""
        return call_grammar(calls, thinking.markers) if calls else None

    def end_marker(self, has_calls: bool) -> str:
        """The token that ends a reply. It is the tokenizer's own where the template has none."""
        own = self._call_end if has_calls and self.keeps_calls else self._answer_ending[1]
        return own if own in self._added else self._backend.eos_token or ""

    def split_reasoning(self, content: str) -> tuple[str, str] | None:
        """The reasoning and the answer of a reply that is given whole, as `LLM.chat` gives it."""
        own = self.markers
        reasoning, closed, answer = content.partition(own.closing)
        opened = reasoning.lstrip().startswith(own.opening)
        if not (self.reasons and closed and (opened or self._opened_reasoning)):
            return None
        answer = answer.lstrip().removeprefix(own.answer_open.strip())
        return reasoning.lstrip().removeprefix(own.opening).strip(), answer

    def with_reasoning_apart(self, turn: Turn) -> Turn:
        """Moves reasoning out of the content, if the template reads it from a field of its own."""
        if self._reasoned and (parts := self.split_reasoning(turn["content"])):
            return with_reasoning(turn | {"content": parts[1]}, reasoning_of(turn) or parts[0])
        return turn

    @cached_property
    def markers(self) -> Markers:
        """What is written around a reply's parts. Reasoning has the usual ones by default."""
        markers = Markers(*self._reasoning) if self._reasoning else Markers()
        _, asked, lead = self._before_answer.partition(self._prompt() or _ANSWER)
        lead = lead if asked and markers.closing not in lead and markers.opening not in lead else ""
        if lead.strip() and markers.reasoning_close.endswith(lead):
            markers = replace(markers, reasoning_close=markers.reasoning_close.removesuffix(lead))
        markers = replace(markers, answer_open=lead, answer_close=self._answer_ending[0])
        if not markers.framed:
            return markers
        # An answer has a header, and so text before calls may have another.
        both = self._after_prompt([_CALLING | _ANSWERED])
        opening, found, rest = both.partition(_ANSWER)
        closing = common_start(rest, markers.reasoning_close) if found else markers.reasoning_close
        return replace(markers, preamble_open=opening if found else lead, preamble_close=closing)

    @property
    def reasons(self) -> bool:
        return self._reasoning is not None

    @cached_property
    def _opened_reasoning(self) -> str:
        """How a prompt ends if it opens reasoning, perhaps with its first words."""
        _, opening, begun = self._prompt(**_THINKING).rpartition(self.markers.opening)
        return (opening + begun).rstrip() if opening and self.markers.closing not in begun else ""

    @cached_property
    def _call_end(self) -> str:
        """The marker that ends a reply with calls."""
        answer_end = self._answer_ending[1]
        if not self.writes_calls or (answer_end and answer_end in self._calls_tail):
            return answer_end
        one, two = (self._reply_with_calls([PROBE_ARGUMENTS] * n) for n in (1, 2))
        final = self._tags(self._calls_tail)[-1:]
        if final and (not two or two.count(final[0]) == one.count(final[0]) == 1):
            return final[0]  # Such as Gemma's, which asks for the results.
        answered = self._render([_CALLING, _RESULT])
        following = answered.rpartition(PROBE_KEYS[1])[2].removeprefix(self._calls_tail)
        return next(iter(self._tags(following)), answer_end)

    @property
    def writes_calls(self) -> bool:
        return bool(self._calls_tail)

    @cached_property
    def keeps_calls(self) -> bool:
        """Whether the template may be left to write earlier calls. Llama 3's refuses two in a turn,
        and some of DeepSeek's lose the markers of all but the first turn's."""
        turn = probe_calls(PROBE_ARGUMENTS, PROBE_ARGUMENTS)
        results = [_RESULT | {"tool_call_id": each} for each in PROBE_IDS[:2]]
        once, twice = self._render([turn]), self._render([turn, *results, turn, *results])
        first = next(iter(self._tags(self._readable.openings[0])), "") if self._readable else ""
        return once.count(PROBE_KEYS[0]) == 2 and twice.count(first) >= 2 * bool(first)

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Whether it shows no tool's name but ids like `functions.name:0`, as Kimi's does."""
        text = self._render([_CALLING])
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

    @cached_property
    def reply_tokens(self) -> frozenset[str]:
        """The added tokens that mark the parts of a reply."""
        own = [*astuple(self.markers), *(self._readable.literals if self._readable else ())]
        return frozenset(token for token in self._added if any(token in text for text in own))

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The other added tokens that set turns apart, which not all models call special."""
        asked, system = rendering.PROBE_QUESTION, {"role": "system", "content": "?"}
        turns = [asked, _ANSWERED, _NEXT, _CALLING, _RESULT]
        probes = turns, turns[:3], [system, asked]
        shown = "".join(self._renderer.attempt(p, add_generation_prompt=True) for p in probes)
        source = f"{self._renderer.source}{self._backend.bos_token}{self._backend.eos_token}"
        named = {token for token, special in self._added.items() if special and token in source}
        written = {t for t in self._added if t in shown and re.search(r"[^\w\s]|_", t)}
        return frozenset(named | written) - self.reply_tokens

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
        calls = AllowedCalls(form, tools, required=False, parallel=True, otherwise=None)
        parser = MarkerParser(Thinking(Phase.NEVER, self.markers), calls)
        text = self._write([PROBE_ARGUMENTS] * 2) or self._write([PROBE_ARGUMENTS])
        parts = parser.add(text, last=True)
        read = [part.text if part.kind == "call" else json.loads(part.text) for part in parts]
        given = [each for name in PROBE_NAMES[:2] for each in (name, PROBE_ARGUMENTS)]
        return NAME in form.head and read == given[: 2 * text.count(PROBE_KEYS[0])]

    @cached_property
    def _reasoned(self) -> str:
        """A reply with reasoning. Some templates show it only before calls."""
        for turn in _ANSWERED, _CALLING:
            text = self._render([with_reasoning(turn, _REASONING)], **_THINKING)
            if _REASONING in text:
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
        one, two = [PROBE_ARGUMENTS], [PROBE_ARGUMENTS] * 2
        text = self._reply_with_calls(two) or self._reply_with_calls(one)
        return text.rpartition(PROBE_KEYS[1])[2]

    def _write(self, arguments: Sequence[Mapping[str, Any]]) -> str:
        """The text of calls alone, without empty reasoning before it or the end of the turn."""
        text = self._reply_with_calls(arguments)
        lead = text.partition(PROBE_NAMES[0])[0]
        if self.reasons and self.markers.closing in lead:
            text = text.partition(self.markers.closing)[2]
        end, after_name = self._call_end, text.rpartition(PROBE_NAMES[len(arguments) - 1])[2]
        return text.rpartition(end)[0] if end and end in after_name else text

    def _reply_with_calls(self, arguments: Sequence[Mapping[str, Any]]) -> str:
        ids = list(map(id_with_name, PROBE_NAMES, count())) if self.names_calls_by_id else PROBE_IDS
        for content in "", None:  # Some templates write calls only for a turn with no content.
            turn = probe_calls(*arguments, ids=ids) | {"content": content}
            if PROBE_NAMES[len(arguments) - 1] in (text := self._render([turn])):
                own = text.startswith(self._before_answer)
                return text.removeprefix(self._before_answer) if own else self._after_prompt([turn])
        return ""

    def _after_prompt(self, turns: list[Turn]) -> str:
        text = self._render(turns)
        return text.removeprefix(common_start(text, self._prompt()))

    def _prompt(self, **variables: Any) -> str:
        return self._render([], add_generation_prompt=True, **variables)

    def _render(self, turns: list[Turn], **options: Any) -> str:
        """What follows the question."""
        asked = rendering.PROBE_QUESTION
        tools = rendering.PROBE_TOOLS if any("tool_calls" in turn for turn in turns) else None
        text = self._renderer.attempt([asked, *turns], tools=tools, **options)
        return text.partition(asked["content"])[2]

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
        odd = (t for t in self._added if t == eos or re.fullmatch(r"[^\w\s<]\S+[^\w\s]", t))
        return [token for token in odd if not is_tag(token)]


def id_with_name(name: str, number: int) -> str:
    return f"functions.{name}:{number}"
