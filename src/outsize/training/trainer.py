"""Takes steps on a run's state."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from outsize._native import AdamRule
from outsize.checkpoint.rows import SlabRows, pack_rows
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.memory.pool import Pool
from outsize.memory.swap_files import Record, SwapFiles
from outsize.memory.swapper import AccessTrace, Swapper
from outsize.memory.weight import Slab, Weight
from outsize.models.model import Model
from outsize.options.training import Settings
from outsize.planning.training_plan import ActivationPolicy
from outsize.ranks.group import ALONE
from outsize.runtime.backends import Backend
from outsize.training.distillation import Distillation
from outsize.training.layout import Layout
from outsize.training.load_balancing import LoadBalancing
from outsize.training.micro_batch import Examples, Logprobs, MicroBatch, divide
from outsize.training.model_state import ModelState
from outsize.training.optimisers import Update
from outsize.training.step import Loss, Progress, Step, null_backend

BETAS, EPSILON = (0.9, 0.999), 1e-8  # AdamW's, as in PyTorch.
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class TrainingMemory:
    """A run's tiers. `pool`, `device`, `heap` and `kv` are of the one that passes run in."""

    files: SwapFiles
    ram: Swapper
    device: Swapper
    pool: Pool
    heap: Heap
    kv: KVPages

    @property
    def waited(self) -> float:
        """The seconds in which the arithmetic has stood still for the drive."""
        return self.ram.waited + self.files.waited


class StepResult(NamedTuple):
    """What a step computed, with the weights as they were before it."""

    logprobs: list[Logprobs]  # For each example.
    grad_norm: float


