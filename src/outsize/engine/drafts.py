"""Proposers of draft tokens: cheap predictions of the tokens that come next."""

import math
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from outsize.engine import sampler
from outsize.engine.request import SequenceState
from outsize.errors import InputError
from outsize.kernels.draws import Drawn
from outsize.ops.batch import Batch, InputEmbeddings, Segment
from outsize.runtime.backends import Distribution, Row
from outsize.runtime.layer_executor import LayerExecutor
from outsize.runtime.runner import Runner

# For the longest end of a sequence that occurs earlier: the chance that it goes on as it did there.
_MATCHES = {8: 0.85, 5: 0.7, 3: 0.45, 2: 0.25}
_LOOKUP_TOKENS = 1 << 15
_CONFIDENCE_BANDS = 5
_LATER_SHARE = 0.85  # A draft layer was trained for one token, so later ones are right less often.
# A draft layer keeps a row for each sequence of a step, outside the pool. With more, none drafts.
MOST_KEPT_ROWS = 64


class DraftToken(NamedTuple):
    """A proposed token, with what is known of its chance of being accepted."""

    token: int
    kind: Hashable  # Tokens of one kind are accepted about equally often.
    prior: float  # How often, until that has been measured.


@dataclass(eq=False)
class Proposal:
    """A sequence's draft tokens for one step."""

    seq: SequenceState
    drafted: list[DraftToken] = field(default_factory=list)
    chance: float = 1.0  # That all of them are accepted.
    extended: SequenceState | None = None  # The sequence with them, for a proposer that samples.
    hidden: Tensor | None = None  # The draft layer's row that the last of them came from.

    @property
    def tokens(self) -> list[int]:
        return [each.token for each in self.drafted]


class Proposer(Protocol):
    """A source of draft tokens."""

    def propose(self, proposals: Sequence[Proposal]) -> list[DraftToken | None]:
        """The token after each proposal's last. One that drops that token is not given again."""


