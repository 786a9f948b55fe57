"""A rollout while it is under way: one reply, or a conversation of replies and tools' results."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from outsize.engine.outputs import CompletionOutput
from outsize.errors import ContextError, InputError, RewardError
from outsize.options.rl import RlSettings
from outsize.reinforcement.tools import Toolbox
from outsize.reinforcement.turns import Call, TurnFormat
from outsize.text.chat import Prompt
from outsize.text.grammar import Thinking
from outsize.text.messages import Turn


@dataclass(eq=False)
class Rollout:
    """One completion: the model's tokens, and any that the template put between its turns."""

    prompt: list[int]
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # Whether each token is the model's own.
    logprobs: list[float] = field(default_factory=list)  # Those that its own had when sampled.
    truncated: bool = False
    messages: list[Turn] = field(default_factory=list)  # With tools: its turns, and the results.
    counts: dict[str, int] = field(default_factory=Counter)  # Turns, calls, failures and timeouts.
    errors: dict[str, str] = field(default_factory=dict)  # The first that each tool has raised.


class Episode:
    """A rollout of a single turn."""

    def __init__(self, prompt: list[int], max_tokens: int) -> None:
        self.rollout, self._max_tokens = Rollout(prompt), max_tokens
        self.is_over = False
        self.call: Future[str] | None = None  # That it waits for.
        # How its next reply starts, which special tokens stay in its text, and which end it.
        self.thinking = Thinking.NEVER
        self.shown_tokens: Collection[int] = ()
        self.end_tokens: Sequence[int] = ()

    @property
    def tokens(self) -> list[int]:
        return self.rollout.prompt + self.rollout.tokens

    @property
    def room(self) -> int:
        """The tokens that it may yet gain."""
        return 0 if self.is_over else self._max_tokens - len(self.rollout.tokens)

    def end_turn(self, output: CompletionOutput) -> None:
        self._extend(output.token_ids, sampled=True)
        self.rollout.text, self.rollout.truncated = output.text, output.finish_reason == "length"
        self.is_over = True

    def poll(self) -> None:
        """Moves on, if its call has returned or run out of time. It never waits."""

    def _extend(self, tokens: Sequence[int], sampled: bool) -> None:
        self.rollout.tokens += tokens
        self.rollout.sampled += [sampled] * len(tokens)


class Conversation(Episode):
    """A rollout that goes on while its replies call tools.

    A reply's calls run one after another, so an environment sees them in the order written.
    """

    def __init__(
        self,
        messages: list[Turn],
        prompt: Prompt,
        form: TurnFormat,
        toolbox: Toolbox,
        settings: RlSettings,
    ) -> None:
        super().__init__(prompt.tokens, settings.max_completion_length)
        self.prompt_messages, self.toolbox = messages, toolbox
        self.thinking = prompt.thinking
        self.shown_tokens, self.end_tokens = form.shown_tokens, form.end_tokens
        self._form, self._settings = form, settings
        self._functions = {function.__name__: function for function in toolbox.functions}
        self._calls: list[Call] = []  # Of its last reply,
        self._results: list[Turn] = []  # and those that have been answered.
        self._deadline = 0.0

    def end_turn(self, output: CompletionOutput) -> None:
        rollout, limit = self.rollout, self._settings.max_tool_calling_iterations
        self._extend(output.token_ids, sampled=True)
        message, self._calls = self._form.read(output.text, self.thinking)
        rollout.messages.append(message)
        rollout.counts["turns"] += 1
        if not self._calls or (limit is not None and rollout.counts["turns"] > limit):
            self._end(truncated=output.finish_reason == "length")
        elif not self.room:
            self._end(truncated=True)
        else:
            self._next_call()

    def poll(self) -> None:
        if not self.call:
            return
        if self.call.done():
            self._take(self.call)
        elif time.monotonic() > self._deadline:
            self.toolbox.abandon()
            self.rollout.counts["timeouts"] += 1
            self._fail(f"The tool took more than {self.toolbox.timeout:g} s.")
        else:
            return
        self.call = None
        self._next_call()

    def _take(self, call: Future[str]) -> None:
        name = self._calls[len(self._results)].name
        if (error := call.exception()) is None:
            self._answer(call.result())
        elif isinstance(error, _MediaError):
            raise RewardError(f"The tool {name} failed: {error}")
        else:
            self.rollout.errors.setdefault(name, repr(error)[:200])
            self._fail(str(error) or type(error).__name__)

    def _next_call(self) -> None:
        for name, arguments in self._calls[len(self._results) :]:
            self.rollout.counts["calls"] += 1
            if name not in self._functions:
                self._fail(f"Tool {name} not found.")
            elif arguments is None:
                self._fail("The arguments are not well formed.")
            else:
                self.call = self.toolbox.start(partial(self._functions[name], **arguments), as_text)
                self._deadline = time.monotonic() + self.toolbox.timeout
                return
        self._begin_turn()

    def _fail(self, cause: str) -> None:
        self.rollout.counts["failures"] += 1
        self._answer(str({"error": cause}))  # TRL's form.

    def _answer(self, text: str) -> None:
        name, limit = self._calls[len(self._results)].name, self._settings.max_tool_result_chars
        if len(text) > limit:
            text = f"{text[:limit]}\n[{len(text) - limit:,} more characters]"
        content = text.encode(errors="replace").decode()  # A lone surrogate has no tokens.
        self._results.append({"role": "tool", "name": name, "content": content})

    def _begin_turn(self) -> None:
        """As in TRL, results that leave no room for a reply are dropped, and end the rollout."""
        messages, self._results = self.rollout.messages + self._results, []
        try:
            ending = self.rollout.tokens[-1]
            tokens, self.thinking = self._form.between(self.prompt_messages, messages, ending)
            fits = len(tokens) < self.room
        except ContextError:
            fits = False
        if fits:
            self.rollout.messages = messages
            self._extend(tokens, sampled=False)
        else:
            self._end(truncated=True)

    def _end(self, truncated: bool) -> None:
        self.rollout.text = self._form.tokenizer.decode(self.rollout.tokens)
        self.rollout.truncated, self.is_over = truncated, True


class _MediaError(InputError):
    """A result has a part that is not text."""


def as_text(result: Any) -> str:
    """What a tool or `reset` returned, which may be a list of a message's parts."""
    parts = result if isinstance(result, list) else []
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    if media := [kind for kind in kinds if kind in ("image", "audio", "video")]:
        raise _MediaError(f"it gave a part of type {media[0]}, but RL takes only text.")
    if parts and all(kind == "text" for kind in kinds) and all("text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    return str(result)
