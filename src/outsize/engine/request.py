"""A request, and the state of each of its sequences."""

import hashlib
from array import array
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from outsize import _native
from outsize._native import PAGE_TOKENS
from outsize.engine.constraint import Constraint
from outsize.engine.fair_share import RequestGroup
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.pooling import Pooling
from outsize.engine.token_filter import TokenFilter
from outsize.memory.adapters import Adapter
from outsize.memory.incoming_pages import IncomingPages
from outsize.ops.batch import PREVIOUS_TOKENS, Grid, InputEmbeddings, Segment, State
from outsize.text.grammar import Thinking
from outsize.text.image_tokens import PromptImage
from outsize.text.reply import IncrementalDetokenizer

if TYPE_CHECKING:
    from outsize.engine.page_export import PageExport

# One level of priority is worth this much waiting, so a request of any level gets its turn.
PRIORITY_SECONDS = 10
NO_PAGE = -1  # In a page table: behind the window, or not needed yet.


class ForkPoint(NamedTuple):
    """Where sequences find the end of a prompt, or of an earlier reply, in the prefix cache."""

    tokens: int  # Its position.
    key: int  # The base key of its part-full pages and its recurrent state.
    taken: int  # How many tokens that state has taken in.


class Restore(NamedTuple):
    """The pages of a prefix that are on their way from disk, or from another replica."""

    keys: list[int]
    pages: list[int]
    reads: Collection[Future[Any]]
    in_memory: int  # How many tokens the prefix would have had without them,
    local: int  # and without those of another replica.
    incoming: IncomingPages | None


@dataclass(eq=False)
class Request:
    """One prompt, and how its replies are to be sampled."""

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
    embeddings: Sequence[InputEmbeddings] = ()  # For parts of the prompt.
    images: Sequence[PromptImage] = ()  # Their embeddings are made only if they are needed,
    tower_identity: bytes = b""  # by the tower that this stands for.
    pooling: Pooling | None = None  # If it is for an embedding or a score, and not for a reply.
    export: "PageExport | None" = None  # If it is for its pages, which another replica wants.
    scorer: int = 0  # The sequence that gives any log-probabilities of the prompt.
    fork_point: ForkPoint | None = None
    # If given, it gets the end of each reply, by index: the `fork_point` of that reply's next turn.
    end_points: dict[int, ForkPoint] | None = None

    @property
    def bidirectional(self) -> bool:
        """If so, it is read in one step, and its pages are of no use afterwards."""
        return bool(self.pooling and self.pooling.bidirectional)

    @cached_property
    def grids(self) -> list[Grid]:
        return [grid for image in self.images for grid in image.grids]


@dataclass(eq=False)
class SequencePages:
    """What a running sequence holds of the KV cache. Only its KVCacheManager changes this."""

    table: "array[int]" = field(default_factory=lambda: array("i"))  # As a Segment's `pages`.
    groups: int = 1
    full_rows: int = 0  # Of the table: those that are known to be computed.
    capacity: int = 0  # The positions that have pages in every group.
    state: State | None = None
    snapshots: list[int] = field(default_factory=list)  # Positions ahead, to keep its state at.
    borrowed: list[int] = field(default_factory=list)  # Pages that only its next step reads.
    restore: Restore | None = None
    stepped: bool = False  # Whether a step has begun that the manager has yet to take in.


