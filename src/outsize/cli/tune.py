"""`outsize tune`."""

from outsize.cli.options import Given, Model
from outsize.errors import InputError
from outsize.options.measuring import TuneOptions
from outsize.reporting.terminal import table


def tune(model: Model, given: Given[TuneOptions]) -> None:
    """Find this GPU's fastest tiles for a model's shapes, and keep them in the cache.

    A tile is kept only if it gives the very bits of the default one.
    """
    from outsize.gpu import cuda
    from outsize.reporting.progress import bar
    from outsize.runtime import tuning
    from outsize.runtime.model_files import ModelFiles
    from outsize.runtime.options import Options

    if not cuda.is_present():
        raise InputError(
            "Only a GPU has anything to tune, and PyTorch finds none. `outsize doctor` says why."
        )
    device = cuda.open_device()
    device.kernels()  # It refuses now, if Triton cannot run.
    files = ModelFiles(model, Options.of(given.parsed))
    trials = []
    with bar("Tuning", None, unit=" tiles") as progress:
        for trial in tuning.tune(files.model, device, files.cache.root, given.parsed.time_limit):
            trials.append(trial)
            progress.update(1)
    best = {trial.shape: trial for trial in trials if trial.accepted}
    rows = [
        [
            f"{shape.formats} {shape.rows:,} x {shape.columns:,}" + ", experts" * shape.grouped,
            f"{shape.tokens}",
            f"{tile.rows} x {tile.tokens} x {64 * tile.unroll}",
            *map(str, (tile.warps, tile.stages)),
            f"{default / (seconds or default):.2f}x",
        ]
        for shape, tile, seconds, default, _, _ in best.values()
    ]
    if rows:
        print(table([["Matmul", "Tokens", "Tile", "Warps", "Stages", "Speed-up"], *rows]))
    differing = sum(trial.seconds is not None and not trial.same_bits for trial in trials)
    print(
        f"Tried {len(trials):,} tiles on the {device.name}, of which {differing:,} changed bits. "
        f"{len(best):,} of {len({trial.shape for trial in trials}):,} shapes got a faster one."
    )
