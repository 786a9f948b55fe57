"""From a step's work to its batch."""

import math
from collections.abc import Mapping, Sequence

from outsize.engine.drafts import Proposal
from outsize.engine.request import SequenceState
from outsize.engine.sampler import draw_for
from outsize.engine.scheduler import ScheduledTokens
from outsize.errors import ModelError
from outsize.gpu.draws import Drawn
from outsize.ops.batch import Batch
from outsize.runtime.backends import Draws, Row

Wanted = list[tuple[SequenceState, int, int | None]]


def assemble(
    work: Sequence[ScheduledTokens], proposals: Mapping[SequenceState, Proposal]
) -> tuple[Batch, Wanted, list[int]]:
    """Also gives the tokens whose logits are wanted: whose each is, its position, and the token
    itself if it is a draft token; and then their rows in the batch."""
    segments, wanted, rows, first_row = [], [], [], 0
    for seq, start, end in work:
        unscored, drafted = seq.unscored, proposals[seq].tokens if seq in proposals else []
        tokens = seq.tokens[start:end] + drafted
        segments.append(seq.segment(tokens, start))
        positions = [*range(max(start, unscored.start), min(end, unscored.stop))]
        if end == len(seq.tokens) and seq.request.max_tokens:
            positions += range(end - 1, end + len(drafted))
        wanted += [(seq, p, drafted[p - end] if p >= end else None) for p in positions]
        rows += [first_row + position - start for position in positions]
        first_row += len(tokens)
    return Batch(segments), wanted, rows


def draws(wanted: Wanted) -> Draws:
    """A row that forks also sample from has no one draw."""
    return [None if seq.forks else draw_for(seq, position) for seq, position, _ in wanted]


def check_finite(row: Row) -> None:
    if math.isnan(row.logprob if isinstance(row, Drawn) else row.logprob_of[0]):
        raise ModelError("The model's logits are not finite. Check its weights for NaNs.")
