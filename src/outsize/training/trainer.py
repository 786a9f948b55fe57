"""Takes steps on a run's state."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from outsize.checkpoint.rows import SlabRows, pack_rows
from outsize.memory.kv import KVPages
from outsize.memory.pager import Fate, Pager
from outsize.memory.pieces import Copy, Piece
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.planning.training_plan import TrainingPlan
from outsize.ranks.group import ALONE
from outsize.runtime.backends import Scores
from outsize.training.data.example import Example, PromptGroup
from outsize.training.dry_run import rehearsal_of
from outsize.training.layout import Layout
from outsize.training.optimiser import OptimiserUpdate, adam_rule
from outsize.training.parameters import Parameters
from outsize.training.passes import Pass, divide
from outsize.training.places import CpuPlace
from outsize.training.settings import Settings
from outsize.training.step import Hooks, Outcome, Step, Weigh

Record = Callable[[Mapping[Piece, Copy]], None]
Progress = Callable[[float], None]  # Gets the share that is done. It may raise, to stop the work.
Perform = Callable[[Callable[[Parameters], Scores]], Scores]
_Result = TypeVar("_Result")


class Trainer:
    ranks = ALONE

    def __init__(
        self,
        model: Model,
        layout: Layout,
        plan: TrainingPlan,
        pager: Pager,
        place: CpuPlace,
        settings: Settings,
        updates: int,
    ) -> None:
        self.pager = pager
        self.updates = updates  # Steps so far, less those that were skipped.
        self._model, self._layout, self._tactic = model, layout, plan.policy
        self.place, self._cpu, self._settings = place, place.cpu, settings
        self._update: OptimiserUpdate | None = None
        self._record: Record | None = None

    def initialise(self, values: Callable[[Weight, Slab], np.ndarray]) -> None:
        """Sets every trained slab from its rows in fp32."""
        slabs = [(weight, slab) for weight in self._layout.trained for slab in weight.slabs]
        self.pager.follow(self._layout.values[slab] for _, slab in slabs)
        for weight, slab in slabs:
            piece = self._layout.values[slab]
            pack_rows(self._cpu, weight, slab, values(weight, slab), self.pager.hold(piece))
            self.pager.release(piece, Fate.CHANGED)

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        """The places of this rank's share of things of those sizes."""
        return range(len(sizes))

    def divide(self, examples: Sequence[Example | PromptGroup]) -> list[Pass]:
        return divide(examples, self._tactic.pass_tokens) if examples else []

    def own_passes(self, examples: Sequence[Example]) -> list[Pass]:
        return self.divide([examples[n] for n in self.own([each.inputs for each in examples])])

    def step(self, examples: Sequence[Example], lr: float, progress: Progress) -> Outcome:
        """On the mean loss over all trained tokens."""
        passes, weight = self.own_passes(examples), 1 / sum(each.labels for each in examples)
        return self.update(passes, lambda each, _: [weight] * len(each.labels), lr, progress)

    def update(
        self, passes: Sequence[Pass], weigh: Weigh, lr: float, progress: Progress
    ) -> Outcome:
        """Gradients that are not finite change nothing."""
        outcome = self._perform(lambda step: step.train(passes, weigh), progress)
        if math.isfinite(outcome.grad_norm):
            self.updates += 1
            rule = adam_rule(self._settings, lr, self.updates, outcome.grad_norm)
            self._update = OptimiserUpdate(rule, self._layout.gradients)
        else:
            self.pager.discard(self._layout.gradients.values())
        return outcome

    def score(
        self, passes: Sequence[Pass], progress: Progress, reference: Model | None = None
    ) -> list[float]:
        """The log-probability of each label. A `reference` is scored without the adapter."""
        return self._perform(
            lambda step: [x for each in passes for x in step.score(each)], progress, reference
        )

    def lend(self, workspace: Workspace, kv: KVPages) -> tuple[Parameters, Perform]:
        """The newest weights, for passes of inference until the next step."""
        self._catch_up()
        twin, rehearsal = rehearsal_of(self._layout, self.place, None, self.pager.streams)
        real = self.place.parameters(self._layout, self.pager, None)
        for each in twin, real:
            each.workspace, each.kv = workspace, kv
        streams = not all(map(self.pager.resting, self._layout.values.values()))

        def perform(work: Callable[[Parameters], Scores]) -> Scores:
            if streams:
                rehearsal.trace = [[]]
                deque(work(twin), maxlen=0)
                self.pager.follow(*rehearsal.trace)
            return work(real)

        return real, perform

    def checkpoint(self, record: Record) -> None:
        """Of the state after the last step. It is written behind the next one, or by `settle`."""
        self._record = record

    def settle(self) -> None:
        """Applies the last update now, and waits for any checkpoint."""
        self._catch_up()
        self.pager.await_seal()

    def rows(self, weights: Sequence[Weight]) -> Iterator[np.ndarray]:
        """The settled values of each slab in turn. Each array is good until the next."""
        values, rows = self._layout.values, SlabRows(self._cpu)
        self.pager.follow(values[slab] for weight in weights for slab in weight.slabs)
        for weight in weights:
            for slab in weight.slabs:
                yield rows.unpack(weight, slab, self.pager.hold(values[slab]))
                self.pager.release(values[slab], Fate.SAME)

    def _catch_up(self) -> None:
        self._perform(lambda step: step.parameters.finish_update(), lambda _: None)
        self._begin_checkpoint()

    def _perform(
        self, work: Callable[[Step], _Result], progress: Progress, reference: Model | None = None
    ) -> _Result:
        def stepping(parameters: Parameters, hooks: Hooks) -> Step:
            parameters.adapter = None if reference else parameters.adapter
            return Step(reference or self._model, self._tactic, parameters, hooks)

        if self._update and len(self._update.stale) == len(self._layout.gradients):
            self.pager.await_seal()
        parameters, rehearsal = rehearsal_of(
            self._layout, self.place, self._update, self.pager.streams
        )
        marks: list[None] = []
        work(stepping(parameters, Hooks(lambda: marks.append(None))))
        self.pager.follow(*rehearsal.trace)
        shares = (place / len(marks) for place in range(len(marks)))
        hooks = Hooks(lambda: progress(next(shares)), self._begin_checkpoint)
        parameters = self.place.parameters(self._layout, self.pager, self._update)
        return work(stepping(parameters, hooks))

    def _begin_checkpoint(self) -> None:
        if record := self._record:
            self._record = None
            self.pager.seal(record)
