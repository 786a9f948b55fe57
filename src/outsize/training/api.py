"""`outsize.train`."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from outsize.checkpoint.export import check_out
from outsize.gpu.cuda import default_context
from outsize.ranks.joining import joined
from outsize.reporting.progress import log
from outsize.reporting.terminal import show, table
from outsize.runtime.options import Options
from outsize.training import loop, report
from outsize.training.data.shapes import parse_columns, parse_variables
from outsize.training.data.sources import Data
from outsize.training.job import Job
from outsize.training.outputs import Outputs
from outsize.training.run_folder import RankFolder, RunFolder
from outsize.training.settings import Settings
from outsize.training.supervised import SupervisedJob


def train(
    model: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str],
    *,
    columns: str | Mapping[str, str] | None = None,
    chat_template_kwargs: str | Mapping[str, Any] | None = None,
    eval_data: Data | None = None,
    batch_size: int = 8,
    lr: float | None = None,
    lr_scheduler: str = "linear",
    warmup_steps: int = 0,
    weight_decay: float = 0.0,
    max_grad_norm: float = 1.0,
    epochs: float | None = None,
    max_steps: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    save_steps: int | None = None,
    save_dtype: str = "fp32",
    eval_steps: int | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
    ram: str | int | None = None,
    disk: str | int | None = None,
    weights: str | None = None,
    kv_cache: str = "f16",
    device: str = "auto",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    vram: str | int | None = None,
    placement: str | None = None,
    portable_math: bool = False,
    parallel: str | None = None,
) -> Path:
    """Fine-tunes `model` into the folder `out`, or resumes the run there, and gives that folder.

    The options are those of the command line: see docs/training.md.
    """
    options = Options.for_training(
        placement, ram=ram, disk=disk, weights=weights, kv_cache=kv_cache, device=device,
        threads=threads, cache_dir=cache_dir, vram=vram, portable_math=portable_math,
        parallel=parallel,
    )  # fmt: skip
    settings = Settings.parse(
        batch_size, lr, lr_scheduler, warmup_steps, weight_decay, max_grad_norm,
        epochs, max_steps, max_length, seed, shuffle, lora_rank, lora_alpha,
    )  # fmt: skip
    outputs = Outputs.parse(save_steps, save_dtype, eval_steps, eval_data is not None, tensorboard)
    variables = parse_variables(chat_template_kwargs)
    with taking_part(out, options, "train") as (folder, options):
        job = SupervisedJob(os.fspath(model), folder, options, settings, outputs, variables)
        carry_out(job, data, eval_data, columns, dry_run)
    return Path(out).expanduser().absolute()


@contextmanager
def taking_part(
    out: str | os.PathLike[str], options: Options, verb: str
) -> Iterator[tuple[RunFolder, Options]]:
    check_out(path := Path(out).expanduser().absolute())
    with default_context(), joined(options.launch, options.processor.threads, verb) as ranks:
        folder = RunFolder(path) if ranks.leads else RankFolder(path, ranks.rank)
        yield folder, replace(options, ranks=ranks)


def carry_out(
    job: Job,
    data: Data,
    eval_data: Data | None,
    columns: str | Mapping[str, str] | None,
    dry_run: bool,
) -> None:
    named, folder, ranks = parse_columns(columns), job.folder, job.options.ranks
    with ExitStack() as stack:
        job.read(stack, data, eval_data, named)
        job.check_data(data, named)
        if dry_run:
            preview = report.preview(job, job.plan())
            if ranks.leads:
                show(preview)
            return
        if folder.finished:
            folder.check_result()
        elif job.loader.bytes_to_pack():
            job.plan()
        job.pack()
        if ranks.share(folder.finished):
            folder.drop_state()
            log.info("This run has already finished.")
            return
        plan = job.plan()
        log.info("%s", table(report.summary(job, plan)))
        with _stop_requests() as stop_asked:
            loop.run(job, plan, stop_asked)


@contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C, SIGTERM or SIGHUP asks to stop where that is safe. A second acts at once,
    unless it is SIGHUP, of which a terminal that closes sends several."""
    asked = threading.Event()
    defaults = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
    }
    main = threading.current_thread() is threading.main_thread()
    taken = {
        s: handler for s, handler in defaults.items() if main and signal.getsignal(s) == handler
    }

    def restore(numbers: Iterable[signal.Signals]) -> None:
        for number in numbers:
            signal.signal(number, taken[number])

    def ask(*_: object) -> None:
        asked.set()
        restore(taken.keys() - {signal.SIGHUP})

    for number in taken:
        signal.signal(number, ask)
    try:
        yield asked.is_set
    finally:
        restore(taken)
