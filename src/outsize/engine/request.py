"""A request, and the state of each of its choices."""

from dataclasses import dataclass, field

from outsize import _native
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.errors import OutsizeError
from outsize.text.reply import ReplyText


@dataclass(eq=False)
class Request:
    result: RequestOutput  # Grows as the engine steps.
    params: SamplingParams
    rule: _native.SamplingRule
    max_tokens: int
    error: OutsizeError | None = None


@dataclass(eq=False)
class Choice:
    """There are no phases: a choice has tokens that are known, and some of them are computed."""

    request: Request
    output: CompletionOutput
    reply: ReplyText
    tokens: list[int]
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return len(self.request.result.prompt_token_ids)

    @property
    def unscored(self) -> range:
        """Prompt positions whose logits are still wanted. The first choice scores the prompt."""
        scores = self.request.result.prompt_logprobs
        if scores is None or self.output.index > 0:
            return range(0)
        return range(len(scores) - 1, self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1
