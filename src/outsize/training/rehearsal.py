"""A step with no arithmetic and no memory. It shows the order of reads, and the room it takes."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from outsize import _native
from outsize.formats.layouts import Format
from outsize.memory.arena import footprint
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages, PageLayout
from outsize.memory.pager import Rehearsal
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.ops.cpu import BLOCKED_TOKENS
from outsize.planning.training import Tactic, Usage
from outsize.training.data.example import Example
from outsize.training.layout import Layout
from outsize.training.optimiser import Update
from outsize.training.parameters import Parameters
from outsize.training.passes import Pass
from outsize.training.step import Hooks, Step


class _IdleCpu:
    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        return lambda *arguments: 0.0


def rehearsal_of(
    layout: Layout, kv: KVPages, update: Update | None
) -> tuple[Parameters, Rehearsal]:
    pager, cpu = Rehearsal(), cast(_native.Cpu, _IdleCpu())
    update = update and Update(update.rule, update.stale)
    return Parameters(layout, pager, cpu, Heap(), kv, update), pager


def pages_for(model: Model, kv_format: Format, tokens: int) -> KVPages:
    layout = PageLayout([block.cache for block in model.blocks], kv_format, shared=True)
    return KVPages(layout, tokens // _native.PAGE_TOKENS)


def measure(model: Model, layout: Layout, kv_format: Format, tactic: Tactic) -> Usage:
    tokens = tactic.pass_tokens
    kv = pages_for(model, kv_format, tokens)
    parameters, _ = rehearsal_of(layout, kv, None)
    step = Step(model, tactic, parameters, Hooks())
    full = Pass([Example(np.zeros(tokens + 1, np.int32), np.arange(tokens + 1) > 0)])
    step.train([full])
    step.score(full)
    prepared = max(
        w.format.prepared_bytes(tokens if w.format.quantised else BLOCKED_TOKENS, w.shape[1])
        for w in model.weights
        if w.role is not Role.VECTOR
    )
    pages = footprint(kv.count * kv.layout.page_bytes)
    return Usage(footprint(parameters.workspace.peak), footprint(prepared), pages, step.spilled)