@dataclass(eq=False)
class SequenceState:
    """One of a request's sequences. It has no phases: some of its known tokens are computed."""

    request: Request
    output: CompletionOutput
    reply: IncrementalDetokenizer
    constraint: Constraint | None
    tokens: list[int]
    computed: int = 0
    logprob: float = 0.0  # Of its newest token.
    kv: SequencePages = field(default_factory=SequencePages)
    hashes: list[int] = field(default_factory=list)  # Those that `page_hash` has made so far.
    forks: list["SequenceState"] = field(default_factory=list)  # They wait for it to prefill.
    adapter_arrival: Future[None] | None = None
    incoming: IncomingPages | None = None  # Until it is admitted.
    preempted: bool = False
    on_host: bool = False  # Whether its pages are in RAM, beside a GPU's.
    encoded: dict[PromptImage, list[InputEmbeddings]] = field(default_factory=dict)
    _embeddings: list[InputEmbeddings] = field(default_factory=list)  # The same, end to end.

    @property
    def turn(self) -> tuple[float, int]:
        return self.request.arrival + PRIORITY_SECONDS * self.request.priority, self.output.index

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def ready(self) -> bool:
        """Whether nothing that it needs is still on its way from disk, or from the tower."""
        if (image := self.next_image) and image not in self.encoded:
            return False
        if (export := self.request.export) and not export.may_compute:
            return False
        arrival = self.adapter_arrival
        return not self.kv.restore and (
            arrival is None or (arrival.done() and not arrival.exception())
        )

    @property
    def next_image(self) -> PromptImage | None:
        """The first that it has not read to its end."""
        if not (images := self.request.images) or images[-1].end <= self.computed:
            return None
        return next(image for image in images if image.end > self.computed)

    @property
    def embedded(self) -> int:
        """How many more tokens it can take, before an image whose rows it lacks."""
        for image in self.request.images:
            if image.end > self.computed and image not in self.encoded:
                return max(0, image.start - self.computed)
        return self.left

    def hold(self, encoded: dict[PromptImage, list[InputEmbeddings]]) -> None:
        """Sets the images whose rows it has. Its old segments lose the others too, or recorded
        steps would keep them in memory."""
        self.encoded = encoded
        self._embeddings[:] = (each for parts in encoded.values() for each in parts)

    def span_at(self, position: int) -> range | None:
        """The tokens that see one another, and would be parted if a step ended there."""
        spans = (span for image in self.request.images for span in image.spans)
        return next((span for span in spans if span.start < position < span.stop), None)

    @property
    def prompt_length(self) -> int:
        return len(self.request.result.prompt_token_ids)

    @property
    def unscored(self) -> range:
        """Prompt positions whose logits are still wanted."""
        scores = self.request.result.prompt_logprobs
        if scores is None or self.output.index != self.request.scorer:
            return range(0)
        return range(len(scores) - 1, self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        if (pooling := self.request.pooling) and pooling.wanted:
            return 0 if pooling.bidirectional else pooling.wanted.start
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def segment(self, token_ids: Sequence[int], start: int) -> Segment:
        own, request = self.kv, self.request
        where = start, own.table, request.adapter, self.on_host, own.state, own.groups
        previous = self.tokens[max(0, start - PREVIOUS_TOKENS) : start]
        return Segment(
            token_ids,
            *where,
            self._embeddings or request.embeddings,
            request.grids,
            previous=previous,
            bidirectional=request.bidirectional,
            second_text=request.pooling.second_text if request.pooling else None,
        )

    def page_hash(self, row: int) -> int:
        """Stands for the weights, the adapter, and all the input up to the end of a page."""
        hashes = self.hashes
        while len(hashes) <= row:
            start, end = len(hashes) * PAGE_TOKENS, (len(hashes) + 1) * PAGE_TOKENS
            digest = hashlib.sha256(hashes[-1].to_bytes(32) if hashes else self.request.identity)
            digest.update(array("i", self.tokens[start:end]))
            for given in self.request.embeddings:
                if given.overlaps(start, end):
                    digest.update(repr((given.start, len(given.rows), given.content_hash)).encode())
            for each in self.request.images:
                if start < each.end and each.start < end:
                    digest.update(self.request.tower_identity + each.image.digest)
                    digest.update(each.start.to_bytes(8))
            hashes.append(int.from_bytes(digest.digest()))
        return hashes[row]

    def page_hashes(self, rows: int) -> list[int]:
        if rows:
            self.page_hash(rows - 1)
        return self.hashes[:rows]
