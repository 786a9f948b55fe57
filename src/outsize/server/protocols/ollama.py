"""Ollama's `/api/chat`, `/api/generate`, `/api/embed` and `/api/embeddings`."""

import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from outsize.engine.engine import Engine
from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput
from outsize.engine.params import StructuredOutputsParams
from outsize.engine.pooled_call import embedding_inputs, vector
from outsize.engine.pooler import PooledInput, PoolingOptions
from outsize.engine.pooling import unit
from outsize.engine.scores import unpacked
from outsize.server.conversation import EFFORT_TOKENS, Conversation, Effort
from outsize.server.encoding import Json, LazyList
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import (
    Fields,
    GenerationRequest,
    Items,
    Objects,
    PooledRequest,
    TextPrompts,
)
from outsize.server.protocols.chat import ChatFields, token_entry
from outsize.server.protocols.embeddings import MAX_TEXTS
from outsize.server.protocols.openai import TopCount
from outsize.server.replies import BlockReply, Reply
from outsize.text.image_parts import MessageImages
from outsize.text.messages import arguments_object
from outsize.text.parts import Part


class _Options(Fields):
    # The planner chooses these. No prompt is ever cut to `num_ctx`.
    harmless = (
        *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa"),
        *("low_vram", "f16_kv", "use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta"),
    )
    neutral: ClassVar[Json] = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "penalize_newline": True}
    num_predict: int = -1  # Below 0, until the context is full.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = -1
    stop: str | Items[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1

    def sampling(self) -> Json:
        if self.repeat_last_n > 0 and self.repeat_penalty not in (None, 1):
            raise unsupported("options.repeat_last_n", "A penalty covers all the context: use -1.")
        same = self.model_dump(exclude={"num_predict", "repeat_penalty", "repeat_last_n"})
        return same | {
            "max_tokens": None if self.num_predict < 0 else self.num_predict,
            "repetition_penalty": self.repeat_penalty if self.repeat_last_n else 1,
            "seed": None if self.seed < 0 else self.seed,
            "stop": self.stop or None,
            "top_p": 1e-30 if self.top_p == 0 else self.top_p,
        }


class OllamaRequest(GenerationRequest):
    """The fields of both routes that generate."""

    harmless = ("keep_alive", "truncate", "shift")
    stream: bool = True
    options: _Options = _Options()
    format: Literal["", "json"] | Json = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def effort(self) -> Effort | None:
        return (None if self.think else "none") if isinstance(self.think, bool) else self.think

    def sampling(self) -> Json:
        own = {name: x for name, x in self.options.sampling().items() if x is not None}
        if isinstance(self.format, dict):
            own["structured_outputs"] = StructuredOutputsParams(json=self.format)
        elif self.format:
            own["structured_outputs"] = StructuredOutputsParams(json_object=True)
        own["logprobs"] = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return super().sampling() | own | {"thinking_token_budget": EFFORT_TOKENS.get(self.effort)}

    def _conversation(
        self, messages: list[Json], tools: list[Json], images: MessageImages | None
    ) -> Conversation:
        """By way of OpenAI's form."""
        fields: Json = {"messages": messages, "tools": tools, "reasoning_effort": self.effort}
        fields["chat_template_kwargs"] = {"enable_thinking": True} if self.think is True else None
        return ChatFields.model_validate(fields).inputs(images)


class _Message(Fields):
    role: str
    content: str = ""
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_openai(self) -> Json:
        own = {"role": self.role.lower(), "content": self.content, "name": self.tool_name}
        own |= {"reasoning_content": self.thinking, "tool_call_id": self.tool_call_id}
        message: Json = own | {"tool_calls": self.tool_calls}
        if self.images:
            urls = [f"data:;base64,{data}" for data in self.images]
            parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            message["content"] = [*parts, {"type": "text", "text": self.content}]
        return message


class OllamaChatRequest(OllamaRequest):
    """The body of `/api/chat`."""

    messages: Objects[_Message]
    tools: Objects[Json] | None = None

    def inputs(self, images: MessageImages | None = None) -> Conversation:
        messages = [message.as_openai() for message in self.messages]
        chat = self._conversation(messages, self.tools or [], images)
        last = self.messages[-1]  # As in Ollama, a reply at the end is continued.
        chat.continue_final_message = last.role == "assistant" and not last.tool_calls
        return chat


class OllamaGenerateRequest(OllamaRequest):
    """The body of `/api/generate`."""

    neutral: ClassVar[Json] = {"template": "", "context": []}
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] | None = None
    raw: bool = False

    def inputs(self, images: MessageImages | None = None) -> Conversation | TextPrompts:
        if self.raw or self.suffix:
            if self.images or (self.raw and self.system):
                name = "images" if self.images else "system"
                raise unsupported(name, "It needs the chat template: leave out raw and suffix.")
            return TextPrompts([self.prompt], True, False, self.suffix)
        messages = [_Message(role="system", content=self.system)] * bool(self.system)
        messages.append(_Message(role="user", content=self.prompt, images=self.images))
        return self._conversation([message.as_openai() for message in messages], [], images)


