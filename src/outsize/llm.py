"""The Python interface, named and shaped as in vLLM."""

import ctypes
import os
import random
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from outsize.engine.engine import Engine
from outsize.engine.outputs import RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.engine.scores import unpacked
from outsize.errors import InputError, OutsizeError
from outsize.gpu.cuda import default_context
from outsize.models.config import Config
from outsize.options.declaring import method_of
from outsize.options.keywords import OF_GENERATE, OF_LLM, advising
from outsize.options.loading import LlmOptions, StrPath, dtype_name
from outsize.reporting.progress import bar
from outsize.runtime.options import Options
from outsize.text.chat import ChatTemplate
from outsize.text.grammar import Thinking
from outsize.text.image_parts import MessageImages
from outsize.text.image_tokens import PromptImage
from outsize.text.messages import Message

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None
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


class LLM:
    """A model, ready to generate. `model` is a Hugging Face id, a folder or a GGUF file.

    The options are those of the command line: see docs/commands.md and docs/python.md.
    """

    @advising(OF_LLM)
    @method_of(LlmArguments)
    def __init__(self, given: LlmArguments) -> None:
        name, options = _at_revision(os.fspath(given.model), given.revision), Options.of(given)
        self._seeds = None if given.seed is None else random.Random(given.seed)
        with default_context():
            engine = Engine.open(name, options, True, partial(_check_dtype, given.dtype))
        self._open_engine: Engine | None = engine
        self._close_engine = weakref.finalize(self, engine.close)
        self._close_engine.atexit = False
        self._adapter_folders = options.adapters
        self._lock, self._forked = threading.Lock(), False
        _OPEN.add(self)

    @advising(OF_GENERATE)
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a text, `{"prompt": text}` or `{"prompt_token_ids": ids}`.

        Beside a text with placeholders, `"multi_modal_data": {"image": ...}` has images.
        """
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        adapter = self._chosen_adapters(adapter, lora_request)
        with self._lock:
            encoded = [self._encode(prompt) for prompt in prompts]
            return self._run(encoded, sampling_params, adapter, priority, use_tqdm)

    @advising(OF_GENERATE)
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        adapter = self._chosen_adapters(adapter, lora_request)
        with self._lock:
            template = self._engine.template
            if chat_template is not None:
                template = ChatTemplate(
                    self._engine.tokenizer, chat_template, template.image_tokens
                )
            prompts = [
                template.prompt(
                    *_with_images(conversation, template),
                    tools=tools,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    variables=chat_template_kwargs,
                )
                for conversation in conversations
            ]
            return self._run(prompts, sampling_params, adapter, None, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._engine.tokenizer.backend

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the model's `generation_config.json`."""
        return SamplingParams(**self._engine.defaults.sampling)

    def close(self) -> None:
        """Gives all memory back."""
        with self._lock:
            self._close_engine()
            self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    @default_context()
    def _run(
        self,
        prompts: Sequence[_Encoded],
        params: Params,
        adapter: Adapters,
        priority: Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        engine = self._engine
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
        requests: list[Request] = []
        try:
            for prompt, own, name, level in zip(prompts, each, names, levels, strict=True):
                text, tokens, thinking, images = prompt
                if self._seeds and own.seed is None:
                    own = replace(own, seed=self._seeds.getrandbits(64))
                options = {"text": text, "adapter": name, "priority": level, "thinking": thinking}
                requests.append(engine.submit(tokens, own, images=images, **options))
            with bar("Generating", sum(p.n for p in each), " replies", shown=use_tqdm) as progress:
                while engine.busy:
                    for update in engine.step():
                        if update.request.error:
                            raise update.request.error
                        progress.update(update.is_last)
        finally:
            engine.cancel(*requests)
        return [_with_plain_scores(request.result) for request in requests]


def _with_images(messages: Any, template: ChatTemplate) -> tuple[Any, MessageImages | None]:
    """The messages with marks for their images, if the model takes those."""
    if not template.image_tokens:
        return messages, None
    images = MessageImages(local=True)
    return images.in_messages(messages or ()), images


def _with_plain_scores(result: RequestOutput) -> RequestOutput:
    """As dicts, which can be pickled."""
    if result.prompt_logprobs:
        result.prompt_logprobs = [scores and unpacked(scores) for scores in result.prompt_logprobs]
    for output in result.outputs:
        output.logprobs = output.logprobs and [unpacked(scores) for scores in output.logprobs]
    return result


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


_OPEN: weakref.WeakSet[LLM] = weakref.WeakSet()
os.register_at_fork(after_in_child=_abandon_all)
