"""From a conversation to a prompt, whatever the model's template knows of tools."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text import escaping
from outsize.text.calls.history import ToolHistory, Tools
from outsize.text.formats import ReplyFormat
from outsize.text.grammar import Thinking
from outsize.text.harmony import markers
from outsize.text.harmony.format import HarmonyFormat, HarmonyHistory
from outsize.text.image_parts import MessageImages
from outsize.text.image_tokens import ImageTokens, PromptImage
from outsize.text.messages import Message, Turn, plain_turns
from outsize.text.rendering import IMAGE_PART, Renderer, text_part
from outsize.text.reshaping import accepted_variables, reshaped
from outsize.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A rendered conversation, and how the reply to it starts."""

    text: str
    tokens: list[int]
    thinking: Thinking
    images: Sequence[PromptImage] = ()


class ChatTemplate:
    """A model's chat template. It alone adds special tokens: a message's text stays text.

    Only a model that takes images has `image_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        image_tokens: ImageTokens | None = None,
    ) -> None:
        self._tokenizer, self.image_tokens = tokenizer, image_tokens
        self._renderer = renderer = Renderer(tokenizer.backend, source)
        self.is_harmony = markers.is_harmony(renderer.source)
        self.format = (HarmonyFormat if self.is_harmony else ReplyFormat)(renderer, tokenizer)
        self._history = (HarmonyHistory if self.is_harmony else ToolHistory)(renderer, self.format)

    def __bool__(self) -> bool:
        return bool(self._renderer.source)

    @property
    def source(self) -> str:
        return self._renderer.source

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The special tokens that mark the parts of a reply, and so must stay in its text."""
        return self._tokenizer.ids_of(self.format.reply_tokens)

    @property
    def end_token_ids(self) -> list[int]:
        """What training teaches at the end of an answer, and then of calls if that differs."""
        ends = [self.format.end_marker(has_calls) for has_calls in (False, True)]
        return [token for end in dict.fromkeys(ends) for token in self._tokenizer.ids_of([end])]

    def source_with_tools(self) -> str | None:
        """A template that writes tools, calls and results as `prompt` does, if this does not."""
        return self._history.source() if self else None

    def prompt(
        self, messages: Sequence[Message], images: MessageImages | None = None, **options: Any
    ) -> Prompt:
        """The prompt for a conversation. It takes the options of `escaped`."""
        text = self.escaped(messages, images=images, **options)
        continued = bool(options.get("continue_final_message"))
        begun = continued and self._open_reasoning(messages[-1]) is not None
        thinking = self.format.reply_start(text, continued, begun)
        tokens, placed = escaping.encode(self._tokenizer, text), list[PromptImage]()
        if images and self.image_tokens:
            tokens, placed = self.image_tokens.in_tokens(tokens, images.found_in(messages))
        return Prompt(escaping.unescaped(text), tokens, thinking, placed)

    def escaped(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        images: MessageImages | None = None,
    ) -> str:
        """The prompt's text, for the functions of `escaping` to tokenize. The messages have the
        marks of their `images`."""
        if not self:
            mend = "Use an instruct model, or plain text."
            raise InputError(f"This model has no chat template. {mend}")
        if not messages:
            raise InputError("A conversation needs at least one message.")
        given, escape = variables or {}, self._escaper.escape
        if taken := sorted(given.keys() & self._renderer.reserved):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}.")
        try:
            turns, tools = self.turns(messages), escape(tools)
            options = {k: v if k.endswith("_token") else escape(v) for k, v in given.items()}
        except RecursionError as error:
            raise InputError("The messages or tools are nested too deeply.") from error
        options = accepted_variables(options, self._renderer, self.format.efforts)
        thought = self._open_reasoning(messages[-1]) if continue_final_message else None
        if thought is not None and turns[:-1]:
            prompt = self._render(turns[:-1], tools, images, add_generation_prompt=True, **options)
            return self.format.markers.open_reasoning(prompt) + thought
        options["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        options["continue_final_message"] = continue_final_message
        return self._render(turns, tools, images, **options)

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """The messages in one shape, and escaped. A reply may keep the markers of its own parts."""
        turns = plain_turns(messages)
        for place, turn in enumerate(turns):
            own = {}
            if turn["role"] == "assistant":
                turn = self.format.with_reasoning_apart(turn)
                own["content"] = self._turn_escaper.escape(turn.pop("content"))
            turns[place] = self._escaper.escape(turn) | own
        return turns

    def _render(
        self, turns: list[Turn], tools: Tools, images: MessageImages | None, /, **options: Any
    ) -> str:
        shown = images.found_in(turns) if images else []
        turns, tools = self._history.shown(turns, tools)
        turns = reshaped(turns, self._renderer)
        if not (images and shown):
            return self._renderer.render(turns, tools=tools or None, **options)
        assert self.image_tokens
        turns = [self._with_images(turn, images, self.image_tokens) for turn in turns]
        text = self._renderer.render(turns, tools=tools or None, **options)
        return self.image_tokens.in_text(text, shown)

    def _with_images(self, turn: Turn, images: MessageImages, tokens: ImageTokens) -> Turn:
        """With parts in place of marks. A template that shows images only in the user's turns gets
        a tool's in the result's text, written as it would write the user's."""
        renderer, placeholder = self._renderer, tokens.processor.placeholder
        pieces = images.pieces(turn["content"])
        if all(isinstance(piece, str) for piece in pieces):
            return turn
        if placeholder not in renderer.image_text:
            raise InputError("The chat template has no place for images. Use the model's own.")
        if turn["role"] == "tool" and placeholder not in renderer.result_with_image:
            texts = (piece if isinstance(piece, str) else renderer.image_text for piece in pieces)
            return turn | {"content": "".join(texts)}
        parts = [text_part(piece) if isinstance(piece, str) else IMAGE_PART for piece in pieces]
        return turn | {"content": parts}

    def _open_reasoning(self, last: Message) -> str | None:
        """The reasoning that a reply has begun and not ended."""
        if self.is_harmony or not self.format.reasons or last["role"] != "assistant":
            return None
        own, content = self.format.markers, self.turns([last])[0]["content"].lstrip()
        if content.startswith(own.opening) and own.closing not in content:
            return str(content.removeprefix(own.opening).lstrip())
        return None

    @cached_property
    def _escaper(self) -> escaping.Escaper:
        """A prompt that speaks of `<think>` means the token, if that is an ordinary one."""
        special = {token for token, is_special in self._tokenizer.added.items() if is_special}
        return escaping.Escaper(special | self._structural)

    @cached_property
    def _turn_escaper(self) -> escaping.Escaper:
        return escaping.Escaper(self._structural)

    @property
    def _structural(self) -> set[str]:
        """The tokens that not even a reply may spell."""
        return {
            *self.format.turn_tokens,
            *(self.image_tokens.spellings if self.image_tokens else ()),
        }