_Body = TypeVar("_Body", bound=OllamaRequest)


def envelope(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


class _OllamaReply(BlockReply[_Body]):
    """Lines with a piece of the reply each, and a last one with the counts. A call comes whole."""

    in_lines = True

    def __init__(self, body: _Body, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._whole = {"text": "", "reasoning": ""}
        self._calls: list[Json] = []
        self._scores: list[Json] = []  # Those of a stream that are yet to be sent.
        self._first_token_at: float | None = None

    def add(self, delta: CompletionOutput) -> Iterator[Json]:
        self._first_token_at = self._first_token_at or time.monotonic()
        self._scores += self._entries(delta) if self.is_streamed else ()
        if self.handle.parsers:
            yield from super().add(delta)
        elif delta.text:
            self._kind = "text"
            yield from self._grow(delta.text)

    def end(self) -> Iterator[Json]:
        yield from self._close()
        yield self._line("", "", []) | self._ending()

    def fail(self, error: ApiError) -> Json:
        return error.plain_body()

    def whole(self) -> Json:
        self._scores = self._entries(self.handle.outputs[0])
        line = self._line(self._whole["text"], self._whole["reasoning"], self._calls)
        return line | self._ending()

    def _content(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        raise NotImplementedError

    def _open(self, part: Part) -> Iterator[Json]:
        self._blocks.append({"name": part.text})
        yield from ()

    def _grow(self, text: str) -> Iterator[Json]:
        if self._kind != "call":
            self._whole[self._kind] += text
            yield self._line(text * (self._kind == "text"), text * (self._kind != "text"), [])

    def _close(self) -> Iterator[Json]:
        if self._kind == "call":
            function = self._blocks[-1] | {"arguments": arguments_object(self._text)}
            function["index"] = len(self._calls)
            self._calls.append({"id": self.new_id("call_"), "function": function})
            yield self._line("", "", self._calls[-1:])

    def _entries(self, output: CompletionOutput) -> list[Json]:
        pairs = zip(output.token_ids, output.logprobs or (), strict=False)
        return [token_entry(token, unpacked(x), self.body.top_logprobs) for token, x in pairs]

    def _line(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        line = envelope(self.handle.model) | self._content(text, reasoning, calls)
        if self._scores:
            line["logprobs"], self._scores = self._scores, []
        return line | {"done": False}

    def _ending(self) -> Json:
        """Times are in nanoseconds. Weights load during the prompt, and count with it."""
        (prompt, _, reply), now = self.handle.usage(), time.monotonic()
        arrival, first = self.handle.requests[0].arrival, self._first_token_at or now
        spans = {"total": now - arrival, "prompt_eval": first - arrival, "eval": now - first}
        times = {f"{name}_duration": int(1e9 * x) for name, x in (spans | {"load": 0}).items()}
        ending = {"done": True, "done_reason": self.handle.outputs[0].finish_reason}
        return ending | times | {"prompt_eval_count": prompt, "eval_count": reply}


class OllamaChatReply(_OllamaReply[OllamaChatRequest]):
    """Its content is a message."""

    def _content(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        others = {"thinking": reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": text}
        return {"message": message | {name: x for name, x in others.items() if x}}


class OllamaGenerateReply(_OllamaReply[OllamaGenerateRequest]):
    """Its content is a text."""

    def _content(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})


class OllamaEmbedRequest(PooledRequest):
    """The body of `/api/embed`. None of `options` bears on an embedding."""

    harmless = ("keep_alive", "options")
    input: str | Annotated[Items[str], Field(max_length=MAX_TEXTS)] = ""
    truncate: bool = True
    dimensions: int | None = None

    def inputs(self, engine: Engine) -> Iterable[PooledInput]:
        texts = [self.input] * bool(self.input) if isinstance(self.input, str) else self.input
        options = PoolingOptions(dimensions=self.dimensions or None, truncate=self.truncate)
        return embedding_inputs(engine, texts, options)


class OllamaEmbedReply(Reply[OllamaEmbedRequest]):
    """Ollama gives every embedding a length of 1."""

    def whole(self) -> Json:
        handle, now = self.handle, time.monotonic()
        vectors = LazyList([unit(vector(each)).tolist()] for each in handle.requests)
        seconds = now - min((each.arrival for each in handle.requests), default=now)
        times = {"total_duration": int(1e9 * seconds), "load_duration": 0}
        counts = {"prompt_eval_count": handle.usage()[0]}
        return {"model": handle.model, "embeddings": vectors} | times | counts


class OllamaEmbeddingRequest(OllamaEmbedRequest):
    """The body of the older `/api/embeddings`, which takes one text."""

    input: str = Field(default="", alias="prompt")


class OllamaEmbeddingReply(Reply[OllamaEmbeddingRequest]):
    """The embedding as the model gives it."""

    def whole(self) -> Json:
        return {"embedding": [x for each in self.handle.requests for x in vector(each).tolist()]}
