"""Which partition holds each slab of the weights, the gradients and the moments."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import Any

from outsize._native import PANEL_ROWS
from outsize.formats.layouts import F32, Format
from outsize.memory.kv import PageLayout
from outsize.memory.swap_files import Partition, Storage
from outsize.memory.weight import Role, Slab, Weight
from outsize.models.model import Model
from outsize.ops.training_store import Factors
from outsize.options.training import Settings
from outsize.planning.training_plan import OPTIMISER, StateGroup
from outsize.ranks.group import ALONE, Ranks
from outsize.system.collecting import without_collecting
from outsize.system.sizes import round_up
from outsize.training.optimisers import floats, make_optimiser
from outsize.training.transfer_queue import queue_bytes


class Layout:
    """The place of every slab of a run in its files. Checkpoints rely on the order of the state.

    With a LoRA rank, the model is frozen. Otherwise its weights are the fp32 masters.
    A `reference` is the model as it is packed, to be scored beside the masters. Among `ranks`, each
    has the moments of the slabs that it owns, and rank 0 has a place for all in its checkpoints.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        reference: Model | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._caches = [cache for each in (model, reference) if each for cache in each.caches]
        self._reference = list(reference.weights) if reference else []
        self.unreached = {weight.name for weight in model.frozen}  # They do not even decay.
        self.factors: dict[Weight, Factors] = {}
        rank, alpha = settings.lora_rank, settings.lora_alpha
        if lora := (rank, alpha) if rank and alpha else None:
            # In an MoE model, PEFT takes the names of an MLP's layers to mean the experts.
            projections = (
                weight
                for weight in model.weights
                if weight.role is Role.PROJECTION
                and weight.name not in self.unreached
                and not (model.moe_layers and ".mlp." in weight.name)
                and ".mixer.out_proj." not in weight.name  # PEFT refuses Mamba's.
            )
            self.factors = {weight: _factors(weight, *lora) for weight in projections}
        adapters = [matrix for factors in self.factors.values() for matrix in factors[:2]]
        frozen = dict.fromkeys(model.weights if lora else model.buffers + self._reference)
        self.on_drive = {weight for weight in frozen if weight.role is Role.TABLE}  # With no place.
        self.frozen = [weight for weight in frozen if weight not in self.on_drive]
        self.trained = adapters + [weight for weight in model.weights if weight not in frozen]
        self.trains_experts = any(weight.role is Role.EXPERT for weight in self.trained)
        self.ends = Counter[Storage]()
        slabs, self._rank = _slabs(self.trained), ranks.rank
        self.owners = _owners(slabs, ranks.size)
        self.owned = [slab for slab in slabs if self.owners[slab] == ranks.rank]
        self.queue_bytes = queue_bytes(max(slab.size for slab in slabs)) * (ranks.size > 1)
        # On a GPU, room for a slab from each other rank, and the slabs whose gradients go there.
        self.inbox_bytes = max(slab.size for slab in slabs) * (ranks.size - 1)
        self.summed_on_gpu: Container[Slab] = ()
        self.values = self._place(_slabs(self.frozen), Storage.MODEL) | self._place(
            slabs, Storage.STATE
        )
        self.weight_of = {slab: weight for weight in self.trained for slab in weight.slabs}
        self.optimiser = make_optimiser(settings)
        self.moments = self._place_moments(slabs if ranks.leads else self.owned)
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
        self.always_resident = _slabs([*vectors, *adapters])
        # Weight decay is of the values that a checkpoint holds.
        self.centres = {name: stack.shift for name, stack in model.stacks.items() if stack.shift}
        self._model = model

    @cached_property
    def slab_of(self) -> dict[Partition, Slab]:
        """For the values and the gradients of the trained slabs."""
        return {of[slab]: slab for of in (self.values, self.gradients) for slab in self.gradients}

    def pages(self, format: Format) -> PageLayout:
        """A pass has whole sequences, so its layers take turns on the same KV pages."""
        return PageLayout(self._caches, format, shared=True)

    def trained_slabs(self, weight: Weight) -> list[Slab]:
        """A weight's own, or its adapter's."""
        if weight in self.on_drive:
            return []
        slabs = _slabs(self.factors[weight][:2] if weight in self.factors else [weight])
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
            owned = (slab for slab in slabs if self.owners.get(slab) == self._rank)
            return [each for slab in owned for each in self.moments[slab]]

        vectors, head, full = having(Role.VECTOR), having(Role.HEAD), not self.factors
        roles = Role.PROJECTION, Role.LATENT, Role.ROUTER, Role.EXPERT
        in_blocks = [
            weights(having(*roles, uses=n), reads_per_pass=2 * n, updated=full, sampled=True)
            for n in sorted({weight.uses for weight, _ in self._model.kinds})
        ]
        matrices = [weight for weight in self.trained if weight.role is not Role.VECTOR]
        others = gradients(_slabs([weight for weight in matrices if weight.role is not Role.HEAD]))
        others += chain.from_iterable(self.later_gradients.values())
        reference = _slabs([w for w in self._reference if w.role not in (Role.VECTOR, Role.TABLE)])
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
            weights(reference, reads_per_pass=1),
            StateGroup(OPTIMISER, moments(_slabs(matrices)), updated=True),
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


def _factors(weight: Weight, rank: int, alpha: float) -> Factors:
    def matrix(letter: str, rows: int, columns: int) -> Weight:
        name = f"base_model.model.{weight.name.removesuffix('.weight')}.lora_{letter}.weight"
        whole = round_up(rows, PANEL_ROWS)
        return replace(
            weight, name=name, shape=(rows, columns), format=F32, slab_rows=whole, slab_sizes=()
        )

    rows, columns = weight.shape
    return Factors(matrix("A", rank, columns), matrix("B", rows, rank), alpha / rank)


def _owners(slabs: Sequence[Slab], ranks: int) -> dict[Slab, int]:
    """Every stretch of the model is spread evenly, so that no rank adds or updates alone."""
    owners, held = {}, [0] * ranks
    for slab in slabs:
        owners[slab] = rank = held.index(min(held))
        held[rank] += slab.size
    return owners


def _slabs(weights: Sequence[Weight]) -> list[Slab]:
    return [slab for weight in weights for slab in weight.slabs]
