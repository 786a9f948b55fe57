"""Folds an adapter into its model, a slab at a time."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from outsize import _native
from outsize.checkpoint.export import SAVE_DTYPES, check_out, export_bytes, export_model
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.rows import PackedRows
from outsize.checkpoint.side_files import SideFiles
from outsize.errors import BudgetError, DamagedError, InputError
from outsize.memory import arena, weight
from outsize.memory.adapters import LowRank
from outsize.memory.weight import Weight
from outsize.memory.written_file import cannot_write
from outsize.planning import planner
from outsize.reporting.timeline import Span
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.system.files import check_unused, nearest_existing
from outsize.system.sizes import format_size


def merge(model: str, adapter: Path, out: Path, options: Options, save_dtype: str) -> None:
    dtype = SAVE_DTYPES[save_dtype]
    check_out(out)
    check_unused(out)
    loader = ModelFiles(model, replace(options, adapters={"merged": adapter}))
    if loader.own_adapter:
        raise InputError(f"{model} is an adapter. Name the model first, and the adapter second.")
    folder = loader.adapters["merged"]
    factors, weights = folder.current(), loader.model.weights
    files = SideFiles(loader.source, folder.text_source(loader.source))
    files.stop_at(folder.eos_token_ids)
    if factors.updates.keys() & loader.model.tied.values():
        raise InputError(
            "The adapter changes a head that is tied to the embedding. Use it unmerged."
        )
    budget = loader.budget()
    need = budget.process_bytes + planner.RESERVE_BYTES + budget.threads * planner.THREAD_BYTES
    need += arena.footprint(factors.size) + 3 * weight.SLAB_BYTES
    if need > budget.ram:
        raise planner.too_small(budget, need)
    loader.prepare()
    weights = loader.model.weights
    size, free = export_bytes(weights, dtype), shutil.disk_usage(nearest_existing(out)).free
    if size + DISK_MARGIN > free:
        raise BudgetError(
            f"The merged model needs {format_size(size + DISK_MARGIN)} of disk in {out}, and "
            f"{format_size(free)} is free. Free some, or use --save-dtype bf16."
        )
    cpu, memory = options.processor.start(), arena.Arena(factors.size)
    factors.load(memory.address)
    # A folder that appears whole, so a merge that is cut short can simply be run again.
    draft = out.with_name(f".{out.name}.outsize-merge")
    shutil.rmtree(draft, ignore_errors=True)
    with closing(loader.open_file()) as file, Span("phase", "merging"):
        packed = PackedRows(cpu, file, weights)

        def merged(wanted: Sequence[Weight]) -> Iterator[np.ndarray]:
            for each in wanted:
                for first, rows in packed.scan(each):
                    if update := factors.updates.get(each.name):
                        _add(cpu, rows, first, update, memory.address)
                    yield rows

        try:
            draft.mkdir(parents=True)
            export_model(
                draft,
                loader.source,
                files,
                loader.model.stored(),
                merged,
                dtype,
                loader.model.buffers,
            )
            draft.replace(out)
        except DamagedError as error:
            raise loader.damaged(error) from error
        except OSError as error:
            raise cannot_write(out, error) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _add(cpu: _native.Cpu, rows: np.ndarray, first: int, update: LowRank, address: int) -> None:
    """rows += scale * up[first:] @ down"""
    (count, columns), rank, format = rows.shape, update.rank, update.format
    up = np.empty((count, rank), np.float32)
    up_address = address + update.up + format.matrix_bytes(first, rank)
    cpu.unpack(format.code, up_address, 0, count, rank, up.ctypes.data)
    up *= update.scale
    cpu.linear_input_gradient(
        format.code, address + update.down, rank, columns, count,
        up.ctypes.data, rank, rows.ctypes.data, False,
    )  # fmt: skip
