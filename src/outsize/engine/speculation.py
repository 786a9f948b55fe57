"""Speculative decoding (Leviathan et al., 2023): guess several tokens, and check them in one pass.

The model's own token is always the one that is kept. A guess decides only whether the next row of
logits, already computed, may be used too. So no draft can change a bit of the output.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from outsize.engine.drafts import Draft, ModelDraft, PromptLookup, Proposal
from outsize.engine.request import SequenceState
from outsize.engine.scheduler import Scheduler
from outsize.engine.speculation_cost import SpeculationCostModel
from outsize.runtime.runner import Runner

MOST_GUESSES = 24
# What one more token adds to a pass, at first sight: if the weights stream, and if they do not.
TOKEN_SHARES = 0.02, 0.35
# The substitute displaces pinned weights, so it is loaded only for a few long replies,
MOST_STREAMS = 4
LEAST_TOKENS_LEFT = 16
# and leaves after this many steps without guesses, or a trial in which it lost.
IDLE_STEPS = 4
TRIAL_STEPS = 8
REST_FACTOR = 10  # It then stays away this many times as long as the trial took.


class Speculator:
    """Guesses only in steps that have no prefill, which fills a pass better than guesses do."""

    def __init__(self, runner: Runner) -> None:
        self.guesses = Counter({"accepted": 0, "rejected": 0})
        self._runner = runner
        self._lookup, self._model = PromptLookup(), ModelDraft(runner)
        self._payoffs: dict[
            bool, SpeculationCostModel
        ] = {}  # With the draft model loaded, and without.
        self._idle_steps = self._streams = 0
        self._started = self._loaded_at = self._rests_until = 0.0

    def propose(
        self, streams: Sequence[SequenceState], scheduler: Scheduler
    ) -> dict[SequenceState, Proposal]:
        """`streams` is empty if the step is not theirs alone."""
        self._streams = len(streams)
        self._place_substitute(streams)
        self._started = time.perf_counter()
        if not streams or not self._payoff.steps:
            return {}
        proposals = [Proposal(seq) for seq in streams]
        if self._runner.draft_is_loaded:
            rows = min(scheduler.step_tokens, len(streams) * (1 + MOST_GUESSES))
            self._runner.workspace_floor = rows
        self._extend(proposals, scheduler)
        return {proposal.seq: proposal for proposal in proposals if proposal.guesses}

    def observe(self, accepted: Mapping[Proposal, int], verifying: float) -> None:
        """How many guesses of each proposal were right, and how long the pass took."""
        guessed, right = sum(len(each.guesses) for each in accepted), sum(accepted.values())
        self.guesses.update(accepted=right, rejected=guessed - right)
        self._idle_steps = 0 if guessed else self._idle_steps + 1
        if streams := self._streams:
            seconds = time.perf_counter() - self._started
            self._payoff.observe_step(
                streams + guessed, verifying, streams + right, seconds, streams
            )
            for proposal, count in accepted.items():
                self._payoff.observe_guesses(proposal.guesses, count)

    @property
    def _payoff(self) -> SpeculationCostModel:
        if (drafts := self._runner.draft_is_loaded) not in self._payoffs:
            self._payoffs[drafts] = SpeculationCostModel(
                TOKEN_SHARES[not self._runner.plan.streamed]
            )
        return self._payoffs[drafts]

    def _extend(self, active: list[Proposal], scheduler: Scheduler) -> None:
        payoff, room = self._payoff, scheduler.step_tokens - len(active)
        draft: Draft = self._model if self._runner.draft_is_loaded else self._lookup
        rate, token_seconds = payoff.tokens_per_second, payoff.token_seconds
        for depth in range(1, MOST_GUESSES + 1):
            active = [each for each in active if _tokens_left(each.seq) > depth][:room]
            if active and draft is self._model:
                least = rate * (token_seconds + payoff.guess_seconds / len(active))
                active = [each for each in active if each.chance * payoff.usual_chance > least]
                active = [
                    each for each in active if scheduler.cache_of(each.seq).grow(each.seq, depth)
                ]
                self._runner.make_room(1, 1)  # For any new pages.
                if not self._runner.draft_is_loaded:
                    return
            if not active:
                return
            started, guessing = time.perf_counter(), active
            guesses, active = draft.guess(guessing), []
            payoff.observe_round(time.perf_counter() - started)
            for proposal, guess in zip(guessing, guesses, strict=True):
                chance = proposal.chance * payoff.chance(guess) if guess else 0
                pays = chance > rate * token_seconds
                if guess and pays and scheduler.cache_of(proposal.seq).grow(proposal.seq, depth):
                    proposal.guesses.append(guess)
                    proposal.chance = chance
                    active.append(proposal)
                    room -= 1

    def _place_substitute(self, streams: Sequence[SequenceState]) -> None:
        runner, now = self._runner, time.monotonic()
        if not runner.has_self_draft:
            return
        plain = self._payoffs.get(False)
        # Every guess would read the keys and values that are on the drive.
        spill = runner.plan.spill
        spilled = bool(spill and any(len(each.pages) > spill.resident_pages for each in streams))
        if runner.draft_is_loaded:
            payoff = self._payoff
            lost = False
            if plain and payoff.steps >= TRIAL_STEPS:
                lost = payoff.stream_tokens_per_second < plain.stream_tokens_per_second
            if lost or spilled or self._idle_steps >= IDLE_STEPS or len(streams) > MOST_STREAMS:
                runner.unload_self_draft()
                self._rests_until = now + REST_FACTOR * min(now - self._loaded_at, 10) * lost
        elif (
            plain
            and plain.steps
            and now >= self._rests_until
            and not spilled
            and _are_worth_it(streams)
        ):
            runner.load_self_draft()
            self._idle_steps, self._loaded_at = 0, now
            self._payoffs.pop(True, None)


def _are_worth_it(streams: Sequence[SequenceState]) -> bool:
    return 0 < len(streams) <= MOST_STREAMS and max(map(_tokens_left, streams)) >= LEAST_TOKENS_LEFT


def _tokens_left(seq: SequenceState) -> int:
    return seq.request.max_tokens - len(seq.output.token_ids)
