"""From a conversation to a prompt, whatever the model's template knows of tools."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text import escaping
from outsize.text.calls.form import CallFormat
from outsize.text.calls.history import ToolHistory
from outsize.text.formats import ReplyFormat
from outsize.text.grammar import Phase, Thinking
from outsize.text.harmony import history, markers
from outsize.text.messages import (
    Message,
    plain_turns,
    reasoning_of,
    text_of,
    with_instructions,
    with_reasoning,
)
from outsize.text.rendering import Renderer, Turn
from outsize.text.reshaping import accepted_variables, reshaped
from outsize.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Message", "Prompt", "text_of", "with_instructions"]

Tools = Sequence[Mapping[str, Any]] | None


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    thinking: Thinking


class ChatTemplate:
    """A model's chat template. It alone adds special tokens: a message's text stays text."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer.backend, source)
        self.is_harmony = markers.is_harmony(self._renderer.source)

    def __bool__(self) -> bool:
        return bool(self._renderer.source)

    @cached_property
    def format(self) -> ReplyFormat:
        """Of no use for harmony, which is written out."""
        return ReplyFormat(self._renderer, self._tokenizer.backend, list(self._added))

    @property
    def call_format(self) -> CallFormat:
        return markers.CALL_FORMAT if self.is_harmony else self.format.calls

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The special tokens that mark the parts of a reply, and so must stay in its text."""
        return self._tokenizer.ids_of(self._reply_markers)

    @property
    def end_token_ids(self) -> list[int]:
        """What training teaches at the end of an answer, and then of calls if that differs."""
        ends = [self.end_marker(has_calls) for has_calls in (False, True)]
        return [token for end in dict.fromkeys(ends) for token in self._tokenizer.ids_of([end])]

    def end_marker(self, has_calls: bool) -> str:
        """The token that ends a reply. It is the tokenizer's own where the template has none."""
        if self.is_harmony:
            return markers.CALL if has_calls else markers.RETURN
        own = (
            self.format.call_end
            if has_calls and self.format.keeps_calls
            else self.format.answer_end
        )
        return own if own in self._added else self._tokenizer.backend.eos_token or ""

    def source_with_tools(self) -> str | None:
        """A template that writes tools, calls and results as `text` does, if this one does not."""
        return None if self.is_harmony or not self else self._tools.source()

    def prompt(self, messages: Sequence[Message], **options: Any) -> Prompt:
        """Takes the options of `escaped`."""
        text = self.escaped(messages, **options)
        thinking = self._thinking(
            text, messages[-1] if options.get("continue_final_message") else None
        )
        return Prompt(escaping.unescaped(text), escaping.encode(self._tokenizer, text), thinking)

    def text(self, messages: Sequence[Message], **options: Any) -> str:
        """Takes the options of `escaped`. For its tokens, use `prompt`."""
        return escaping.unescaped(self.escaped(messages, **options))

    def escaped(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt's text, for the functions of `escaping` to tokenize."""
        if not self:
            raise InputError(
                "This model has no chat template. Use an instruct model, or plain text."
            )
        if not messages:
            raise InputError("A conversation needs at least one message.")
        if taken := sorted((variables or {}).keys() & self._renderer.reserved):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}.")
        try:
            turns, tools = self.turns(messages), self.escape(tools)
            variables = {
                k: v if k.endswith("_token") else self.escape(v)
                for k, v in (variables or {}).items()
            }
        except RecursionError as error:
            raise InputError("The messages or tools are nested too deeply.") from error
        if self.is_harmony:
            variables = history.with_known_effort(variables)
        variables = accepted_variables(variables, self._renderer)
        thought = self._open_reasoning(messages[-1]) if continue_final_message else None
        if thought is not None and turns[:-1]:
            prompt = self._render(turns[:-1], tools, add_generation_prompt=True, **variables)
            return self.with_reasoning_open(prompt, thought)
        return self._render(
            turns,
            tools,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            **variables,
        )

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """The messages in one shape, and escaped. A reply may keep the markers of its own parts."""
        turns = plain_turns(messages)
        for place, turn in enumerate(turns):
            if turn["role"] == "assistant":
                turn = history.with_thinking(turn) if self.is_harmony else self._split(turn)
                content = self._turn_escaper.escape(turn.pop("content"))
                turns[place] = self.escape(turn) | {"content": content}
            else:
                turns[place] = self.escape(turn)
        return turns

    def escape(self, value: Any) -> Any:
        return self._escaper.escape(value)

    def split_reasoning(self, content: str) -> tuple[str, str] | None:
        """The reasoning and the answer of a reply that is given whole, as `LLM.chat` gives it."""
        own = self.format.markers
        reasoning, closed, answer = content.partition(own.closing)
        opened = reasoning.lstrip().startswith(own.opening)
        if not (self.format.reasons and closed and (opened or self.format.opened_reasoning)):
            return None
        answer = answer.lstrip().removeprefix(own.answer_open.strip())
        return reasoning.lstrip().removeprefix(own.opening).strip(), answer

    def with_reasoning_open(self, prompt: str, reasoning: str) -> str:
        """A prompt that has opened reasoning, or closed it to turn it off, gets no second one."""
        own, bare = self.format.markers, prompt.rstrip()
        if bare.endswith(own.opening):
            return prompt + reasoning
        if bare.endswith(own.closing):
            bare = bare.removesuffix(own.closing)
            is_empty = bare.rstrip().endswith(own.opening)
            prompt = bare.rstrip().removesuffix(own.opening) if is_empty else bare
        opening = own.reasoning_open.lstrip() if prompt[-1:].isspace() else own.reasoning_open
        return prompt + opening + reasoning

    def _render(self, turns: list[Turn], tools: Tools, **options: Any) -> str:
        if self.is_harmony:
            turns = history.for_template(turns, bool(tools), self._renderer)
            tools = history.with_text_defaults(tools)
        else:
            turns, tools = self._tools.shown(turns, tools)
        return self._renderer.render(
            reshaped(turns, self._renderer), tools=tools or None, **options
        )

    def _split(self, turn: Turn) -> Turn:
        """A template that reads reasoning from a field would put a second block before this."""
        if self.format.shows_reasoning and (parts := self.split_reasoning(turn["content"])):
            return with_reasoning(turn | {"content": parts[1]}, reasoning_of(turn) or parts[0])
        return turn

    def _open_reasoning(self, last: Message) -> str | None:
        """The reasoning that a reply has begun and not ended."""
        if self.is_harmony or not self.format.reasons or last["role"] != "assistant":
            return None
        own, content = self.format.markers, self.turns([last])[0]["content"].lstrip()
        if content.startswith(own.opening) and own.closing not in content:
            return str(content.removeprefix(own.opening).lstrip())
        return None

    def _thinking(self, text: str, continued: Message | None) -> Thinking:
        if self.is_harmony:
            return markers.reply_start(text)
        own, bare = self.format.markers, text.rstrip()
        begun = continued is not None and self._open_reasoning(continued) is not None
        if begun or bare.endswith((own.opening, self.format.opened_reasoning or own.opening)):
            return Thinking(Phase.BEGUN, own)
        if continued:
            return Thinking(Phase.NEVER, replace(own, answer_open=""))
        # Where each part is a message, what closes reasoning ends any other message too.
        if own.framed or not bare.endswith(own.closing):
            return Thinking(Phase.MAYBE if self.format.reasons else Phase.NEVER, own)
        gap = own.reasoning_close.rpartition(own.closing)[2] * (bare == text)
        return Thinking(Phase.NEVER, replace(own, answer_open=gap))

    @cached_property
    def _tools(self) -> ToolHistory:
        return ToolHistory(self._renderer, self.format)

    @cached_property
    def _added(self) -> dict[str, bool]:
        """The tokenizer's added tokens, and whether each is special."""
        tokens = self._tokenizer.backend.added_tokens_decoder.values()
        return {token.content: token.special for token in tokens}

    @cached_property
    def _reply_markers(self) -> set[str]:
        text = "" if self.is_harmony else "\n".join(self.format.literals)
        return {token for token in self._added if token in text}

    @cached_property
    def _turn_markers(self) -> set[str]:
        """The added tokens that set turns apart, which not all models call special."""
        backend, rendered = self._tokenizer.backend, self.format.turn_markers
        source = f"{self._renderer.source}{backend.bos_token}{backend.eos_token}"
        return {
            token
            for token, special in self._added.items()
            if (special and token in source)
            or (token in rendered and any(not (c.isalnum() or c.isspace()) for c in token))
        }

    @cached_property
    def _escaper(self) -> escaping.Escaper:
        """A prompt that speaks of `<think>` means the token, if that is an ordinary one."""
        special = {token for token, is_special in self._added.items() if is_special}
        return escaping.Escaper(special | (self._turn_markers - self._reply_markers))

    @cached_property
    def _turn_escaper(self) -> escaping.Escaper:
        return escaping.Escaper(self._turn_markers - self._reply_markers)
