"""What `LLM` and `AsyncLLM` share: an open model, and the way from arguments to its requests."""

import ctypes
import os
import random
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.engine.pooled_call import Scoring, embedding_inputs
from outsize.engine.pooler import PoolingOptions, Text
from outsize.engine.request import Request
from outsize.errors import InputError, OutsizeError
from outsize.gpu.cuda import default_context
from outsize.models.config import Config
from outsize.options.loading import LlmOptions, StrPath, dtype_name
from outsize.runtime.options import Options
from outsize.text.chat import ChatTemplate
from outsize.text.grammar import Thinking
from outsize.text.image_parts import MessageImages
from outsize.text.image_tokens import PromptImage
from outsize.text.messages import Message

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Texts = str | Sequence[str]
Tools = Sequence[Mapping[str, Any]] | None
_Encoded = tuple[str | None, Sequence[int], Thinking, Sequence[PromptImage]]


@dataclass(frozen=True)
class LoRARequest:
    """A choice of one of the adapters that `LLM` was given, by its path, or else by its name."""

    lora_name: str
    lora_int_id: int = 0  # vLLM's key for an adapter. Here its content is the key.
    lora_path: str | os.PathLike[str] = ""


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class LlmArguments(LlmOptions, kw_only=False):
    """The arguments of `LLM`."""

    model: StrPath


class BaseLLM:
    """A model. A subclass says how its requests are run, and sets `_close_engine`."""

    _close_engine: "weakref.finalize[..., Any]"

    def __init__(self, given: LlmArguments) -> None:
        name, options = _at_revision(os.fspath(given.model), given.revision), Options.of(given)
        self._seeds = None if given.seed is None else random.Random(given.seed)
        with default_context():
            engine = Engine.open(name, options, True, partial(_check_dtype, given.dtype))
        self._open_engine: Engine | None = engine
        self._adapter_folders = options.adapters
        self._lock, self._forked = threading.Lock(), False
        _OPEN.add(self)

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._engine.tokenizer.backend

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the model's `generation_config.json`."""
        return SamplingParams(**self._engine.defaults.sampling)

    @property
    def _engine(self) -> Engine:
        if self._forked:
            raise OutsizeError(
                "This LLM was made before a fork, and its memory and threads stay with the parent. "
                'Make one in the child, or use the "spawn" start method.'
            )
        if self._open_engine is None:
            raise OutsizeError("This LLM is closed. Make a new one.")
        return self._open_engine

    def _abandon(self) -> None:
        """For a forked child. Freeing the engine there would wait for threads that it lacks, and
        unmap addresses that it may since have reused, so the engine is kept for ever."""
        self._close_engine.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._open_engine))
        self._lock, self._forked = threading.Lock(), True

    def _chosen_adapters(self, adapter: Adapters, requests: LoRARequests) -> Adapters:
        if requests is None:
            return adapter
        if adapter is not None:
            raise InputError("adapter cannot go with lora_request. Leave one out.")
        if isinstance(requests, list | tuple):
            return [request and self._adapter_name(request) for request in requests]
        return self._adapter_name(requests)

    def _adapter_name(self, request: Any) -> str:
        """It may be vLLM's own class."""
        if not hasattr(request, "lora_name") or not hasattr(request, "lora_path"):
            raise InputError("lora_request must be a LoRARequest. For a name, use adapter=.")
        if not request.lora_path:
            return str(request.lora_name)
        for name, folder in self._adapter_folders.items():
            if folder.resolve() == Path(request.lora_path).expanduser().resolve():
                return name
        raise InputError(
            "Memory for adapters is planned when the model opens. Use LLM(..., "
            f"lora={{{request.lora_name!r}: {os.fspath(request.lora_path)!r}}})."
        )

    def _encode(self, prompt: Prompt) -> _Encoded:
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if fields.keys() <= {"prompt", "prompt_token_ids", "multi_modal_data"}:
            if media := fields.get("multi_modal_data"):
                return self._encode_with_images(text if ids is None else None, media)
            if ids is not None and hasattr(ids, "__len__"):
                return text, ids.tolist() if hasattr(ids, "tolist") else ids, Thinking.NEVER, ()
            if ids is None and isinstance(text, str):
                return text, self._engine.tokenizer.encode(text), Thinking.NEVER, ()
        raise InputError('A prompt must be a string, or like {"prompt_token_ids": [1, 2, 3]}.')

    def _encode_with_images(self, text: object, media: object) -> _Encoded:
        if not (tokens := self._engine.template.image_tokens):
            raise InputError("This model reads only text. Leave out multi_modal_data.")
        if not (isinstance(text, str) and isinstance(media, Mapping) and {*media} == {"image"}):
            raise InputError(
                'With images, a prompt is {"prompt": text, "multi_modal_data": {"image": images}}.'
            )
        marks, given = MessageImages(local=True), media["image"]
        images = [
            marks[marks.add(x)] for x in (given if isinstance(given, list | tuple) else [given])
        ]
        ids = self._engine.tokenizer.encode(tokens.in_text(text, images))
        ids, placed = tokens.in_tokens(ids, images)
        return text, ids, Thinking.NEVER, placed

    def _completions(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params,
        adapter: Adapters,
        lora_request: LoRARequests,
        priority: Sequence[int] | None = None,
    ) -> list[Request]:
        self._engine.input_processor.check_generates()
        prompts = [prompts] if isinstance(prompts, str | Mapping) else prompts
        adapter = self._chosen_adapters(adapter, lora_request)
        return self._requests(list(map(self._encode, prompts)), params, adapter, priority)

    def _chats(
        self,
        messages: Conversations,
        params: Params,
        adapter: Adapters,
        lora_request: LoRARequests,
        chat_template: str | None = None,
        **options: Any,
    ) -> list[Request]:
        """`options` are those of a template's `prompt`."""
        self._engine.input_processor.check_generates()
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        adapter, template = self._chosen_adapters(adapter, lora_request), self._engine.template
        if chat_template is not None:
            template = ChatTemplate(self._engine.tokenizer, chat_template, template.image_tokens)
        prompts = [template.prompt(*_with_images(x, template), **options) for x in conversations]
        return self._requests(prompts, params, adapter, None)

    def _streamed(
        self,
        prompt: Prompt | Sequence[Message],
        params: SamplingParams | None,
        adapter: str | None,
        tools: Tools,
        variables: Mapping[str, Any] | None,
    ) -> Request:
        if isinstance(prompt, str | Mapping):
            if tools or variables:
                raise InputError("tools and chat_template_kwargs need a list of messages.")
            requests = self._completions(prompt, params, adapter, None)
        else:
            requests = self._chats(prompt, params, adapter, None, tools=tools, variables=variables)
        if len(requests) != 1:
            raise InputError("stream takes one prompt, or one conversation.")
        return requests[0]

    def _embeddings(
        self, prompts: Prompt | Sequence[Prompt], options: PoolingOptions, adapter: str | None
    ) -> list[Request]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) else prompts
        inputs = embedding_inputs(self._engine, list(map(_text_or_ids, prompts)), options)
        return list(self._engine.input_processor.prepare_pooled(inputs, adapter))

    def _scores(
        self, queries: Texts, documents: Texts, options: PoolingOptions, adapter: str | None
    ) -> tuple[Scoring, list[Request]]:
        queries, documents = ([x] if isinstance(x, str) else list(x) for x in (queries, documents))
        queries = queries * len(documents) if len(queries) == 1 else queries
        if len(queries) != len(documents) or {*map(type, (*queries, *documents))} - {str}:
            raise InputError("score takes texts: documents, and one query or one for each.")
        scoring = Scoring(self._engine, list(zip(queries, documents, strict=True)), options)
        return scoring, list(self._engine.input_processor.prepare_pooled(scoring.inputs(), adapter))

    def _requests(
        self,
        prompts: Sequence[_Encoded],
        params: Params,
        adapter: Adapters,
        priority: Sequence[int] | None,
    ) -> list[Request]:
        params = self.get_default_sampling_params() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(p, SamplingParams) for p in each):
            raise InputError("sampling_params must be one SamplingParams, or one for each prompt.")
        names = [adapter] * len(prompts) if isinstance(adapter, str | None) else adapter
        if len(names) != len(prompts):
            raise InputError("adapter must be one name, or a name or None for each prompt.")
        levels = [0] * len(prompts) if priority is None else priority
        if not isinstance(levels, Sequence) or [*map(type, levels)] != [int] * len(prompts):
            raise InputError("priority must be a whole number for each prompt.")
        requests, prepare = [], self._engine.input_processor.prepare
        for prompt, own, name, level in zip(prompts, each, names, levels, strict=True):
            text, tokens, thinking, images = prompt
            if self._seeds and own.seed is None:
                own = replace(own, seed=self._seeds.getrandbits(64))
            options: dict[str, Any] = {"adapter": name, "priority": level, "thinking": thinking}
            requests.append(prepare(tokens, own, text, images=images, **options))
        return requests


