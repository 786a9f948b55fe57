"""From a conversation to a prompt, whatever the model's template knows of tools."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text.grammar import THINK_CLOSE, THINK_OPEN, Thinking
from outsize.text.harmony import history, markers
from outsize.text.messages import Message, plain_turns, text_of, with_instructions
from outsize.text.rendering import PROBE_NAMES, PROBE_TOOLS, Renderer, Turn, probe_call
from outsize.text.reshaping import accepted_variables, reshaped
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import CallFormat, call_format

__all__ = ["ChatTemplate", "Message", "Prompt", "text_of", "with_instructions"]

_TOOLS_GUIDE = """You can call these tools, each described in JSON:
{tools}

To call one, write this, and wait for its result:
{example}"""


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    thinking: Thinking


class ChatTemplate:
    """`transformers` renders it, in Jinja's sandbox. The template alone adds special tokens."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer.backend, source)
        self._text = self._renderer.source

    def __bool__(self) -> bool:
        return bool(self._text)

    @property
    def is_harmony(self) -> bool:
        return markers.is_harmony(self._text)

    @property
    def call_format(self) -> CallFormat:
        return markers.CALL_FORMAT if self.is_harmony else call_format(self._text)

    def prompt(self, messages: Sequence[Message], **options: Any) -> Prompt:
        """Takes the options of `text`."""
        text, thinking = self.text(messages, **options), Thinking.NEVER
        if self.is_harmony:
            thinking = markers.reply_start(text)
        elif text.rstrip().endswith(THINK_OPEN):
            thinking = Thinking.BEGUN
        elif THINK_CLOSE in self._text and not text.rstrip().endswith(THINK_CLOSE):
            thinking = Thinking.NEVER if options.get("continue_final_message") else Thinking.MAYBE
        return Prompt(text, self._tokenizer.encode(text, add_special_tokens=False), thinking)

    def text(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self:
            raise InputError(
                "This model has no chat template. Use an instruct model, or plain text."
            )
        if not messages:
            raise InputError("A conversation needs at least one message.")
        if taken := sorted((variables or {}).keys() & self._renderer.reserved):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}.")
        turns = plain_turns(messages)
        self._with_short_ids(turns)
        has_calls = any(turn.get("tool_calls") or turn["role"] == "tool" for turn in turns)
        if self.is_harmony:
            if (tools or has_calls) and not self._shows_results:
                raise InputError("This harmony chat template cannot show tools. Leave them out.")
            turns, variables = (
                history.for_template(turns),
                history.with_known_effort(variables or {}),
            )
        elif has_calls:
            turns = self._with_calls_it_can_show(turns)
        if tools and not self._shows_tools:
            turns, tools = self._with_guide(turns, tools), None
        return self._renderer.render(
            reshaped(turns, self._renderer),
            tools=tools or None,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            **accepted_variables(variables or {}, self._renderer),
        )

    def _shows(self, sign: str, turns: list[Turn], **options: Any) -> bool:
        return sign in self._renderer.attempt([{"role": "user", "content": "?"}, *turns], **options)

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows(PROBE_NAMES[0], [], tools=PROBE_TOOLS)

    @cached_property
    def _shows_calls(self) -> bool:
        """Llama 3's refuses two calls in one turn, and so has them written out too."""
        calls = [probe_call(0, {}), probe_call(1, {})]
        return self._shows(
            PROBE_NAMES[1], [{"role": "assistant", "content": "", "tool_calls": calls}]
        )

    @cached_property
    def _shows_results(self) -> bool:
        return self._shows_tools and self._renderer.shows("uct")

    def _with_calls_it_can_show(self, turns: list[Turn]) -> list[Turn]:
        shown: list[Turn] = []
        for place, turn in enumerate(turns):
            if turn.get("tool_calls") and not self._shows_calls:
                calls = [
                    (c["function"]["name"], c["function"]["arguments"]) for c in turn["tool_calls"]
                ]
                content = "\n".join(filter(None, [turn["content"], self.call_format.write(calls)]))
                turn = {"role": turn["role"], "content": content}
            elif turn["role"] == "tool" and not self._shows_results:
                content = f"<tool_response>\n{turn['content']}\n</tool_response>"
                if place and turns[place - 1]["role"] == "tool":
                    content = f"{shown.pop()['content']}\n{content}"
                turn = {"role": "user", "content": content}
            shown.append(turn)
        return shown

    def _with_guide(self, turns: list[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
        guide = _TOOLS_GUIDE.format(
            tools="\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools),
            example=self.call_format.write([("tool_name", {"argument": "value"})]),
        )
        return with_instructions(turns, guide)

    def _with_short_ids(self, turns: list[Turn]) -> None:
        """Mistral's templates take nothing but nine letters and digits."""
        for turn in turns if "[TOOL_CALLS]" in self._text else ():
            for holder, key in (
                (turn, "tool_call_id"),
                *((c, "id") for c in turn.get("tool_calls", ())),
            ):
                if key in holder:
                    holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]
