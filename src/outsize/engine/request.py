"""A request, and the state of each of its choices."""

from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from outsize import _native
from outsize.engine.constraint import Constraint
from outsize.engine.fair_share import RequestGroup
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.token_filter import TokenFilter
from outsize.memory.adapters import Adapter
from outsize.memory.disk_pages import Restore
from outsize.ops.batch import State
from outsize.text.grammar import Thinking
from outsize.text.reply import ReplyText

# One level of priority is worth this much waiting, so a request of any level gets its turn.
PRIORITY_SECONDS = 10


@dataclass(eq=False)
class Request:
    result: RequestOutput  # Grows as the engine steps.
    params: SamplingParams
    rule: _native.SamplingRule
    max_tokens: int
    arrival: float
    priority: int  # Lower goes first.
    adapter: Adapter | None
    identity: bytes  # Of all besides tokens that its keys and values depend on.
    constraint: Constraint | None
    shown_tokens: Collection[int]  # Special tokens that stay in the text.
    error: Exception | None = None
    token_filter: TokenFilter | None = None
    group: RequestGroup = field(default_factory=RequestGroup)
    history_length: int | None = None  # How much of the prompt the next turn repeats, if not all.
    thinking: Thinking = Thinking.NEVER  # How its replies start.


@dataclass(eq=False)
class SequenceState:
    """There are no phases: a sequence has tokens that are known, and some of them are computed."""

    request: Request
    output: CompletionOutput
    reply: ReplyText
    constraint: Constraint | None
    tokens: list[int]
    computed: int = 0
    logprob: float = 0.0  # Of its newest token.
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    restores: deque[Restore] = field(default_factory=deque)
    adapter_arrival: Future[None] | None = None
    preempted: bool = False
    far: bool = False  # Whether its pages are in RAM, beside a GPU's.
    state: State | None = None

    @property
    def turn(self) -> tuple[float, int]:
        return self.request.arrival + PRIORITY_SECONDS * self.request.priority, self.output.index

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def ready(self) -> bool:
        """Whether nothing that it needs is still on its way from disk."""
        arrival = self.adapter_arrival
        return not self.restores and (
            arrival is None or (arrival.done() and not arrival.exception())
        )

    @property
    def prompt_length(self) -> int:
        return len(self.request.result.prompt_token_ids)

    @property
    def unscored(self) -> range:
        """Prompt positions whose logits are still wanted. The first sequence scores the prompt."""
        scores = self.request.result.prompt_logprobs
        if scores is None or self.output.index > 0:
            return range(0)
        return range(len(scores) - 1, self.prompt_length - 1)

    @property
    def awaits_scores(self) -> bool:
        """The other choices wait for that, so the prompt's scores precede every reply."""
        scores = self.request.result.prompt_logprobs
        return self.output.index > 0 and scores is not None and len(scores) < self.prompt_length

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1
