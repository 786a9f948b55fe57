"""Folds an adapter into its model, a slab at a time."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from outsize.checkpoint.export import SAVE_DTYPES, check_out, export_bytes, export_model
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.rows import PackedRows
from outsize.checkpoint.side_files import SideFiles
from outsize.errors import BudgetError, DamagedError, InputError
from outsize.memory import arena, weight
from outsize.memory.stack import Stack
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
    files = SideFiles(loader.source, folder.text_source(loader.source))
    files.stop_at(folder.eos_token_ids)
    budget = loader.budget()
    need = budget.process_bytes + planner.RESERVE_BYTES + budget.threads * planner.THREAD_BYTES
    need += arena.footprint(folder.size) + 3 * weight.SLAB_BYTES
    if need > budget.ram:
        raise planner.too_small(budget, need)
    loader.prepare()
    weights = loader.model.weights
    # An adapter on a tied head leaves the embedding as it is, so the head gets its own tensor.
    heads = {
        replace(table, name=name): table
        for name, tied_to in loader.model.tied.items()
        for table in weights
        if table.name == tied_to and folder.rank_of(tied_to)
    }
    size, free = (
        export_bytes([*weights, *heads], dtype),
        shutil.disk_usage(nearest_existing(out)).free,
    )
    if size + DISK_MARGIN > free:
        raise BudgetError(
            f"The merged model needs {format_size(size + DISK_MARGIN)} of disk in {out}, and "
            f"{format_size(free)} is free. Free some, or use --save-dtype bf16."
        )
    cpu = options.processor.start()
    # A folder that appears whole, so a merge that is cut short can simply be run again.
    draft = out.with_name(f".{out.name}.outsize-merge")
    shutil.rmtree(draft, ignore_errors=True)
    with closing(loader.open_file()) as file, Span("phase", "merging"):
        packed = PackedRows(cpu, file, weights)

        def merged(wanted: Sequence[Weight]) -> Iterator[np.ndarray]:
            for each in wanted:
                stored = heads.get(each, each)
                update = None if each in heads.values() else folder.update_of(stored.name)
                for first, rows in packed.scan(stored):
                    if update:
                        update.add_to(cpu, rows, first)
                    yield rows

        try:
            draft.mkdir(parents=True)
            tensors = loader.model.stored() | {w.name: Stack(w.shape, [w]) for w in heads}
            buffers = loader.model.buffers
            export_model(draft, loader.source, files, tensors, merged, dtype, buffers, bool(heads))
            draft.replace(out)
        except DamagedError as error:
            raise loader.damaged(error) from error
        except OSError as error:
            raise cannot_write(out, error) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
