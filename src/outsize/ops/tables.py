"""What the host works out about a batch, for the kernels of any device."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from outsize import _native
from outsize.memory.adapters import Adapter
from outsize.memory.weight import Slab, Weight
from outsize.ops.batch import Batch
from outsize.ops.holdings import Holdings
from outsize.ops.interface import Rotary


def lookups_by_slab(table: Weight, batch: Batch) -> dict[Slab, list[tuple[int, int]]]:
    """For each token that a slab holds: its place in the batch, and its row in the slab."""
    lookups = defaultdict(list)
    for place, token in enumerate(batch.token_ids):
        assert 0 <= token < table.shape[0]
        slab, row = table.locate(token)
        lookups[slab].append((place, row))
    return lookups


def adapted_runs(
    store: Holdings, adapters: Sequence[Adapter | None]
) -> list[tuple[int, int, Adapter, int]]:
    """Each run of rows under one adapter: its start and length, the adapter, and its address."""
    runs, first = [], 0
    for adapter, run in groupby(adapters) if any(adapters) else ():
        count = len(list(run))
        if adapter:
            runs.append((first, count, adapter, store.adapter_address(adapter)))
        first += count
    return runs


def rope_table(cpu: _native.Cpu, rotary: Rotary, batch: Batch) -> Tensor:
    """Each token's cosines, and then its sines."""
    table = torch.empty(len(batch), 2 * len(rotary.frequencies), dtype=torch.float32, device="cpu")
    cpu.rope_table(
        batch.addresses[0], len(batch), rotary.frequencies, rotary.amplitude, table.data_ptr()
    )
    return table
