"""Run and fine-tune language models larger than your memory. All sub-packages are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outsize.errors import OutsizeError

if TYPE_CHECKING:
    from outsize.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from outsize.engine.params import SamplingParams, StructuredOutputsParams
    from outsize.evaluation import evaluate
    from outsize.exporting.api import export
    from outsize.llm.asynchronous import AsyncLLM
    from outsize.llm.base import LoRARequest
    from outsize.llm.blocking import LLM
    from outsize.llm.results import EmbeddingRequestOutput, ScoringRequestOutput
    from outsize.reinforcement.api import rl
    from outsize.training.api import train

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "OutsizeError",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "evaluate",
    "export",
    "rl",
    "train",
]

# Imported on first use, since torch takes seconds and `outsize --help` should not.
_HOMES = {
    "LLM": "outsize.llm.blocking",
    "AsyncLLM": "outsize.llm.asynchronous",
    "LoRARequest": "outsize.llm.base",
    "EmbeddingRequestOutput": "outsize.llm.results",
    "ScoringRequestOutput": "outsize.llm.results",
    "CompletionOutput": "outsize.engine.outputs",
    "Logprob": "outsize.engine.outputs",
    "RequestOutput": "outsize.engine.outputs",
    "SamplingParams": "outsize.engine.params",
    "StructuredOutputsParams": "outsize.engine.params",
    "evaluate": "outsize.evaluation",
    "export": "outsize.exporting.api",
    "rl": "outsize.reinforcement.api",
    "train": "outsize.training.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("outsize")
    if name not in _HOMES:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
