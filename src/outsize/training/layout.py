"""Which partition holds each slab of the weights, the gradients and the moments."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import Any

from outsize.formats.layouts import F32, Format
from outsize.memory.expert_blocks import least_bytes
from outsize.memory.factors import AdapterFactors, ExpertFactors, Factors, copy_of, weights_of
from outsize.memory.kv import PageLayout
from outsize.memory.swap_files import Partition, Storage
from outsize.memory.weight import Role, Slab, Weight
from outsize.models.model import Model
from outsize.options.training import Settings
from outsize.planning.training_plan import OPTIMISER, StateGroup
from outsize.ranks.group import ALONE, Ranks
from outsize.system.collecting import without_collecting
from outsize.training.optimisers import floats, make_optimiser
from outsize.training.targets import choose_factors
from outsize.training.transfer_queue import queue_bytes


class Layout:
    """The place of every slab of a run in its files. Checkpoints rely on the order of the state.

    With a LoRA rank, the model is frozen. Otherwise its weights are the fp32 masters.
    A `reference` is a frozen model that runs beside it: a teacher, or the model as it is packed.
    Among `ranks`, each has the moments of the slabs that it owns, and rank 0 has a place for all
    in its checkpoints.

    `factors` replace those that the settings describe. It keeps a frozen copy of any
    `reference_factors`. Unless it `trains`, the whole model is frozen, and so are any `factors`.
    Unless it `updates`, it makes gradients for another process, and has no moments.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        reference: Model | None = None,
        ranks: Ranks = ALONE,
        factors: AdapterFactors | None = None,
        trains: bool = True,
        reference_factors: AdapterFactors | None = None,
        updates: bool = True,
    ) -> None:
        self._caches = [cache for each in (model, reference) if each for cache in each.caches]
        self._reference = list(reference.weights) if reference else []
        self.unreached = {weight.name for weight in model.frozen}  # They do not even decay.
        rank, alpha = settings.lora_rank, settings.lora_alpha
        if factors is None and rank and alpha and trains:
            factors = choose_factors(model, rank, alpha, settings.targets)
        self.trains = trains
        self.factors = factors or {}
        self.reference_factors = copy_of(reference_factors or {})
        self._full = trains and not self.factors
        frozen = dict.fromkeys(
            chain(model.buffers if self._full else model.weights, self._reference)
        )
        self.on_drive = {weight for weight in frozen if weight.role is Role.TABLE}  # With no place.
        self.frozen = [weight for weight in frozen if weight not in self.on_drive]
        masters, adapters = [w for w in model.weights if w not in frozen], weights_of(self.factors)
        self.trained = adapters + masters if trains else []
        # No checkpoint is relied on for these: whoever opens the run sets them.
        self.frozen_factors = weights_of(self.reference_factors) + ([] if trains else adapters)
        self.trains_experts = any(weight.role is Role.EXPERT for weight in masters) or (
            trains and bool(_blocks(self.factors))
        )
        self.ends = Counter[Storage]()
        slabs = _slabs(self.trained)
        self.owners = _owners(slabs, ranks.size)
        self.owned = [slab for slab in slabs if self.owners[slab] == ranks.rank and updates]
        largest = max((slab.size for slab in slabs), default=0)
        self.queue_bytes = queue_bytes(largest) * (ranks.size > 1)
        # On a GPU, room for a slab from each other rank, and the slabs whose gradients go there.
        self.inbox_bytes = largest * (ranks.size - 1)
        self.summed_on_gpu: Container[Slab] = ()
        self.values = self._place(_slabs(self.frozen), Storage.MODEL) | self._place(
            slabs, Storage.STATE
        )
        self.weight_of = {slab: weight for weight in self.trained for slab in weight.slabs}
        self.optimiser = make_optimiser(settings)
        self.moments = self._place_moments(slabs if ranks.leads and updates else self.owned)
        self.values |= self._place(_slabs(self.frozen_factors), Storage.STATE)
        self.projectors = {
            state[-1]
            for slab, state in self.moments.items()
            if self.optimiser.projection(self.weight_of[slab], slab)
        }
        self.gradients = self._place(slabs, Storage.SCRATCH)
        # Each use of a weight is summed apart, or the order would depend on the passes. These are
        # for the uses after the first: a tied table's lookups, and a loop's later turns.
        self.later_gradients: dict[Slab, list[Partition]] = {}
        for weight in self.trained:
            for _ in range(weight.uses - 1 + (weight.name in model.tied.values())):
                for slab, partition in self._place(weight.slabs, Storage.SCRATCH).items():
                    self.later_gradients.setdefault(slab, []).append(partition)
        self.counts = {slab: floats(weight, slab) for slab, weight in self.weight_of.items()}
        vectors = [
            weight for weight in (*model.weights, *self._reference) if weight.role is Role.VECTOR
        ]
        every = [*self.factors.values(), *self.reference_factors.values()]
        linear = [weight for each in every if isinstance(each, Factors) for weight in each.weights]
        self.always_resident = _slabs([*vectors, *linear])
        # Weight decay is of the values that a checkpoint holds.
        self.centres = {name: stack.shift for name, stack in model.stacks.items() if stack.shift}
        self._model = model

    @cached_property
    def slab_of(self) -> dict[Partition, Slab]:
        """For the values and the gradients of the trained slabs."""
        return {of[slab]: slab for of in (self.values, self.gradients) for slab in self.gradients}

    @property
    def block_cache_bytes(self) -> int:
        """What rollouts need for the adapter's blocks for experts, where those are swapped."""
        return least_bytes([x for x in self.factors.values() if isinstance(x, ExpertFactors)])

    def pages(self, format: Format) -> PageLayout:
        """A pass has whole sequences, so its layers take turns on the same KV pages."""
        return PageLayout(self._caches, format, shared=True)

    def trained_slabs(self, weight: Weight) -> list[Slab]:
        """A weight's own, or its adapter's."""
        if weight in self.on_drive:
            return []
        factors = self.factors.get(weight.name)
        slabs = _slabs(factors.weights if factors else [weight])
        return [slab for slab in slabs if slab in self.gradients]

    def foreign_moments(self) -> list[tuple[Partition, int]]:
        """Those that have a place here and that rank 0 does not own, with their owners."""
        foreign = [(slab, rank) for slab, rank in self.owners.items() if rank]
        return [(each, rank) for slab, rank in foreign for each in self.moments.get(slab, ())]

    def groups(self) -> list[StateGroup]:
        """The partitions, by how often a step uses them."""

        def having(*roles: Role, uses: int = 0) -> list[Slab]:
            own = (weight for weight in self._model.weights if weight.role in roles)
            return _slabs([weight for weight in own if uses in (0, weight.uses)])

        def weights(slabs: Sequence[Slab], **uses: Any) -> StateGroup:
            return StateGroup("weights", [self.values[slab] for slab in slabs], **uses)

        def gradients(slabs: Sequence[Slab]) -> list[Partition]:
            return [self.gradients[slab] for slab in slabs if slab in self.gradients]

        def moments(slabs: Sequence[Slab]) -> list[Partition]:
            return [each for slab in slabs if slab in owned for each in self.moments[slab]]

        owned = set(self.owned)
        vectors, head, full = having(Role.VECTOR), having(Role.HEAD), self._full
        roles = Role.PROJECTION, Role.LATENT, Role.ROUTER, Role.EXPERT
        in_blocks = [
            weights(having(*roles, uses=n), reads_per_pass=2 * n, updated=full, sampled=True)
            for n in sorted({weight.uses for weight, _ in self._model.kinds})
        ]
        if blocks := _blocks(self.factors):  # Small beside their experts, so they come first.
            in_blocks.insert(
                0, weights(blocks, reads_per_pass=2, updated=self.trains, sampled=True)
            )
        own_vectors = set(vectors)
        matrices = [weight for weight in self.trained if weight.slabs[0] not in own_vectors]
        others = gradients(_slabs([weight for weight in matrices if weight.role is not Role.HEAD]))
        others += chain.from_iterable(self.later_gradients.values())
        reference_head = _slabs([w for w in self._reference if w.role is Role.HEAD])
        reference = _slabs([w for w in self._reference if w.role in (*roles, Role.EMBEDDING)])
        reference += _blocks(self.reference_factors)
        looked_up = having(Role.EMBEDDING, Role.TABLE) if full else having(Role.EMBEDDING)
        return [
            weights(self.always_resident, required=True),
            StateGroup("gradients", gradients(vectors), required=True),
            StateGroup(OPTIMISER, moments(vectors), required=True),
            weights(head, reads_per_chunk=2, updated=full, sampled=True),
            *in_blocks,
            weights(looked_up, reads_per_pass=1, updated=full),
            StateGroup("gradients", gradients(head), reads_per_chunk=1, summed=True),
            StateGroup("gradients", others, reads_per_pass=1, summed=True),
            weights(reference_head, reads_per_chunk=1),
            weights(reference, reads_per_pass=1),
            *self.optimiser.groups(moments(_slabs(matrices)), self.projectors),
        ]

    def _place_moments(self, slabs: Sequence[Slab]) -> dict[Slab, list[Partition]]:
        """Every slab's first partition, then every slab's second, and so on."""
        sizes = {slab: self.optimiser.state_sizes(self.weight_of[slab], slab) for slab in slabs}
        moments: dict[Slab, list[Partition]] = {slab: [] for slab in slabs}
        for place in range(max(map(len, sizes.values()), default=0)):
            having = [slab for slab in slabs if place < len(sizes[slab])]
            placed = self._place(having, Storage.STATE, [sizes[slab][place] for slab in having])
            for slab, partition in placed.items():
                moments[slab].append(partition)
        return moments

    def _place(
        self, slabs: Sequence[Slab], storage: Storage, sizes: Sequence[int] = ()
    ) -> dict[Slab, Partition]:
        sizes = sizes or [slab.size for slab in slabs]
        *offsets, self.ends[storage] = accumulate(sizes, initial=self.ends[storage])
        with without_collecting():
            return dict(zip(slabs, map(Partition, repeat(storage), offsets, sizes), strict=True))


def master(name: str, shape: tuple[int, ...], role: Role) -> Weight:
    return Weight.lay_out(name, shape, role, F32, "original")


def _blocks(factors: AdapterFactors) -> list[Slab]:
    """Those on experts, which are swapped as the experts are."""
    own = (each for each in factors.values() if isinstance(each, ExpertFactors))
    return _slabs([weight for each in own for weight in each.weights])


def _owners(slabs: Sequence[Slab], ranks: int) -> dict[Slab, int]:
    """Every stretch of the model is spread evenly, so that no rank adds or updates alone."""
    owners, held = {}, [0] * ranks
    for slab in slabs:
        owners[slab] = rank = held.index(min(held))
        held[rank] += slab.size
    return owners


def _slabs(weights: Sequence[Weight]) -> list[Slab]:
    return [slab for weight in weights for slab in weight.slabs]
