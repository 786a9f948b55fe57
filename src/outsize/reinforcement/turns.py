"""Reads a model's turn, and writes what its chat template puts before the next."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from outsize.text import escaping
from outsize.text.chat import ChatTemplate, Prompt
from outsize.text.grammar import Thinking
from outsize.text.harmony.markers import WITHIN_REPLY
from outsize.text.messages import Turn, arguments_object
from outsize.text.patterns import common_start
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import AllowedCalls, Tool


class Call(NamedTuple):
    """A call that the model has written."""

    name: str
    arguments: dict[str, Any] | None  # None if they are not a whole, well-formed object.


class TurnFormat:
    """A chat template, with one row's tools and variables."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        schemas: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> None:
        self.tokenizer, self._template = tokenizer, template
        self._options: dict[str, Any] = {"tools": schemas or None, "variables": variables}
        functions = [schema["function"] for schema in schemas]
        tools = [Tool(each["name"], None, each["parameters"]) for each in functions]
        self._calls = None
        if tools:
            self._calls = AllowedCalls(
                template.format.calls,
                tools,
                required=False,
                parallel=True,
                otherwise=None,
                any_name=True,
            )
        # The special tokens that a reply's text keeps for `read`, and those that end it.
        channels = tokenizer.ids_of(WITHIN_REPLY if template.is_harmony else ())
        self.shown_tokens, self.end_tokens = template.marker_ids | channels, template.end_token_ids

    def prompt(self, messages: Sequence[Turn]) -> Prompt:
        return self._template.prompt(messages, **self._options)

    def read(self, text: str, thinking: Thinking) -> tuple[Turn, list[Call]]:
        """A reply as the message that TRL gives rewards, and its calls."""
        parser = self._template.format.parser(thinking, self._calls)
        texts, written = {"text": "", "reasoning": ""}, list[list[str]]()
        for kind, piece in parser.add(text, last=True):
            if kind == "call":
                written.append([piece, ""])
            elif kind == "arguments":
                written[-1][1] += piece
            else:
                texts[kind] += piece
        message: Turn = {"role": "assistant", "content": texts["text"]}
        if texts["reasoning"]:
            message["reasoning_content"] = texts["reasoning"]
        if written:
            message["tool_calls"] = [_call(name, arguments_object(own)) for name, own in written]
        return message, [Call(name, _arguments(own)) for name, own in written]

    def between(
        self, prompt: Sequence[Turn], since: Sequence[Turn], ending: int
    ) -> tuple[list[int], Thinking]:
        """The tokens from the last reply's `ending`, through the results that follow it, to the
        start of the next reply, and how that starts.

        Replies are rendered as bare calls, since templates may number those. What a template would
        make of the model's own text does not matter: that stays as it was sampled.
        """
        template, mark = self._template, f"mark{secrets.token_hex(16)}"  # No result can spell it.
        turns = [*prompt, *(_bare_calls(turn, mark) for turn in since)]
        text = template.escaped(turns, **self._options)
        rest, end = text.rpartition(mark)[2], template.format.end_marker(has_calls=True)
        if end and end in rest:
            following = rest.partition(end)[2]
        else:  # Such as OLMo's, which ends a reply otherwise when it is not the last.
            while turns[-1]["role"] == "tool":
                turns.pop()
            reply = template.escaped(turns, add_generation_prompt=False, **self._options)
            following = rest.removeprefix(common_start(rest, reply.rpartition(mark)[2]))
            following = following.removeprefix(self.tokenizer.decode([ending]))
        # After a token, as it stands in the whole, so that no tokenizer adds a space before it.
        tokens = escaping.encode(self.tokenizer, end + following)
        thinking = template.format.reply_start(text, continued=False, begun=False)
        return tokens[len(escaping.encode(self.tokenizer, end)) :], thinking


def _call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _bare_calls(turn: Turn, mark: str) -> Turn:
    if turn["role"] != "assistant":
        return turn
    calls = [_call(call["function"]["name"], {"key": mark}) for call in turn["tool_calls"]]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _arguments(written: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(written, strict=False), dict):
            return arguments
    return None
