"""A step with no arithmetic and no memory. It shows the order of reads, and the room it takes."""

from dataclasses import replace

import numpy as np

from outsize._native import BLOCKED_TOKENS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.memory.arena import footprint
from outsize.memory.pager import DryRun
from outsize.memory.weight import ALIGNMENT, Role
from outsize.models.model import Model
from outsize.planning.training_plan import ActivationPolicy, Usage
from outsize.training.data.example import Example
from outsize.training.layout import Layout
from outsize.training.optimiser import OptimiserUpdate
from outsize.training.parameters import Parameters
from outsize.training.passes import Pass
from outsize.training.places import CpuPlace, pages_for, sizing_parameters
from outsize.training.spill import Spilled
from outsize.training.step import Hooks, Step


def rehearsal_of(
    layout: Layout, place: CpuPlace, update: OptimiserUpdate | None, streams: bool
) -> tuple[Parameters, DryRun]:
    """Unless the real work `streams`, nobody needs its itinerary, and so nor its `update`."""
    update = OptimiserUpdate(update.rule, update.stale) if update and streams else None
    return place.idle().parameters(layout, pager := DryRun(streams), update), pager


class Measurer:
    """The heap's layout scales with a pass's tokens, so one small rehearsal serves every size."""

    def __init__(self, model: Model, layout: Layout, kv_format: Format, on_gpu: bool) -> None:
        self._model, self._layout, self._on_gpu = model, layout, on_gpu
        self._kv = pages_for(layout, kv_format, PAGE_TOKENS)
        self._inputs = {(w.format, w.shape[1]) for w, _ in model.kinds if w.role is not Role.VECTOR}
        self._known: dict[ActivationPolicy, tuple[int, Spilled]] = {}
        self._scoring: dict[int, int] = {}

    def __call__(self, policy: ActivationPolicy) -> Usage:
        if (small := replace(policy, pass_tokens=PAGE_TOKENS, lent=0)) not in self._known:
            self._known[small] = self._rehearse(small)
        (heap, spilled), scale = self._known[small], policy.pass_tokens // PAGE_TOKENS
        prepared = max(
            format.prepared_bytes(
                policy.pass_tokens if format.quantised else BLOCKED_TOKENS, columns
            )
            for format, columns in self._inputs
        )
        return Usage(
            max(policy.lent, footprint(scale * heap)),
            0 if self._on_gpu else footprint(prepared),
            footprint(scale * self._kv.layout.page_bytes),
            scale * spilled.size + spilled.tensors * ALIGNMENT,
        )

    def _rehearse(self, policy: ActivationPolicy) -> tuple[int, Spilled]:
        parameters = sizing_parameters(self._layout, self._kv, self._on_gpu)
        step, places = Step(self._model, policy, parameters, Hooks()), np.arange(PAGE_TOKENS + 1)
        # Two chunks of the head lay memory out as any more would.
        whole = Pass([Example(0 * places, places > max(0, PAGE_TOKENS - 2 * policy.head_rows))])
        step.train([whole], lambda each, score: score())
        heap = parameters.heap
        trained, heap.peak = heap.peak, 0
        if policy.head_rows not in self._scoring:  # It keeps nothing, whatever the tactic.
            step.score(whole)
            self._scoring[policy.head_rows] = heap.peak
        return max(trained, self._scoring[policy.head_rows]), step.spilled
