"""Keywords that come with code written for vLLM, and what to use in their place."""

import functools
import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeVar

from outsize.errors import KeywordError

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class Foreign(NamedTuple):
    """A keyword of vLLM's that has no counterpart of the same name."""

    advice: str
    met: tuple[object, ...] = ()  # The values, besides None, that ask for what is done anyway.


_PLANNED = "The planner chooses that, within ram= and vram=. Leave it out."
_RANKS = "Use `outsize serve --parallel` under torchrun."
_TASK = "What a model does follows from its files. Leave it out."
_PROCESSOR = Foreign("Use LLM(max_image_tokens=...), or scale the images.", ({},))
_STRUCTURE = Foreign("Use SamplingParams(structured_outputs=StructuredOutputsParams(...)).")
_IN_CONFIG = Foreign("Edit config.json in a copy of the model's folder.", ({},))

OF_LLM = {
    # It only permits, and no model needs it: a model's own code is never run.
    "trust_remote_code": Foreign("Give True or False.", (True, False)),
    "tokenizer": Foreign("Copy the tokenizer's files into the model's folder."),
    "tokenizer_mode": Foreign("The model's own tokenizer is used. Leave it out.", ("auto", "hf")),
    "tokenizer_revision": Foreign("The tokenizer follows revision=."),
    "skip_tokenizer_init": Foreign("The tokenizer is always loaded. Leave it out.", (False,)),
    "quantization": Foreign('Use weights="q8" or "q4". Quantised checkpoints need neither.'),
    "kv_cache_dtype": Foreign('Use kv_cache="f16", "f32" or "q8".', ("auto",)),
    "load_format": Foreign("The format follows from the files. Leave it out.", ("auto",)),
    "download_dir": Foreign("Set HF_HUB_CACHE, and cache_dir= for packed models."),
    "hf_token": Foreign("Set HF_TOKEN."),
    "gpu_memory_utilization": Foreign('Give a size, as in vram="20GiB", or ram= without a GPU.'),
    "cpu_offload_gb": Foreign('Give a size, as in ram="16GiB".', (0,)),
    "swap_space": Foreign("Give a size in ram= or disk=."),
    "tensor_parallel_size": Foreign(_RANKS, (1,)),
    "pipeline_parallel_size": Foreign(_RANKS, (1,)),
    "data_parallel_size": Foreign("Start one process for each replica.", (1,)),
    "max_num_seqs": Foreign(_PLANNED),
    "max_num_batched_tokens": Foreign(_PLANNED),
    "block_size": Foreign("Pages hold 16 tokens. Leave it out.", (16,)),
    "enforce_eager": Foreign("Replayed steps need no compiling. Leave it out.", (False,)),
    "enable_prefix_caching": Foreign("It is always on, and changes no result.", (True,)),
    "enable_chunked_prefill": Foreign("It is always on, and changes no result.", (True,)),
    "disable_log_stats": Foreign("No statistics are logged. Leave it out.", (True,)),
    "enable_lora": Foreign("Name the adapters instead, as in lora={NAME: PATH}.", (False,)),
    "max_loras": Foreign("Room is planned for the adapters in lora=. Leave it out."),
    "max_lora_rank": Foreign("Room is planned for the adapters in lora=. Leave it out."),
    "max_logprobs": Foreign("Any request may ask for 1,024. Leave it out.", tuple(range(1025))),
    "speculative_config": Foreign("Use draft=MODEL. Prompt lookup is on by default."),
    "task": Foreign(_TASK, ("auto", "generate", "embed", "score")),
    "runner": Foreign(_TASK, ("auto", "generate", "pooling")),
    "generation_config": Foreign("Pass SamplingParams to override the model's.", ("auto",)),
    "chat_template": Foreign("Give it to chat()."),
    "hf_overrides": _IN_CONFIG,
    "rope_scaling": _IN_CONFIG,
    "limit_mm_per_prompt": Foreign("Any prompt may have 256 images. Leave it out.", ({},)),
    "allowed_local_media_path": Foreign("A message may name any file. Leave it out.", ("",)),
    "mm_processor_kwargs": _PROCESSOR,
}
OF_GENERATE = {
    "prompt_token_ids": Foreign('Give each prompt as {"prompt_token_ids": ids}.'),
    "guided_options_request": _STRUCTURE,
    "tokenization_kwargs": Foreign('Use get_tokenizer(), and give {"prompt_token_ids": ids}.'),
    "chat_template_content_format": Foreign("Content is given as text.", ("auto", "string")),
    "mm_processor_kwargs": _PROCESSOR,
}
OF_SAMPLING = {
    "best_of": Foreign("Ask for n choices, and pick by cumulative_logprob.", (1,)),
    "use_beam_search": Foreign("Ask for n choices, and pick by cumulative_logprob.", (False,)),
    "guided_decoding": _STRUCTURE,
    "logits_processors": Foreign("Use logit_bias, allowed_token_ids or bad_words.", ([],)),
    "truncate_prompt_tokens": Foreign('Cut the prompt, and give {"prompt_token_ids": ids}.'),
    "detokenize": Foreign("Text is always made. Leave it out.", (True,)),
    "spaces_between_special_tokens": Foreign("None are added. Leave it out.", (False,)),
    "output_kind": Foreign("Results come whole. For a stream, use LLM.stream()."),
}
OF_STRUCTURE = {
    "grammar": Foreign("Use json, regex or choice."),
    "whitespace_pattern": Foreign("White space is bounded already. Leave it out."),
}


def advising(foreign: Mapping[str, Foreign]) -> Callable[[_Callable], _Callable]:
    """Makes a function or a class say what to do about a keyword that it does not take."""

    def decorate(function: Any) -> Any:
        if isinstance(function, type):
            function.__init__ = decorate(function.__init__)  # type: ignore[misc]
            return function
        own = [*inspect.signature(function).parameters]
        title = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in [name for name in keywords if name not in own]:
                value = keywords.pop(name)
                if name not in foreign:
                    near = get_close_matches(name, own, 1)
                    advice = f"Did you mean {near[0]}?" if near else "Leave it out."
                    raise KeywordError(f"{title} takes no {name}. {advice}")
                if value is not None and value not in foreign[name].met:
                    given = f"{name}={repr(value)[:60]}"
                    raise KeywordError(f"{title} cannot take {given}. {foreign[name].advice}")
            return function(*arguments, **keywords)

        return checked

    return decorate
