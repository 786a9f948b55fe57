"""From a conversation to a prompt, whatever the model's template knows of tools."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from outsize.errors import InputError, brief
from outsize.text.grammar import THINK_CLOSE, THINK_OPEN, Thinking
from outsize.text.harmony import history, markers
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import CallFormat, call_format

Message = Mapping[str, Any]
_Turn = dict[str, Any]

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
        self._source = source
        self._text = str(source or tokenizer.backend.chat_template or "")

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
        if taken := sorted((variables or {}).keys() & self._reserved):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}.")
        turns = [self._plain(message) for message in messages]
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
        if tools and not self._shows("probe_tool", [], tools=[_PROBE_TOOL]):
            turns, tools = self._with_guide(turns, tools), None
        return self._render(
            turns,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **(variables or {}),
        )

    @cached_property
    def _reserved(self) -> set[str]:
        own = inspect.signature(self._tokenizer.backend.apply_chat_template).parameters
        return {*own, "messages"} - {"documents"}

    def _render(self, turns: list[_Turn], **options: Any) -> str:
        render = self._tokenizer.backend.apply_chat_template
        try:
            return str(render(turns, chat_template=self._source, tokenize=False, **options))
        except Exception as error:  # A template may raise anything.
            raise InputError(f"The chat template refused the messages: {brief(error)}.") from error

    def _shows(self, sign: str, turns: list[_Turn], **options: Any) -> bool:
        try:
            return sign in self._render([{"role": "user", "content": "?"}, *turns], **options)
        except InputError:
            return False

    @cached_property
    def _shows_calls(self) -> bool:
        """Llama 3's refuses two calls in one turn, and so has them written out too."""
        return self._shows("probe_2", [_probe_turn("probe_1", "probe_2")])

    @cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": "probe_result", "tool_call_id": _PROBE_ID}
        knows_tools = self._shows("probe_tool", [], tools=[_PROBE_TOOL])
        return knows_tools and self._shows("probe_result", [_probe_turn("probe"), result])

    def _with_calls_it_can_show(self, turns: list[_Turn]) -> list[_Turn]:
        shown: list[_Turn] = []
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

    def _with_guide(self, turns: list[_Turn], tools: Sequence[Mapping[str, Any]]) -> list[_Turn]:
        guide = _TOOLS_GUIDE.format(
            tools="\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools),
            example=self.call_format.write([("tool_name", {"argument": "value"})]),
        )
        return with_instructions(turns, guide)

    def _plain(self, message: Message) -> _Turn:
        """With text for content, and objects for arguments, as templates expect."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError('Each message must be like {"role": "user", "content": "Hello"}.')
        turn = {name: value for name, value in message.items() if value not in (None, [])}
        if turn["role"] == "developer" and "developer" not in self._text:
            turn["role"] = "system"
        turn["content"] = text_of(turn.get("content", "" if turn["role"] != "user" else None))
        if "tool_call_id" in turn:
            turn["tool_call_id"] = self._call_id(turn["tool_call_id"])
        if "tool_calls" in turn:
            try:
                turn["tool_calls"] = [self._plain_call(call) for call in turn["tool_calls"]]
            except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
                raise InputError(
                    "Each of tool_calls needs a function with a name, and arguments in JSON."
                ) from error
        return turn

    def _plain_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        function = {"name": "" + name, "arguments": arguments}
        return {"id": self._call_id(call.get("id")), "type": "function", "function": function}

    def _call_id(self, given: object) -> str:
        """Mistral's templates take nothing but nine letters and digits."""
        if "[TOOL_CALLS]" in self._text:
            return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return str(given or "")


def with_instructions(
    messages: Sequence[Message], text: str | None, first: bool = False
) -> list[_Turn]:
    """Adds to the system message, or makes one: many templates take only one, at the start."""
    turns = [dict(message) for message in messages]
    if not text:
        return turns
    if turns and turns[0].get("role") in ("system", "developer"):
        own = text_of(turns.pop(0).get("content"))
        text = f"{text}\n\n{own}" if first else f"{own}\n\n{text}"
    return [{"role": "system", "content": text}, *turns]


def text_of(content: object) -> str:
    """A message's content, which may be a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("A message's content must be a string, or a list of text parts.")
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = str(part.get("type"))[:40] if isinstance(part, Mapping) else "unknown"
            raise InputError(f"A message has a part that is not text ({kind}). Send text only.")
    return "\n".join(map(str, texts))


_PROBE_ID = "123456789"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}


def _probe_turn(*names: str) -> _Turn:
    calls = [
        {"id": _PROBE_ID, "type": "function", "function": {"name": name, "arguments": {}}}
        for name in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