class Trainer:
    """AdamW with global clipping, on any loss that is a function of labels' log-probabilities."""

    ranks = ALONE

    def __init__(
        self,
        model: Model,
        layout: Layout,
        policy: ActivationPolicy,
        memory: TrainingMemory,
        backend: Backend,
        settings: Settings,
        updates: int,
    ) -> None:
        self.model, self.layout, self.memory, self.backend = model, layout, memory, backend
        self.state = ModelState(
            layout, backend.compute.cpu, memory.ram, memory.device, memory.files.model
        )
        self.updates = updates  # Steps so far, less those that were skipped.
        self._policy, self._settings = policy, settings
        self._record: Record | None = None
        self._balancing: LoadBalancing | None = None  # The last step's.

    def initialise(
        self, values: Callable[[Weight, Slab], np.ndarray], weights: Sequence[Weight] | None = None
    ) -> None:
        """Sets every trained slab in RAM's tier from its rows in fp32, or those of `weights`."""
        ram, partitions = self.memory.ram, self.layout.values
        weights = self.layout.trained if weights is None else weights
        slabs = [(weight, slab) for weight in weights for slab in weight.slabs]
        ram.follow(partitions[slab] for _, slab in slabs)
        for weight, slab in slabs:
            address = ram.hold(partitions[slab])
            pack_rows(self.state.cpu, weight, slab, values(weight, slab), address)
            ram.release(partitions[slab], dirty=True)

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        """The places of this rank's share of things of those sizes."""
        return range(len(sizes))

    def divide(self, examples: Examples) -> list[MicroBatch]:
        return divide(examples, self.state.adapter, self._policy.pass_tokens)

    def step(self, examples: Examples, loss: Loss, lr: float, progress: Progress) -> StepResult:
        """On this rank's examples."""
        self.update((result := self.gradient(examples, loss, progress)).grad_norm, lr)
        return result

    def gradient(self, examples: Examples, loss: Loss, progress: Progress) -> StepResult:
        """The first half of a step, which leaves the gradients in RAM's tier."""
        if coefficient := self._settings.router_aux_loss_coef:
            self._balancing = LoadBalancing(coefficient, self.ranks.total(len(examples)))
        return self._backward(self.divide(examples), loss, progress)

    def update(self, grad_norm: float, lr: float) -> None:
        """The second half. Gradients that are not finite change nothing."""
        if math.isfinite(grad_norm):
            self.updates += 1
            rule = adam_rule(self._settings, lr, self.updates, grad_norm)
            self._update(Update(rule, self.updates))
        else:
            self.memory.ram.discard(self.layout.gradients.values())

    def take_metrics(self) -> dict[str, float]:
        """Of what it added to the last step's loss. Every rank must ask for them."""
        balancing, self._balancing = self._balancing, None
        return {"aux_loss": balancing.mean(self.ranks)} if balancing else {}

    def score(
        self,
        examples: Examples,
        progress: Progress,
        reference: Model | None = None,
        distillation: Distillation | None = None,
    ) -> list[Logprobs]:
        """For each example. A `reference` has no adapter, or the one that the run began with."""
        adapter = self.state.reference_adapter if reference else self.state.adapter
        passes = divide(examples, adapter, self._policy.pass_tokens)

        def work(step: Step) -> list[Logprobs]:
            step.model = reference or self.model
            return step.score(passes, distillation)

        return self._perform(work, progress)

    def checkpoint(self, record: Record) -> None:
        """Of the state after the last step. It is written behind the next one, or by `settle`."""
        self._record = record

    def finish_update(self) -> None:
        """Applies the last update now. Until the next step, the weights then stay as they are."""
        self._perform(lambda step: step.state.finish_update())
        self._begin_checkpoint()
        self.memory.device.wait()

    def settle(self) -> None:
        """As `finish_update`, and waits for any checkpoint."""
        self.finish_update()
        self.memory.files.await_checkpoint()

    def rows(self, weights: Sequence[Weight]) -> Iterator[np.ndarray]:
        """The settled values of each slab in turn. Each array is good until the next."""
        ram, partitions, rows = self.memory.ram, self.layout.values, SlabRows(self.state.cpu)
        ram.follow(partitions[slab] for weight in weights for slab in weight.slabs)
        for weight in weights:
            for slab in weight.slabs:
                yield rows.unpack(weight, slab, ram.hold(partitions[slab]))
                ram.release(partitions[slab])

    def _backward(self, passes: Sequence[MicroBatch], loss: Loss, progress: Progress) -> StepResult:
        def work(step: Step) -> StepResult:
            on_updated = self._begin_checkpoint if step.state is self.state else lambda: None
            return StepResult(step.accumulate(passes, loss, on_updated), step.state.gradient_norm())

        return self._perform(work, progress)

    def _update(self, update: Update) -> None:
        self.state.schedule_update(update, self.layout.gradients)

    def _perform(
        self, work: Callable[[Step], _Result], progress: Progress = lambda share: None
    ) -> _Result:
        memory, state = self.memory, self.state
        if state.stale:
            memory.files.await_checkpoint()
        if memory.ram.streams or memory.device.streams:
            self._trace(work)
        parts = self.model, self._policy, state, self.backend, memory.heap, memory.kv
        return work(Step(*parts, progress, self._balancing))

    def _trace(self, work: Callable[[Step], object]) -> None:
        """Runs `work` dry, so that each tier can prefetch what it will hold."""
        memory, real, backend = self.memory, self.state, null_backend(self.state.offloads)
        ram = AccessTrace(memory.ram.resident)
        device = AccessTrace(memory.device.resident) if real.offloads else ram
        state = ModelState(self.layout, backend.compute.cpu, ram, device)
        state.update, state.stale = real.update, real.stale.copy()
        state.adapter = real.adapter  # The one that the passes name.
        parts = self.model, self._policy, state, backend, Heap(), memory.kv
        work(Step(*parts, balancing=self._balancing))
        memory.ram.follow(*ram.parts)
        if real.offloads:
            memory.device.follow(*map(real.updating, device.parts))

    def _begin_checkpoint(self) -> None:
        if record := self._record:
            self._record = None
            self.memory.files.begin_checkpoint(self.memory.ram.state_writer(), record)


def adam_rule(settings: Settings, lr: float, count: int, grad_norm: float) -> AdamRule:
    adam = AdamSettings(BETAS, EPSILON, settings.weight_decay, settings.max_grad_norm)
    return adam.rule(lr, count, grad_norm)


class AdamSettings(NamedTuple):
    """AdamW's, with the limit of the gradients' global norm, or 0 for none."""

    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    max_grad_norm: float

    def rule(self, lr: float, count: int, grad_norm: float) -> AdamRule:
        """For the `count`th update, from 1."""
        (first, second), limit = self.betas, self.max_grad_norm
        return AdamRule(
            clip=min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0,
            first_rate=1 - first,
            second_rate=1 - second,
            second_decay=second,
            second_correction=(1 - second**count) ** -0.5,
            epsilon=self.epsilon,
            weight_decay=1 - lr * self.weight_decay,
            step=lr / (1 - first**count),
        )
