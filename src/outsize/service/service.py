"""Trains several clients' adapters over the weights of an engine that goes on serving."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.engine.engine import Engine
from outsize.errors import BudgetError, ContextError, DamagedError, InputError
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.memory.pool import Pool
from outsize.memory.space import Suballocator
from outsize.memory.swapper import AccessTrace, Reservation
from outsize.options.training import Settings
from outsize.planning.training import pass_starts
from outsize.planning.training_plan import ActivationPolicy
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.service import saving
from outsize.service.client import AdamParams, AdapterSpec, ClientAdapter, adapter_bytes
from outsize.service.datum import LABELS_PER_SLOT, Datum
from outsize.service.plan import ServicePlanner
from outsize.service.shared_state import BaseSwapper, FrozenBase, SharedState
from outsize.system.sizes import MIB, ceil_div, format_size, round_up
from outsize.training.layout import Layout
from outsize.training.micro_batch import Logprobs, MicroBatch
from outsize.training.step import Progress, Step, null_backend

# Is called wherever the engine may take steps. It may raise, to stop the work.
Between = Callable[[], None]


class Work(NamedTuple):
    """One call of one client."""

    adapter: ClientAdapter
    data: Sequence[Datum]


class TrainingService:
    """A trainer that is one more client of an engine's pool, and runs in the engine's thread. While
    it has no adapter, the engine's weights have its memory.

    Only `check`, `check_spec` and `max_length` may be used from other threads.
    """

    def __init__(self, engine: Engine, planner: ServicePlanner) -> None:
        self.engine, self.plan, self.max_length = engine, planner.plan, planner.plan.max_length
        runner, self._files = engine.runner, planner.engine_planner.files
        self._model, self._backend = runner.model, runner.backend
        layout = Layout(self._model, Settings(), trains=False)
        self._base = FrozenBase(layout, runner.store.weights)
        self._pages = layout.pages(self._files.options.kv_format)
        self._working = self._backend.space.buffer(self.plan.usage.memory + self.plan.ring)
        self._clients: list[ClientAdapter] = []
        self._held = Reservation(0)
        if not runner.plan.gpu:  # There the plan has set its memory aside for good.
            runner.store.pool.add_client(self._held, planner.engine_planner.trainer.ram)
        self._reserve(0)

    @classmethod
    def open(
        cls,
        model: str,
        options: Options,
        memory: int | None = None,
        max_length: int | None = None,
        grammars: bool = False,
        before_plan: Callable[[ModelPlanner], None] = lambda planner: None,
    ) -> Self:
        """With an engine of its own, whose plan leaves it `memory`."""
        if options.parallel:
            raise InputError("A training server runs in one process. Leave out --parallel.")
        if options.placement == "dynamic":
            raise InputError("Training does all its matmuls on the GPU. Use --placement gpu.")
        options = replace(options, placement=options.placement and "gpu")
        planner = ServicePlanner(memory, max_length)
        engine = Engine.open(
            model, options, grammars, plan_trainer=planner, before_plan=before_plan
        )
        planner.forget()
        with ExitStack() as undo:
            undo.callback(engine.close)
            service = cls(engine, planner)
            undo.pop_all()
        return service

    def describe(self) -> str:
        usual = adapter_bytes(AdapterSpec(32).factors(self._model))
        return (
            f"Training has {format_size(self.plan.memory)}: for sequences of up to "
            f"{self.max_length:,} tokens, and {format_size(self.plan.adapters)} of adapters. "
            f"One of rank 32 on all targets is {format_size(usual)}."
        )

    def check_spec(self, spec: AdapterSpec) -> None:
        """Refuses an adapter that would not fit even alone."""
        self._check_room(spec, adapter_bytes(spec.factors(self._model)), 0)

    def check(self, datum: Datum) -> None:
        if (length := len(datum.tokens)) > self.max_length:
            raise ContextError(
                f"A sequence has {length:,} tokens, but training is planned for "
                f"{self.max_length:,}. Shorten it, or raise --train-max-length.",
                *(length, self.max_length),
            )
        if datum.slots > (slots := round_up(self.max_length, PAGE_TOKENS)):
            raise InputError(
                f"A sequence has {len(datum.targets):,} targets, over the limit of "
                f"{slots * LABELS_PER_SLOT:,}. Give fewer, or raise --train-max-length."
            )
        size = self._model.vocab_size
        for name, ids in ("token", datum.tokens), ("target", datum.targets):
            if len(wrong := ids[(ids < 0) | (ids >= size)]):
                raise InputError(
                    f"A sequence has the {name} {wrong[0]}, but token ids run from 0 to {size - 1}."
                )

    def create(self, spec: AdapterSpec) -> ClientAdapter:
        factors = spec.factors(self._model)
        self._check_room(spec, size := adapter_bytes(factors), self._taken)
        try:
            self._reserve(self._taken + size)
            self._clients.append(ClientAdapter(spec, factors, self._backend, self.plan.uses))
        finally:
            self._reserve(self._taken)
        return self._clients[-1]

    def drop(self, adapter: ClientAdapter) -> None:
        if adapter in self._clients:
            self._clients.remove(adapter)
            adapter.close()
            self._reserve(self._taken)

    def forward(
        self, works: Sequence[Work], between: Between = lambda: None
    ) -> list[list[np.ndarray]]:
        """The log-probabilities of the targets, for each sequence of each work."""
        return self._run(works, between, backward=False)

    def forward_backward(
        self, works: Sequence[Work], between: Between = lambda: None
    ) -> list[list[np.ndarray]]:
        """As `forward`, and adds the losses' gradients to each adapter's."""
        try:
            return self._run(works, between, backward=True)
        except BaseException:
            for work in works:
                work.adapter.is_spoiled = True
            raise

    def optim_step(self, adapter: ClientAdapter, params: AdamParams) -> float:
        """Gives the norm of the gradients, before any clipping."""
        return self._open(adapter).step(params)

    def save(
        self,
        adapter: ClientAdapter,
        folder: Path,
        optimiser: bool = False,
        between: Between = lambda: None,
    ) -> None:
        saving.save(self._open(adapter), folder, self._files, optimiser, between)

    def load(self, adapter: ClientAdapter, folder: Path, optimiser: bool = False) -> None:
        saving.load(self._open(adapter), folder, self._files, optimiser)

    def close(self) -> None:
        self.release()
        self.engine.close()

    def release(self) -> None:
        """Gives up all but the engine."""
        while self._clients:
            self._clients.pop().close()
        self._working.keep_first(0)
        self.engine.runner.store.pool.remove(self._held)

    @property
    def _taken(self) -> int:
        return sum(client.size for client in self._clients)

    def _open(self, adapter: ClientAdapter) -> ClientAdapter:
        if adapter not in self._clients:
            raise InputError("That adapter has been dropped. Create another.")
        return adapter

    def _check_room(self, spec: AdapterSpec, size: int, taken: int) -> None:
        if taken + size > (room := self.plan.adapters):
            others = f", of which others hold {format_size(taken)}" * bool(taken)
            enough = ceil_div(self.plan.memory_for(taken + size), MIB)
            raise BudgetError(
                f"An adapter of rank {spec.rank} on those targets is {format_size(size)}, and "
                f"there is room to train {format_size(room)}{others}. Choose a lower rank or fewer "
                f"targets, or serve with --train-memory {enough}MiB."
            )

    def _reserve(self, adapters: int) -> None:
        """Has the pool make room to train that much. It keeps the room of passes between calls, or
        the weights that give way would be read again each time."""
        plan = self.plan
        if not adapters:
            self._working.keep_first(0)
        working = plan.usage.memory + plan.ring + plan.python_bytes
        self._held.size = plan.handle_bytes + working * bool(adapters) + plan.ram_copies * adapters
        self.engine.settle()

    def _run(
        self, works: Sequence[Work], between: Between, backward: bool
    ) -> list[list[np.ndarray]]:
        data = [datum for work in works for datum in work.data]
        clients = [self._open(work.adapter) for work in works for _ in work.data]
        for datum in data:
            self.check(datum)
            if backward and not datum.has_loss:
                raise InputError("A sequence has no loss to take the gradient of. Give its slopes.")
        scores = iter(self._run_passes(data, clients, between, backward) if data else ())
        return [[next(scores) for _ in work.data] for work in works]

    def _run_passes(
        self, data: list[Datum], clients: list[ClientAdapter], between: Between, backward: bool
    ) -> list[np.ndarray]:
        slots, scores, cache = [datum.slots for datum in data], [], self._base.cache
        with self._pass_memory() as (heap, kv, tier):
            cache.experts.fill(lambda size: None)
            policy, most = self.plan.passes_for(max(slots), sum(slots), not cache.is_resident)
            state = self._state(tier, clients)

            def progress(share: float) -> None:
                between()
                state.forget_addresses()

            step = Step(self._model, policy, state, self._backend, heap, kv, progress)
            for first, end in pairwise([*pass_starts(slots, most), len(data)]):
                each = MicroBatch(data[first:end], [own.adapter for own in clients[first:end]])
                if not cache.is_resident:
                    tier.follow(*self._trace(each, clients, policy, kv, progress, backward).parts)
                logprobs = step.accumulate([each], _slopes) if backward else step.score([each])
                scores += [np.array(own, np.float32) for (own,) in logprobs]
        return scores

    @contextmanager
    def _pass_memory(self) -> Iterator[tuple[Heap, KVPages, BaseSwapper]]:
        """It is divided anew for each call, so one that fails leaves nothing held."""
        usage, space = self.plan.usage, self._backend.space
        pool = Pool(self._working.size, Suballocator(self._working, space))
        pages = self.plan.policies[-1].pass_tokens // PAGE_TOKENS
        try:
            with closing(BaseSwapper(pool, self._base, self.plan.ring)) as tier:
                heap = Heap(pool, usage.heap, usage.prepared)
                yield heap, KVPages(self._pages, pages, pool.space), tier
        except DamagedError as error:
            raise self._files.damaged(error) from error
        finally:
            space.finish()

    def _state(
        self, tier: BaseSwapper | AccessTrace, clients: Sequence[ClientAdapter]
    ) -> SharedState:
        base, cpu, distinct = self._base, self._backend.compute.cpu, dict.fromkeys(clients)
        return SharedState(base.layout, cpu, tier, base.cache.source, distinct, self.plan.factors)

    def _trace(
        self,
        each: MicroBatch,
        clients: Sequence[ClientAdapter],
        policy: ActivationPolicy,
        kv: KVPages,
        progress: Progress,
        backward: bool,
    ) -> AccessTrace:
        """Runs a pass dry. It notes every slab, since the engine may yet give any of them up."""
        trace, backend = AccessTrace(lambda _: None), null_backend(self._backend.compute.on_gpu)
        step = Step(self._model, policy, self._state(trace, clients), backend, Heap(), kv, progress)
        if backward:
            step.accumulate([each], _blank_slopes)
        else:
            step.score([each])
        return trace


def _slopes(datum: Datum, logprobs: Callable[[], Logprobs]) -> list[float]:
    return list(datum.slopes(lambda: logprobs()[0]).tolist())


def _blank_slopes(datum: Datum, logprobs: Callable[[], Logprobs]) -> list[float]:
    return list(datum.blank_slopes(lambda: logprobs()[0]).tolist())