class PromptLookup:
    """Continues an n-gram that occurred before, as replies often do in code, quotes and edits."""

    def __init__(self) -> None:
        self._texts = WeakKeyDictionary[SequenceState, bytearray]()

    def propose(self, proposals: Sequence[Proposal]) -> list[DraftToken | None]:
        return [self._continue(proposal.seq, proposal.tokens) for proposal in proposals]

    def _continue(self, seq: SequenceState, drafted: list[int]) -> DraftToken | None:
        text = self._texts.setdefault(seq, bytearray())
        text += array("i", seq.tokens[len(text) // 4 :]).tobytes()
        ending = text[-4 * max(_MATCHES) :] + array("i", drafted).tobytes()
        first, found = max(0, len(text) - 4 * _LOOKUP_TOKENS), None
        for length, prior in reversed(_MATCHES.items()):
            key, at = ending[-4 * length :], len(text) - 3
            if len(key) < 4 * length:
                break
            while (at := text.rfind(key, first, min(at + len(key) - 1, len(text) - 4))) % 4:
                if at < 0:
                    return found
            found = DraftToken(
                array("i", text[at + len(key) : at + len(key) + 4])[0], length, prior
            )
        return found


class DraftModelProposer:
    """Samples from a draft model, with the noise that the model will use, so they mostly agree."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def propose(self, proposals: Sequence[Proposal]) -> list[DraftToken | None]:
        seqs = [_extended(proposal) for proposal in proposals]
        rows = self._runner.run_draft(Batch([_last_token(seq) for seq in seqs]))
        return [self._pick(seq, row) for seq, row in zip(seqs, rows, strict=True)]

    def _pick(self, seq: SequenceState, row: Row) -> DraftToken | None:
        assert not isinstance(row, Drawn)
        if math.isnan(row.logprob_of[0]) or (seq.constraint and seq.constraint.complete):
            return None
        if row.size != (size := self._runner.model.vocab_size):  # They are padded differently.
            padded = np.full(size, -np.inf, np.float32)
            padded[: row.size] = row.logits.numpy()[:size]
            row = Distribution(torch.from_numpy(padded), row.logprobs)
        try:
            token = sampler.next_token(self._runner.cpu, seq, row)
            if seq.constraint:
                seq.constraint.advance(token)
        except InputError:  # The grammar's fault is for the model's own token to meet.
            return None
        seq.tokens.append(token)
        confidence = math.exp(row.logprob_of[token]) if token < len(row.logprob_of) else 0
        band = min(_CONFIDENCE_BANDS - 1, int(confidence * _CONFIDENCE_BANDS))
        greedy = seq.request.params.temperature == 0
        return DraftToken(token, (greedy, band), 0.4 + 0.6 * (band + 0.8) / _CONFIDENCE_BANDS)


class DraftLayerProposer(DraftModelProposer):
    """Samples from the model's own layer for multi-token prediction.

    At each position the layer takes the model's hidden state and the next token, and predicts the
    token after that. For further ones, its own hidden state stands in for the model's.
    """

    def __init__(self, runner: Runner, layer: LayerExecutor) -> None:
        super().__init__(runner)
        self._layer = layer
        self._newest = WeakKeyDictionary[SequenceState, Tensor]()  # For the last step's sequences.

    def follow(self, seqs: Sequence[SequenceState], batch: Batch) -> None:
        """Fills the layer's pages for a step, once its tokens have been sampled."""
        rows = {
            seq: first + len(seq.tokens) - 2 - segment.start
            for seq, segment, first in zip(seqs, batch.segments, batch.bounds, strict=False)
            if seq.output.token_ids and seq.left == 1 and not seq.output.finished()
        }
        rows = rows if len(rows) <= MOST_KEPT_ROWS else {}
        shifted = Batch(list(map(_next_tokens, seqs, batch.segments)))
        kept = self._runner.follow_with_layer(shifted, list(rows.values()))
        for segment in shifted.segments:  # Or a recorded step would keep images' rows in memory.
            cast(list[InputEmbeddings], segment.embeddings).clear()
        self._newest = WeakKeyDictionary(zip(rows, kept, strict=True))

    def propose(self, proposals: Sequence[Proposal]) -> list[DraftToken | None]:
        tokens: dict[Proposal, DraftToken | None] = dict.fromkeys(proposals)
        able = [each for each in proposals if each.seq in self._newest]
        if not (able and self._runner.head_is_pinned):  # It would be read for every token.
            return list(tokens.values())
        seqs = [_extended(each) for each in able]
        if depth := len(able[0].drafted):
            batch = Batch([_next_tokens(seq, _last_token(seq, behind=1)) for seq in seqs])
            rows = self._layer.extend(batch, [cast(Tensor, each.hidden) for each in able])
        else:
            rows = [self._newest[each.seq] for each in able]
        for each, seq, (row, hidden) in zip(able, seqs, self._layer.finish(rows), strict=True):
            each.hidden = hidden
            if token := self._pick(seq, row):
                prior = token.prior * (_LATER_SHARE if depth else 1)
                tokens[each] = DraftToken(token.token, (token.kind, min(depth, 2)), prior)
        return list(tokens.values())


def _last_token(seq: SequenceState, behind: int = 0) -> Segment:
    """A draft leaves a recurrent state as it is."""
    segment, state = seq.segment(seq.tokens[-1:], len(seq.tokens) - 1 - behind), seq.kv.state
    return replace(segment, state=state._replace(firm=state.taken)) if state else segment


def _next_tokens(seq: SequenceState, segment: Segment) -> Segment:
    """A draft layer's input: at each position, what follows it. After a rejected token, any token
    will do."""
    known = seq.tokens[segment.start + 1 : segment.end + 1]
    return replace(
        segment,
        token_ids=[*known, *segment.token_ids[len(known) :]],
        adapter=None,
        embeddings=[
            each._replace(start=each.start - 1)
            for each in segment.embeddings
            if each.overlaps(segment.start + 1, segment.end + 1)
        ],
        grids=[each._replace(start=max(0, each.start - 1)) for each in segment.grids],
    )


def _extended(proposal: Proposal) -> SequenceState:
    if proposal.extended is None:
        seq = proposal.seq
        constraint = seq.constraint and seq.constraint.fork()
        proposal.extended = replace(seq, tokens=list(seq.tokens), constraint=constraint)
    return proposal.extended
