"""Learns what speculation gains and costs, from the steps before."""

from collections.abc import Hashable, Sequence

from outsize.engine.drafts import DraftToken

_KEPT = 0.95  # Of the timings' weight, with each step.
_PRIOR_TOKENS = 6  # A prior counts for this many.
_KEPT_EVIDENCE = 0.997  # Evidence fades, so a draft that was given up on is tried again.


class SpeculationCostModel:
    """Predicts whether a draft token is worth its time.

    A step that verifies n tokens takes about a + b * n seconds, and gives at least one token a
    sequence. A draft token pays if its chance is more than the tokens that its time would
    otherwise give.

    `token_share` is b / (a + b), until that has been measured.
    """

    def __init__(self, token_share: float) -> None:
        self.steps = 0
        self.draft_seconds = 0.0  # For one round of draft tokens.
        self._token_share = token_share
        self._moments = [0.0] * 5  # Sums of 1, n, t, n * n and n * t.
        self._made = self._made_each = self._spent = 0.0
        self._evidence: dict[Hashable, tuple[float, float]] = {}  # Accepted, and in all.

    @property
    def tokens_per_second(self) -> float:
        return self._made / self._spent

    @property
    def sequence_tokens_per_second(self) -> float:
        return self._made_each / self._spent

    @property
    def token_seconds(self) -> float:
        weight, n, t, nn, nt = self._moments
        prior = t / weight * self._token_share / (1 + self._token_share * (n / weight - 1))
        return max(prior / 4, (nt - n * t / weight + 4 * prior) / (nn - n * n / weight + 4))

    def chance(self, token: DraftToken) -> float:
        right, tried = self._evidence.get(token.kind, (0, 0))
        return (right + _PRIOR_TOKENS * token.prior) / (tried + _PRIOR_TOKENS)

    @property
    def usual_chance(self) -> float:
        right, tried = (sum(pair[side] for pair in self._evidence.values()) for side in (0, 1))
        return (right + _PRIOR_TOKENS * 0.85) / (tried + _PRIOR_TOKENS)

    def observe_step(
        self, verified: int, verifying: float, made: int, seconds: float, sequences: int = 1
    ) -> None:
        self._made_each = _KEPT * self._made_each + made / sequences
        self.steps += 1
        seen = 1, verified, verifying, verified * verified, verified * verifying
        self._moments = [_KEPT * old + new for old, new in zip(self._moments, seen, strict=True)]
        self._made, self._spent = _KEPT * self._made + made, _KEPT * self._spent + seconds
        self._evidence = {
            kind: (_KEPT_EVIDENCE * right, _KEPT_EVIDENCE * tried)
            for kind, (right, tried) in self._evidence.items()
        }

    def observe_round(self, seconds: float) -> None:
        known = self.draft_seconds or seconds
        self.draft_seconds = known + 0.1 * (min(seconds, 2 * known) - known)

    def observe_acceptance(self, drafted: Sequence[DraftToken], accepted: int) -> None:
        """Those after the first rejected one say nothing."""
        for place, token in enumerate(drafted[: accepted + 1]):
            right, tried = self._evidence.get(token.kind, (0, 0))
            self._evidence[token.kind] = right + (place < accepted), tried + 1
