"""From a step's scheduled tokens to its batch."""

from collections.abc import Mapping, Sequence

from outsize.engine.drafts import Proposal
from outsize.engine.request import Request, SequenceState
from outsize.engine.sampler import draw_for
from outsize.engine.scheduler import ScheduledTokens
from outsize.ops.batch import Batch
from outsize.runtime.backends import Draws


class ModelInput:
    """A step's batch, with the `rows` of it whose logits are wanted. For each of those, `scored`
    has its sequence, its position, and its token if that is a draft token. `pooled` has the
    requests that want rows of another head, with how many of `pooled_rows` each does."""

    def __init__(
        self, work: Sequence[ScheduledTokens], proposals: Mapping[SequenceState, Proposal]
    ) -> None:
        self.work, self.proposals = work, proposals
        self.scored: list[tuple[SequenceState, int, int | None]] = []
        self.rows: list[int] = []
        self.pooled: list[tuple[Request, int]] = []
        self.pooled_rows: list[int] = []
        segments, first_row = [], 0
        for seq, start, end in work:
            unscored, drafted = seq.unscored, proposals[seq].tokens if seq in proposals else []
            tokens = seq.tokens[start:end] + drafted
            segments.append(seq.segment(tokens, start))
            positions = [*range(max(start, unscored.start), min(end, unscored.stop))]
            if end == len(seq.tokens) and seq.request.max_tokens:
                positions += range(end - 1, end + len(drafted))
            if pooling := seq.request.pooling:
                wanted = range(max(start, pooling.wanted.start), min(end, pooling.wanted.stop))
                if pooling.takes_logits:
                    positions += wanted
                elif wanted:
                    self.pooled.append((seq.request, len(wanted)))
                    self.pooled_rows += (first_row + position - start for position in wanted)
            self.scored += [(seq, p, drafted[p - end] if p >= end else None) for p in positions]
            self.rows += [first_row + position - start for position in positions]
            first_row += len(tokens)
        self.batch = Batch(segments)
        self.spans = [(each.start, each.end) for each in segments]

    def draws(self) -> Draws:
        """For a GPU to sample with. A row that forks also sample from has no one draw."""
        return [
            None if seq.forks or seq.request.pooling else draw_for(seq, position)
            for seq, position, _ in self.scored
        ]
