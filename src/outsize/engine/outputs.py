"""What a request gives back, named as in vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probability of a token, before any bias, penalty or temperature."""

    logprob: float
    rank: int
    decoded_token: str  # Bytes that are only part of a character are escaped, as in `\xf0`.
    bytes: bytes


@dataclass
class CompletionOutput:
    """One of the `n` replies to a prompt."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    logprobs: list[Mapping[int, Logprob]] | None = None
    finish_reason: str | None = None  # "stop", "length" or "abort".
    stop_reason: int | str | None = None  # The stop string or stop token, but None for EOS.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its replies."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Mapping[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)
