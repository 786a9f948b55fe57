"""Speculative decoding (Leviathan et al., 2023): draft several tokens, verify them in one pass.

The model's own token is always the one that is kept. A draft token decides only whether the next
row of logits, already computed, may be used too. So no draft can change a bit of the output.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from outsize.engine.drafts import (
    DraftLayerProposer,
    DraftModelProposer,
    PromptLookup,
    Proposal,
    Proposer,
)
from outsize.engine.model_input import ModelInput
from outsize.engine.request import SequenceState
from outsize.engine.scheduler import Scheduler
from outsize.engine.speculation_cost import SpeculationCostModel
from outsize.runtime.runner import Runner

MOST_DRAFT_TOKENS = 24
# What one more token adds to a pass if the weights stream, and if not, until that has been timed.
TOKEN_SHARES = 0.02, 0.35
# A self-speculative draft displaces pinned weights, so it is loaded only for a few long replies,
MOST_SEQUENCES = 4
LEAST_TOKENS_LEFT = 16
# and leaves after this many steps without draft tokens, or a trial in which it lost.
IDLE_STEPS = 4
TRIAL_STEPS = 8
REST_FACTOR = 10  # It then stays away this many times as long as the trial took.


class Speculator:
    """Chooses each step's draft tokens. A step with prefill gets none, since it is full anyway."""

    def __init__(self, runner: Runner) -> None:
        self.draft_tokens = Counter({"accepted": 0, "rejected": 0})
        self._runner = runner
        self._lookup, self._model = PromptLookup(), DraftModelProposer(runner)
        if runner.draft_layer:
            self._model = DraftLayerProposer(runner, runner.draft_layer)
        self._cost_models: dict[bool, SpeculationCostModel] = {}  # By whether a draft is loaded.
        self._idle_steps = self._sequences = 0
        self._started = self._loaded_at = self._rests_until = 0.0

    def propose(
        self, decoding: Sequence[SequenceState], scheduler: Scheduler
    ) -> dict[SequenceState, Proposal]:
        """`decoding` is empty if the step has any prefill."""
        self._sequences = len(decoding)
        self._place_self_draft(decoding, scheduler.step_time.has_rivals)
        self._started = time.perf_counter()
        if not decoding or not self._costs.steps:
            return {}
        proposals = [Proposal(seq) for seq in decoding]
        if self._runner.draft_is_loaded:
            rows = min(scheduler.step_tokens, len(decoding) * (1 + MOST_DRAFT_TOKENS))
            self._runner.workspace_floor = rows
        self._extend(proposals, scheduler)
        return {proposal.seq: proposal for proposal in proposals if proposal.drafted}

    def follow(self, step: ModelInput) -> None:
        """Comes after a step's sampling, and before its pages are saved or freed."""
        if isinstance(self._model, DraftLayerProposer):
            self._model.follow([seq for seq, *_ in step.work], step.batch)

    def observe(self, accepted: Mapping[Proposal, int], verifying: float) -> None:
        """How many tokens of each proposal were accepted, and how long the pass took."""
        drafted, right = sum(len(each.drafted) for each in accepted), sum(accepted.values())
        self.draft_tokens.update(accepted=right, rejected=drafted - right)
        self._idle_steps = 0 if drafted else self._idle_steps + 1
        if sequences := self._sequences:
            seconds = time.perf_counter() - self._started
            self._costs.observe_step(
                sequences + drafted, verifying, sequences + right, seconds, sequences
            )
            for proposal, count in accepted.items():
                self._costs.observe_acceptance(proposal.drafted, count)

    @property
    def _costs(self) -> SpeculationCostModel:
        if (loaded := self._runner.draft_is_loaded) not in self._cost_models:
            token_share = TOKEN_SHARES[not self._runner.plan.streamed]
            self._cost_models[loaded] = SpeculationCostModel(token_share)
        return self._cost_models[loaded]

    def _extend(self, active: list[Proposal], scheduler: Scheduler) -> None:
        costs, room = self._costs, scheduler.step_tokens - len(active)
        proposer: Proposer = self._model if self._runner.draft_is_loaded else self._lookup
        rate, token_seconds = costs.tokens_per_second, costs.token_seconds
        for depth in range(1, MOST_DRAFT_TOKENS + 1):
            active = [each for each in active if _tokens_left(each.seq) > depth][:room]
            if active and proposer is self._model:
                least = rate * (token_seconds + costs.draft_seconds / len(active))
                active = [each for each in active if each.chance * costs.usual_chance > least]
                active = [
                    each for each in active if scheduler.manager_of(each.seq).grow(each.seq, depth)
                ]
                self._runner.make_room(1, 1)  # For any new pages.
                if not self._runner.draft_is_loaded:
                    return
            if not active:
                return
            started, asked = time.perf_counter(), active
            tokens, active = proposer.propose(asked), []
            costs.observe_round(time.perf_counter() - started)
            for proposal, token in zip(asked, tokens, strict=True):
                chance = proposal.chance * costs.chance(token) if token else 0
                pays = chance > rate * token_seconds
                if token and pays and scheduler.manager_of(proposal.seq).grow(proposal.seq, depth):
                    proposal.drafted.append(token)
                    proposal.chance = chance
                    active.append(proposal)
                    room -= 1

    def _place_self_draft(self, decoding: Sequence[SequenceState], has_rivals: bool) -> None:
        """It is of use only whole, so it would take a busy model's share of the pool."""
        runner, now = self._runner, time.monotonic()
        if not runner.has_self_draft:
            return
        plain = self._cost_models.get(False)
        if runner.draft_is_loaded:
            costs = self._costs
            lost = False
            if plain and costs.steps >= TRIAL_STEPS:
                lost = costs.sequence_tokens_per_second < plain.sequence_tokens_per_second
            is_crowded = has_rivals or len(decoding) > MOST_SEQUENCES
            if lost or is_crowded or self._idle_steps >= IDLE_STEPS:
                runner.unload_self_draft()
                self._rests_until = now + REST_FACTOR * min(now - self._loaded_at, 10) * lost
        elif has_rivals:
            return
        elif plain and plain.steps and now >= self._rests_until and _are_worth_it(decoding):
            runner.load_self_draft()
            self._idle_steps, self._loaded_at = 0, now
            self._cost_models.pop(True, None)


def _are_worth_it(decoding: Sequence[SequenceState]) -> bool:
    few = 0 < len(decoding) <= MOST_SEQUENCES
    return few and max(map(_tokens_left, decoding)) >= LEAST_TOKENS_LEFT


def _tokens_left(seq: SequenceState) -> int:
    return seq.request.max_tokens - len(seq.output.token_ids)
