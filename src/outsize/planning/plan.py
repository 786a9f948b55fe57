"""A budget, and how it is divided: plain data, which the runtime follows."""

from dataclasses import dataclass

from outsize.memory.kv import KVGroups
from outsize.memory.kv_spill import SpillPlan


@dataclass(frozen=True)
class Budget:
    """The RAM and disk that a plan may use, and the context that is asked of it."""

    ram: int
    process_bytes: int  # Measured, with the libraries and the tokenizer loaded.
    threads: int
    max_model_len: int | None = None
    chosen: bool = True  # By the user, as opposed to what the machine has free.
    reserve: int = 0  # For the caller's own later needs.
    spill_disk: int = 0  # For keys and values that do not fit in memory.


@dataclass(frozen=True)
class TrainerShare:
    """What an engine's plan leaves to a trainer beside it. Weights use its RAM while it is idle."""

    ram: int = 0
    vram: int = 0
    largest_adapter: int = 0  # The engine itself keeps room to sample from one of this size.


@dataclass(frozen=True)
class Share:
    """A model's part of the budgets of a process that serves several."""

    reserve: int = 0  # The RAM that the others take.
    vram: int | None = None
    models: int = 1  # They divide the disk equally.
    # Once any is loaded, the process is not measured again: these are its budget, and the part of
    # that which is left for this model's pool.
    ram: int = 0
    room: int = 0


@dataclass(frozen=True)
class InPlace:
    """The weights that a coherent GPU reads in RAM. A Plan counts them as pinned."""

    matrices: float  # The most of each that lies there.
    experts: float  # The share of them.
    matrix_bytes: int
    size: int


@dataclass(frozen=True)
class GpuShare:
    """A GPU, and the RAM beneath it. With it, a Plan's memory is the GPU's."""

    vram: int
    room: int  # For weights and their ring.
    slabs: int  # How many stay on the GPU.
    buffers: int  # Pinned in RAM, for transfers.
    buffer_bytes: int
    kept: int  # How many of the other slabs stay in RAM.
    kept_bytes: int
    from_disk: int  # For one token.
    ram_room: int  # What those slabs, and keys and values, may take of RAM.
    in_place: InPlace | None = None


@dataclass(frozen=True)
class CpuShare:
    """Weights that the CPU multiplies beside a GPU, in a pool of their own."""

    names: frozenset[str]
    weights: int
    capacity: int
    ring_slots: int
    streamed: int
    pinned: int
    experts: int  # These two are counts.
    cached_experts: int
    shared: frozenset[str]  # More in that pool, which the GPU lacks but may have copied.
    kv_pages: int = 0  # For sequences that the GPU has no room for.
    lane_tokens: int = 0  # In a step of theirs, if they run at their own pace.


@dataclass(frozen=True)
class Plan:
    """A tier's shares, in bytes. `pinned` and `streamed` are as at the first decoded token: KV
    pages and a long step's activations unpin weights, and give the room back afterwards."""

    ram: int
    process: int
    capacity: int  # What the pool divides among weights, ring, adapters, KV and activations.
    weights: int
    pinned: int
    streamed: int  # For one token, if every expert were as likely as any other.
    experts: int  # These two are counts.
    cached_experts: int
    ring_slots: int
    ring: int
    step_tokens: int
    workspace: int
    max_model_len: int
    kv_pages: int
    kv_page: int
    kv_groups: KVGroups
    adapters: int
    spill: SpillPlan | None
    gpu: GpuShare | None = None
    cpu: CpuShare | None = None

    def kv_bytes(self, sequences: int, tokens: int) -> int:
        return sequences * self.kv_groups.pages_for(tokens) * self.kv_page

    @property
    def from_disk(self) -> int:
        if self.gpu is None:
            return self.streamed
        return self.gpu.from_disk + (self.cpu.streamed if self.cpu else 0)
