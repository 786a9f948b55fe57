"""Predicts a step's time from those before it, to size prefill chunks."""

from collections.abc import Iterable

# A step that is merely a pass over the weights leaves this much more time for prefill.
HEADROOM = 1.25
# With no reply to keep smooth, steps may be this much longer. Newcomers still wait for one.
QUIET_FACTOR = 4
_TILE_TOKENS = 4
_MANY_TOKENS = 8


def attention_work(start: int, end: int) -> int:
    """Reading a position's keys and values costs about as much as three queries on them."""
    return (end - start + 3) * (start + end + 1) // 2


class StepTimeModel:
    """Predicts a step's time.

    A step takes the longer of one pass over the weights and its tokens' arithmetic, and then
    its attention. While the pass dominates, it hides what tokens cost, so each step tries more.
    """

    def __init__(self, target: float | None, experts_stream: bool = False) -> None:
        self.target, self._experts_stream = target, experts_stream
        self.tokens = 0  # In all steps so far.
        self.has_rivals = False  # Whether other models wait for their turn.
        self.pass_seconds = self.token_seconds = self._work_seconds = 0.0

    @property
    def reachable_target(self) -> float:
        return max(self.target or 0, HEADROOM * self.pass_seconds)

    def least_token_seconds(self, step_tokens: int) -> float:
        """What a token of a long prompt costs, where a step holds so many."""
        return max(self.token_seconds, self.pass_seconds / step_tokens, 1e-6)

    def observe(self, spans: Iterable[tuple[int, int]], seconds: float, attending: float) -> None:
        spans = list(spans)
        tokens, dense = sum(end - start for start, end in spans), seconds - attending
        self.tokens += tokens
        work = sum(attention_work(*span) for span in spans)
        if tokens == 1 or dense < self.pass_seconds:
            self.pass_seconds = _blend(self.pass_seconds, dense)
        if tokens >= _MANY_TOKENS and dense < 1.1 * self.pass_seconds:
            self.token_seconds = dense / tokens / 1.5
        elif tokens >= _MANY_TOKENS or dense < tokens * self.token_seconds:
            self.token_seconds = _blend(self.token_seconds, dense / tokens)
        if work >= 500:  # Less is mostly overhead.
            self._work_seconds = _blend(self._work_seconds, attending / work)

    def cost(self, start: int, end: int) -> float:
        return (end - start) * self.token_seconds + attention_work(start, end) * self._work_seconds

    def allowance(self, decoding: float) -> float:
        """The time for prefill, in a step whose decoding costs so much."""
        # Even a short prefill reads nearly every absent expert, so cutting it spares no newcomer.
        is_quiet = not (decoding or self.has_rivals)
        if self.target is None or (self._experts_stream and is_quiet):
            return float("inf")
        if is_quiet:
            return QUIET_FACTOR * self.reachable_target
        return max(self.reachable_target, HEADROOM * decoding) - decoding

    def chunk(self, start: int, most: int, seconds: float, beside: int) -> int:
        """How many tokens from `start` fit in `seconds`, in a step that has `beside` already."""
        if self.cost(start, start + most) <= seconds:
            return most
        fitting, too_many = 0, most
        while too_many - fitting > 1:
            middle = (fitting + too_many) // 2
            fits = self.cost(start, start + middle) <= seconds
            fitting, too_many = (middle, too_many) if fits else (fitting, middle)
        spare = (beside + fitting) % _TILE_TOKENS
        return fitting - spare if fitting > 2 * _TILE_TOKENS else fitting


def _blend(known: float, seen: float) -> float:
    """One step that the machine held up must not shrink the next ones much."""
    return known + 0.4 * (min(seen, 1.5 * known) - known) if known else seen