def _text_or_ids(prompt: Prompt) -> Text:
    fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if fields.keys() == {"prompt"} and isinstance(text := fields["prompt"], str):
        return text
    if fields.keys() == {"prompt_token_ids"} and hasattr(fields["prompt_token_ids"], "__len__"):
        return list(fields["prompt_token_ids"])
    raise InputError('A prompt must be a string, or like {"prompt_token_ids": [1, 2, 3]}.')


def _with_images(messages: Any, template: ChatTemplate) -> tuple[Any, MessageImages | None]:
    """The messages with marks for their images, if the model takes those."""
    if not template.image_tokens:
        return messages, None
    images = MessageImages(local=True)
    return images.in_messages(messages or ()), images


def _at_revision(model: str, revision: str | None) -> str:
    if revision is None:
        return model
    if "@" in model or Path(model).expanduser().exists():
        raise InputError("revision is for a Hugging Face id without @REVISION. Leave it out.")
    return f"{model}@{revision}"


def _check_dtype(dtype: str, config: Config) -> None:
    """Results are in float32, from the weights as they are stored, so either can be asked for."""
    stored = dtype_name(config.get("dtype") or config.get("torch_dtype"))
    if dtype not in ("auto", "float32", stored):
        raise InputError(
            f"dtype={dtype!r} is not how this model is stored, and weights are not converted. "
            'Use dtype="auto", with weights="q8" or "q4" to save memory.'
        )


def _abandon_all() -> None:
    for llm in _OPEN:
        llm._abandon()


_OPEN: weakref.WeakSet[BaseLLM] = weakref.WeakSet()
os.register_at_fork(after_in_child=_abandon_all)
