"""A Trainer that takes its share of each step's rows, among ranks that take the rest."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from outsize.memory.pager import Pager
from outsize.ops.tracing import Trace
from outsize.planning.cluster import deal
from outsize.ranks.group import Ranks
from outsize.training.courier import GradientReducer
from outsize.training.dry_run import rehearsal_of
from outsize.training.optimiser import OptimiserUpdate, adam_rule
from outsize.training.parameters import Parameters
from outsize.training.passes import Pass
from outsize.training.places import CpuPlace
from outsize.training.sharing import Exchange
from outsize.training.step import Outcome, Step, Weigh
from outsize.training.trainer import Progress, Record, Trainer


class DataParallelTrainer(Trainer):
    """An update is applied at once, since every rank needs it before its next pass."""

    def __init__(self, ranks: Ranks, speeds: Sequence[float], *arguments: Any) -> None:
        super().__init__(*arguments)
        layout, model = self._layout, self._model
        self.ranks, self._speeds = ranks, speeds
        self._courier, self._idle = (GradientReducer(layout.window_bytes, r) for r in (ranks, None))
        used = (Trace.of(block, model.hidden_size).weights for block in model.blocks)
        self._blocks = [
            [slab for weight in each for slab in layout.trained_slabs(weight)] for each in used
        ]

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        return deal(sizes, self._speeds)[self.ranks.rank]

    def resume(self) -> None:
        self._trade(Exchange.deal_checkpoint, None)

    def update(
        self, passes: Sequence[Pass], weigh: Weigh, lr: float, progress: Progress
    ) -> Outcome:
        def work(step: Step) -> tuple[list[float], float]:
            exchange = self._exchange(step.parameters)
            logprobs = step.accumulate(passes, weigh, exchange.reduce_from)
            return logprobs, exchange.finish_reducing()

        logprobs, squares = self._perform(work, progress)
        if math.isfinite(norm := math.sqrt(self.ranks.total(squares))):
            self.updates += 1
            self.pager.await_seal()
            rule = adam_rule(self._settings, lr, self.updates, norm)
            self._trade(Exchange.publish, OptimiserUpdate(rule, self._layout.owned))
        else:
            self.pager.discard(self._layout.gradients.values())
        return Outcome(logprobs, norm)

    def checkpoint(self, record: Record) -> None:
        self.pager.await_seal()
        self._trade(Exchange.collect_moments, None)
        if self.ranks.leads:
            self.pager.seal(record)

    def _exchange(self, parameters: Parameters) -> Exchange:
        courier = self._courier if isinstance(parameters.pager, Pager) else self._idle
        return Exchange(parameters, self.ranks, courier, self._blocks)

    def _trade(self, work: Callable[[Exchange], None], update: OptimiserUpdate | None) -> None:
        """In RAM, wherever the passes run."""
        in_ram = CpuPlace(self.place.cpu, self.place.heap, self.place.kv)
        twin, rehearsal = rehearsal_of(self._layout, in_ram, update, self.pager.streams)
        work(self._exchange(twin))
        self.pager.follow(*rehearsal.trace)
        work(self._exchange(in_ram.parameters(self._layout, self.pager, update)))
        self.place.forget(self._layout.values[slab] for slab in self._layout.owners)
