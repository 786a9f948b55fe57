"""Divides the memory that a server gives to training, or refuses it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError, InputError
from outsize.kernels.types import BLOCK_TOKENS
from outsize.memory import weight
from outsize.memory.arena import footprint
from outsize.memory.factors import AdapterFactors
from outsize.memory.ring import ring_bytes
from outsize.options.training import MAX_RANK, Settings
from outsize.planning import gpu, planner, training
from outsize.planning.needs import Needs
from outsize.planning.plan import TrainerShare
from outsize.planning.planner import RING_SLOTS, STEP_TOKENS, whole_granules
from outsize.planning.training_plan import ActivationPolicy, ActivationUsage
from outsize.runtime.model_planner import ModelPlanner
from outsize.service.client import AdapterSpec, adapter_bytes
from outsize.service.datum import LABELS_PER_SLOT
from outsize.system.sizes import MIB, ceil_div, format_size, round_up
from outsize.training.activation_meter import ActivationMeter
from outsize.training.layout import Layout

# Unless it is asked for, no more is set aside than this many such adapters can use.
AMPLE_ADAPTERS, USUAL_ADAPTER = 8, AdapterSpec(32)
SHORTEST_PASS = 256  # Of a model in memory. With fewer tokens, it pays to recompute instead.


@dataclass(frozen=True)
class ServicePlan:
    """The training memory of the tier that passes run in. Sizes are in bytes."""

    memory: int
    max_length: int
    policies: list[ActivationPolicy]  # The longest pass of each kind. The last recomputes most.
    usage: ActivationUsage
    ring: int
    adapters: int  # For all together, as `adapter_bytes` counts them.
    uses: int  # The most times that a pass goes through a weight.
    factors: AdapterFactors  # The widest that any adapter can have.
    python_bytes: int  # In RAM, for the tokens of a pass.
    handle_bytes: int  # In RAM for good, for the model's partitions.

    @property
    def ram_copies(self) -> int:
        """Of an adapter: its values, gradients and two moments."""
        return 3 + self.uses

    def share(self, on_gpu: bool) -> TrainerShare:
        ram = self.python_bytes + self.handle_bytes + self.ram_copies * self.adapters
        working = self.usage.memory + self.ring
        if on_gpu:
            return TrainerShare(ram, working + (1 + self.uses) * self.adapters, self.adapters)
        return TrainerShare(ram + working, 0, self.adapters)

    def memory_for(self, adapters: int) -> int:
        """Enough to train that much. Activations may take as much again, and the ring an eighth."""
        state = (self.ram_copies + 1) * footprint(adapters)
        return footprint((state + max(state, self.usage.memory)) * 8 // 7) + self.ring

    def passes_for(self, longest: int, total: int, streams: bool) -> tuple[ActivationPolicy, int]:
        """The policy for sequences of so many slots, and the most slots in a pass. A streamed model
        is read for each pass, so it takes long ones. Otherwise those only make chats wait."""
        least, ample = training.AMPLE_PASS_TOKENS
        wanted = max(longest, min(total, ample if streams else SHORTEST_PASS))
        policy = next((p for p in self.policies if p.pass_tokens >= wanted), self.policies[-1])
        return policy, min(policy.pass_tokens, total if streams else max(longest, least))


class ServicePlanner:
    """Plans for `memory` and sequences of `max_length`, or else for what the engine can spare.

    An engine's planner calls it each time that it plans, and leaves the share that it gives.
    """

    plan: ServicePlan  # These two are from the last call.
    engine_planner: ModelPlanner

    def __init__(self, memory: int | None, max_length: int | None) -> None:
        self._memory, self._max_length = memory, max_length
        self._passes: _Passes | None = None

    def __call__(self, engine_planner: ModelPlanner) -> TrainerShare:
        self.engine_planner, files = engine_planner, engine_planner.files
        if files.own_adapter:
            raise InputError(
                "Clients train over a model, and this is an adapter. Serve its model, or "
                "`outsize merge` it first."
            )
        if not self._passes or self._passes.model is not engine_planner.placed(files):
            self._passes = _Passes(engine_planner)
        self.plan = self._divide(self._passes, files.options.max_model_len or files.model.context)
        return self.plan.share(self._passes.on_gpu)

    def forget(self) -> None:
        """Frees what it measured with."""
        self._passes = None

    def _divide(self, passes: "_Passes", context: int) -> ServicePlan:
        if self._max_length and self._max_length > context:
            raise InputError(
                f"--train-max-length is {self._max_length:,}, but the context is {context:,} "
                "tokens. Choose that or less."
            )
        model, uses = passes.model, max(each.uses for each, _ in passes.model.kinds)
        copies = (2 if passes.on_gpu else 4) + uses  # The sampler's is one of them.
        slot = max(weight.SLAB_BYTES, model.pins.slot_bytes)
        shortest = self._max_length or min(context, planner.SHORTEST_CONTEXT)
        longest = max(shortest, training.PASS_TOKENS[0])

        least_ring, least_activations = ring_bytes(2, slot), passes.memory(0, shortest)
        smallest = replace(USUAL_ADAPTER, rank=1, mlp=False, head=False)
        least_adapters = copies * footprint(adapter_bytes(smallest.factors(model)))
        least = least_ring + least_activations + least_adapters
        ample_activations = max(
            passes.memory(len(model.blocks), training.AMPLE_PASS_TOKENS[-1]),
            passes.memory(0, longest),
        )
        usual_adapter = copies * footprint(passes.usual_adapter_bytes)
        usual = least_ring + least_activations + usual_adapter
        ample = training.LARGEST_RING + ample_activations + AMPLE_ADAPTERS * usual_adapter
        memory = self._memory or max(least, min(ample, _spare(self.engine_planner, usual)))
        if memory < least:
            raise BudgetError(
                f"--train-memory is {format_size(memory)}, too little for sequences of "
                f"{shortest:,} tokens. The smallest that works is --train-memory "
                f"{ceil_div(least, MIB)}MiB. A lower --train-max-length needs less."
            )

        # One usual adapter has the first claim, if it can fit at all.
        first = usual_adapter if memory >= usual else least_adapters
        ring = min(training.LARGEST_RING, memory // 8, memory - least_activations - first)
        left = memory - (ring := max(least_ring, whole_granules(ring)))
        activations = min(ample_activations, left // 2, left - first)
        activations = max(least_activations, whole_granules(activations))
        adapters = whole_granules((left - activations) // copies)
        if passes.on_gpu and not self._memory:  # RAM holds more copies than the GPU does.
            in_ram = whole_granules(_ram_room(self.engine_planner) // (4 * copies))
            adapters = max(least_adapters // copies, min(adapters, in_ram))
        policies, usage = passes.fitting(activations, longest)
        tokens = policies[-1].pass_tokens
        python_bytes = tokens * LABELS_PER_SLOT * training.TOKEN_BYTES
        python_bytes += sum(table.buffer_bytes for table in model.tables)
        slabs = model.total_held(lambda each: len(each.sizes))
        return ServicePlan(
            memory, self._max_length or min(context, tokens), policies, usage, ring, adapters, uses,
            passes.factors, python_bytes, slabs * training.PARTITION_BYTES,
        )  # fmt: skip


class _Passes:
    """The memory of a model's training passes, under an adapter on all that can take one."""

    def __init__(self, engine_planner: ModelPlanner) -> None:
        files, self.on_gpu = engine_planner.files, bool(engine_planner.accelerator)
        self.model = model = engine_planner.placed(files)
        self.factors = replace(USUAL_ADAPTER, rank=MAX_RANK).factors(model)
        self.usual_adapter_bytes = adapter_bytes(USUAL_ADAPTER.factors(model))
        layout, kv_format = Layout(model, Settings(), factors=self.factors), files.options.kv_format
        self._meter = ActivationMeter(model, layout, kv_format, self.on_gpu)
        needs = Needs.of(model, kv_format)
        self._sixteenths = min(16, math.ceil(32 * needs.block_bytes / needs.head_bytes))
        # A GPU sums the head's gradient in blocks, of which a chunk must hold a whole one.
        fewest = ceil_div(16 * BLOCK_TOKENS, self._sixteenths) if self.on_gpu else 1
        self._fewest_tokens = round_up(fewest, PAGE_TOKENS)

    def memory(self, kept_blocks: int, tokens: int) -> int:
        return self._meter(self._policy(kept_blocks, tokens)).memory

    def fitting(self, room: int, most: int) -> tuple[list[ActivationPolicy], ActivationUsage]:
        """Passes of up to `most` tokens, as `ServicePlan.policies`, and how they divide `room`."""
        sizes, blocks = self._sizes(most), len(self.model.blocks)
        count = bisect_right(sizes, room, key=lambda tokens: self.memory(0, tokens))
        usage = self._meter(last := self._policy(0, sizes[count - 1]))
        usage, policies = usage._replace(heap=room - usage.prepared - usage.kv), []
        for kept in blocks, blocks // 2:
            own = [self._policy(kept, tokens) for tokens in sizes[:count]]
            fit = bisect_right(own, usage.heap, key=lambda policy: self._meter(policy).heap)
            policies += own[:fit][-1:]
        return [*policies, last], usage

    def _sizes(self, most: int) -> range:
        return range(self._fewest_tokens, self._policy(0, most).pass_tokens + 1, PAGE_TOKENS)

    def _policy(self, kept_blocks: int, tokens: int) -> ActivationPolicy:
        tokens = max(self._fewest_tokens, round_up(tokens, PAGE_TOKENS))
        return ActivationPolicy(tokens, self._sixteenths, kept_blocks, recompute=True)


def _spare(engine_planner: ModelPlanner, usual: int) -> int:
    """Half of what a whole model leaves, or a third of what a streamed one can do without. It is
    up to three quarters of that if the `usual` client needs it."""
    needs, accelerator = engine_planner.needs(), engine_planner.accelerator
    room = accelerator.vram - gpu.VRAM_RESERVE_BYTES if accelerator else _ram_room(engine_planner)
    context = engine_planner.files.options.max_model_len or planner.SHORTEST_CONTEXT
    room -= needs.kv_bytes(min(context, needs.context))
    whole = needs.pins.total_bytes + needs.full_workspace_bytes(STEP_TOKENS[0])
    free = room - needs.least_bytes(STEP_TOKENS[-1], RING_SLOTS[-1])
    return whole_granules(max((room - whole) // 2, free // 3, min(usual, free * 3 // 4)))


def _ram_room(engine_planner: ModelPlanner) -> int:
    budget = engine_planner.budget()
    return budget.ram - budget.process_bytes - budget.reserve - planner.RESERVE_BYTES
