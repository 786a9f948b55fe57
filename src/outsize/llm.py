"""The Python interface, named and shaped as in vLLM."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from outsize.engine.engine import Engine
from outsize.engine.outputs import RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError, OutsizeError
from outsize.gpu.cuda import default_context
from outsize.progress import bar
from outsize.runtime.options import Options
from outsize.text.chat import ChatTemplate, Message
from outsize.text.grammar import Thinking

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None
_Encoded = tuple[str | None, Sequence[int], Thinking]


class LLM:
    """A model, ready to generate. `model` is a Hugging Face id, a folder or a GGUF file.

    The options are those of the command line: see docs/commands.md and docs/python.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        ram: str | int | None = None,
        disk: str | int | None = None,
        weights: str | None = None,
        kv_cache: str = "f16",
        max_model_len: int | None = None,
        device: str = "auto",
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | Mapping[str, str | Path] | None = None,
        prompt_cache: str | int | bool = False,
        speculation: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        compression: str = "auto",
        vram: str | int | None = None,
        placement: str | None = None,
        portable_math: bool = False,
    ) -> None:
        options = Options.parse(
            ram=ram,
            disk=disk,
            weights=weights,
            kv_cache=kv_cache,
            max_model_len=max_model_len,
            device=device,
            threads=threads,
            cache_dir=cache_dir,
            lora=lora or (),
            prompt_cache=prompt_cache,
            speculation=speculation,
            draft=draft,
            compression=compression,
            vram=vram,
            placement=placement,
            portable_math=portable_math,
        )
        with default_context():
            self._open_engine: Engine | None = Engine.open(os.fspath(model), options, grammars=True)
        self._close_engine = weakref.finalize(self, self._open_engine.close)
        self._close_engine.atexit = False
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a text, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        with self._lock:
            return self._run(
                [self._encode(prompt) for prompt in prompts], sampling_params, adapter, use_tqdm
            )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        with self._lock:
            template = ChatTemplate(self._engine.tokenizer, chat_template)
            prompts = [
                template.prompt(
                    conversation,
                    tools=tools,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    variables=chat_template_kwargs,
                )
                for conversation in conversations
            ]
            return self._run(prompts, sampling_params, adapter, use_tqdm)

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
        if self._open_engine is None:
            raise OutsizeError("This LLM is closed. Make a new one.")
        return self._open_engine

    def _encode(self, prompt: Prompt) -> _Encoded:
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if fields.keys() <= {"prompt", "prompt_token_ids"}:
            if ids is not None and hasattr(ids, "__len__"):
                return text, ids.tolist() if hasattr(ids, "tolist") else ids, Thinking.NEVER
            if ids is None and isinstance(text, str):
                return text, self._engine.tokenizer.encode(text), Thinking.NEVER
        raise InputError('A prompt must be a string, or like {"prompt_token_ids": [1, 2, 3]}.')

    @default_context()
    def _run(
        self, prompts: Sequence[_Encoded], params: Params, adapter: Adapters, use_tqdm: bool
    ) -> list[RequestOutput]:
        engine = self._engine
        params = self.get_default_sampling_params() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(p, SamplingParams) for p in each):
            raise InputError("sampling_params must be one SamplingParams, or one for each prompt.")
        names = [adapter] * len(prompts) if isinstance(adapter, str | None) else adapter
        if len(names) != len(prompts):
            raise InputError("adapter must be one name, or a name or None for each prompt.")
        requests: list[Request] = []
        try:
            for (text, tokens, thinking), own, name in zip(prompts, each, names, strict=True):
                requests.append(
                    engine.submit(tokens, own, text=text, adapter=name, thinking=thinking)
                )
            with bar("Generating", sum(p.n for p in each), " replies", shown=use_tqdm) as progress:
                while engine.busy:
                    for update in engine.step():
                        if update.request.error:
                            raise update.request.error
                        progress.update(update.is_last)
        finally:
            engine.cancel(*requests)
        return [request.result for request in requests]
