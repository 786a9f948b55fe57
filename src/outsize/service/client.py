"""One client's adapter in memory: its factors, their gradients, and AdamW's moments."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate

import numpy as np

from outsize.checkpoint.rows import SlabRows, pack_rows
from outsize.errors import InputError
from outsize.gpu.bus import Bus
from outsize.memory.adapters import Adapter
from outsize.memory.arena import Arena, footprint
from outsize.memory.factors import AdapterFactors, weights_of
from outsize.memory.space import Buffer
from outsize.memory.weight import Slab, Weight
from outsize.models.model import Model
from outsize.options.kinds import ABOVE_0, SEED, integer, number
from outsize.options.training import MAX_RANK
from outsize.runtime.backends import Backend
from outsize.training.targets import choose_factors, first_factor, target_groups
from outsize.training.trainer import AdamSettings

HANDLE_BYTES = 256  # A quarter of what Python holds for a factor, as an adapter is held four times.
_BETA = number(0, 0.999999)

Values = Callable[[Weight], np.ndarray]  # Gives a factor's, in fp32.


@dataclass(frozen=True)
class AdapterSpec:
    """What a client chooses of its adapter. In a mixture, `mlp` includes the experts."""

    rank: int
    seed: int = 0
    attention: bool = True
    mlp: bool = True
    head: bool = True
    alpha: float = 32.0

    def __post_init__(self) -> None:
        integer(1, MAX_RANK).parse(self.rank, "An adapter's rank")
        number(ABOVE_0).parse(self.alpha, "An adapter's alpha")
        SEED.parse(self.seed, "An adapter's seed")

    def factors(self, model: Model) -> AdapterFactors:
        """New handles."""
        wanted = asdict(self) | {"experts": self.mlp}
        if not (groups := [group for group in target_groups(model) if wanted[group]]):
            raise InputError("The adapter would train nothing. Choose attention, mlp or the head.")
        return choose_factors(model, self.rank, self.alpha, groups)


@dataclass(frozen=True)
class AdamParams:
    """The settings of one optimiser step, with Tinker's names and defaults."""

    learning_rate: float
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 does not clip.

    def __post_init__(self) -> None:
        for name in "learning_rate", "weight_decay":
            number().parse(getattr(self, name), name)
        number(0, math.inf).parse(self.grad_clip_norm, "grad_clip_norm")
        _BETA.parse(self.beta1, "beta1")
        _BETA.parse(self.beta2, "beta2")
        number(1e-30).parse(self.eps, "eps")  # Any less may round to 0, and B's gradient starts so.

    @property
    def settings(self) -> AdamSettings:
        betas = self.beta1, self.beta2
        return AdamSettings(betas, self.eps, self.weight_decay, self.grad_clip_norm)


def adapter_bytes(factors: AdapterFactors) -> int:
    """One copy of them, which is the unit that a plan counts adapters in."""
    weights = weights_of(factors)
    return footprint(sum(weight.size for weight in weights)) + HANDLE_BYTES * len(weights)


class ClientAdapter:
    """An adapter that a client trains. Its factors lie end to end in RAM, as do their gradients and
    moments, so one call updates them all. A GPU has its own copy of the first two.

    A weight that a pass `uses` several times has a gradient for each use, or the order of summation
    would depend on the passes.
    """

    def __init__(
        self, spec: AdapterSpec, factors: AdapterFactors, backend: Backend, uses: int
    ) -> None:
        self.spec, self.factors, self.weights = spec, factors, weights_of(factors)
        self.updates = 0  # Optimiser steps so far, less those that were skipped.
        self.is_spoiled = False  # Whether its gradients hold a part of a call that failed.
        self.size = adapter_bytes(factors)
        *offsets, self._bytes = accumulate((weight.size for weight in self.weights), initial=0)
        self.offsets = {w.slabs[0]: at for w, at in zip(self.weights, offsets, strict=True)}
        self._cpu, self._kernels = backend.compute.cpu, backend.compute.kernels
        self._bus = backend.space if isinstance(backend.space, Bus) else None

        self.values, *self.moments = (Arena(self._bytes) for _ in range(3))
        self._gradients = [Arena(self._bytes) for _ in range(uses)]
        self._on_device: list[Buffer] = [self.values, *self._gradients]
        if self._bus:
            self._on_device = [self._bus.buffer(self._bytes) for _ in self._on_device]
        self.adapter = Adapter.in_place(factors, self.address)
        self.reset(lambda weight: first_factor(weight, spec.seed))

    def address(self, slab: Slab) -> int:
        """Where passes read a factor."""
        return self._on_device[0].address + self.offsets[slab]

    def gradient_address(self, slab: Slab, use: int) -> int:
        return self._on_device[1 + use].address + self.offsets[slab]

    def step(self, params: AdamParams) -> float:
        """Gives the gradient's norm. If that is not finite, only the gradients change, to zero."""
        if self.is_spoiled:
            self._clear_gradients()
            raise InputError(
                "A forward_backward has failed since the last optimiser step, so this one is not "
                "taken, and the gradients are dropped. Send the batch again."
            )
        gradient, floats = self._total_gradient(), self._bytes // 4
        if math.isfinite(norm := math.sqrt(self._cpu.sum_squares(gradient, floats))):
            self.updates += 1
            rule = params.settings.rule(params.learning_rate, self.updates, norm)
            first, second = (moment.address for moment in self.moments)
            self._cpu.adamw(rule, 0, self.values.address, gradient, first, second, floats)
            self._send_values()
        self._clear_gradients()
        return norm

    def reset(self, values: Values, moments: Sequence[Values] = (), updates: int = 0) -> None:
        """Sets all that it has. Without `moments`, the optimiser starts afresh."""
        for moment in self.moments:
            moment.keep_first(0)
        for arena, source in zip([self.values, *self.moments], [values, *moments], strict=False):
            for weight in self.weights:
                address = arena.address + self.offsets[slab := weight.slabs[0]]
                pack_rows(self._cpu, weight, slab, source(weight), address)
        self.updates = updates
        self._send_values()
        self._clear_gradients()

    def rows(self, arena: Arena, weights: Sequence[Weight]) -> Iterator[np.ndarray]:
        """Each one's part of `values`, or of one of the `moments`. It is good until the next."""
        rows = SlabRows(self._cpu)
        for weight in weights:
            yield rows.unpack(weight, slab := weight.slabs[0], arena.address + self.offsets[slab])

    def close(self) -> None:
        if self._bus:
            self._bus.finish()
        self._on_device = []
        for arena in self.values, *self.moments, *self._gradients:
            arena.keep_first(0)

    def _total_gradient(self) -> int:
        """Its address in RAM."""
        if self._bus:
            for own, there in zip(self._gradients, self._on_device[1:], strict=True):
                self._bus.fetch(there.tensor()[: self._bytes], own.tensor())
        total, *others = (gradient.address for gradient in self._gradients)
        for other in others:
            self._cpu.add_scaled(total, other, 1, self._bytes // 4, total)
        return total

    def _send_values(self) -> None:
        if self._bus:
            there, own = self._on_device[0].tensor(), self.values.tensor()
            self._bus.send(there[: self._bytes], own[: self._bytes])

    def _clear_gradients(self) -> None:
        self.is_spoiled = False
        for gradient in self._on_device[1:]:
            self._kernels.copy(gradient.address, 0, self._bytes)
