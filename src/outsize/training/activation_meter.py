"""Measures activations by a step with no arithmetic and no memory, so no plan can drift."""

from dataclasses import replace

import numpy as np

from outsize._native import BLOCKED_TOKENS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.memory.arena import footprint
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.memory.swapper import AccessTrace
from outsize.memory.weight import ALIGNMENT, Role
from outsize.models.model import Model
from outsize.planning.training_plan import ActivationPolicy, ActivationUsage
from outsize.training.data.example import Example
from outsize.training.distillation import Distillation
from outsize.training.layout import Layout
from outsize.training.load_balancing import LoadBalancing
from outsize.training.micro_batch import MicroBatch
from outsize.training.model_state import ModelState
from outsize.training.step import Step, null_backend


class ActivationMeter:
    """Gives the memory that activations take under a policy, for the planner.

    The heap's layout scales with a pass's tokens, so one small dry run serves every size.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        kv_format: Format,
        on_gpu: bool,
        distillation: Distillation | None = None,
        balances: bool = False,
    ) -> None:
        self._model, self._backend = model, null_backend(on_gpu)
        self._distillation = distillation
        self._balancing = LoadBalancing(1, 1) if balances else None
        tier = AccessTrace(resident=lambda partition: 1)
        self._state = ModelState(layout, self._backend.compute.cpu, tier, tier)
        self._kv = KVPages(layout.pages(kv_format), 1)
        kinds = model.kinds + (distillation.teacher.kinds if distillation else [])
        self._inputs = {(w.format, w.shape[1]) for w, _ in kinds if w.role is not Role.VECTOR}
        self._known: dict[ActivationPolicy, tuple[int, int, int]] = {}
        self._scoring: dict[int, int] = {}

    def __call__(self, policy: ActivationPolicy) -> ActivationUsage:
        if (small := replace(policy, pass_tokens=PAGE_TOKENS, least_heap=0)) not in self._known:
            self._known[small] = self._dry_run(small)
        (heap, spilled, tensors), scale = self._known[small], policy.pass_tokens // PAGE_TOKENS
        prepared = max(
            format.prepared_bytes(
                policy.pass_tokens if format.takes_int8 else BLOCKED_TOKENS, columns
            )
            for format, columns in self._inputs
        )
        return ActivationUsage(
            max(policy.least_heap, footprint(scale * heap)),
            0 if self._backend.compute.on_gpu else footprint(prepared),
            footprint(scale * self._kv.layout.page_bytes),
            scale * spilled + tensors * ALIGNMENT,
        )

    def _dry_run(self, policy: ActivationPolicy) -> tuple[int, int, int]:
        """The heap's peak, and the size and number of the tensors that are offloaded."""
        heap, places = Heap(), np.arange(PAGE_TOKENS + 1)
        parts = self._model, policy, self._state, self._backend, heap, self._kv
        step = Step(*parts, balancing=self._balancing)
        # Two chunks of the head lay memory out as any more would.
        trained = places > max(0, PAGE_TOKENS - 2 * policy.head_rows)
        passes = [MicroBatch([Example(0 * places, trained)], self._state.adapter)]
        if self._state.layout.trains:
            step.accumulate(passes, self._distillation or (lambda _, logprobs: logprobs()[0]))
        peak, heap.peak = heap.peak, 0
        if policy.head_rows not in self._scoring:  # It keeps nothing, whatever the policy.
            step.score(passes, self._distillation)
            self._scoring[policy.head_rows] = heap.peak
        return max(peak, self._scoring[policy.head_rows]), step.offload.size, step.offload.tensors
