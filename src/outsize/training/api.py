"""`outsize.train`."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from outsize.checkpoint.export import check_out
from outsize.errors import OutsizeError
from outsize.gpu.cuda import default_context
from outsize.options.declaring import function_of, part
from outsize.options.evaluation import EvalOptions
from outsize.options.keywords import advising
from outsize.options.loading import StrPath
from outsize.options.methods import MethodSettings
from outsize.options.training import Outputs, Settings, SupervisedOptions, TrainOptions
from outsize.ranks.joining import joined
from outsize.reporting.progress import log
from outsize.reporting.terminal import show, table
from outsize.runtime.options import Options
from outsize.training import loop, methods, report
from outsize.training.data.shapes import parse_columns, parse_variables
from outsize.training.data.sources import Data
from outsize.training.job import Job
from outsize.training.run_folder import RankFolder, RunFolder
from outsize.training.start import CarryingOn
from outsize.training.trackers import import_trackers


class TrainArguments(CarryingOn, SupervisedOptions, kw_only=False):
    """The arguments of `train`."""

    model: StrPath
    data: Data
    out: StrPath


@advising({})
@function_of(TrainArguments)
def train(given: TrainArguments) -> Path:
    """Fine-tunes `model` into the folder `out`, or resumes the run there, and gives that folder.

    The options are those of the command line: see docs/training.md.
    """
    method, model = part(MethodSettings, given), os.fspath(given.model)
    make_job = partial(methods.make_job, method, model, variables=template_variables(given))
    return run_job("train", make_job, given.data, given.out, given)


def template_variables(given: TrainOptions | EvalOptions) -> dict[str, Any]:
    """Of several objects, a later one wins."""
    stated = given.chat_template_kwargs
    objects = map(parse_variables, stated if isinstance(stated, list | tuple) else [stated])
    return {name: value for each in objects for name, value in each.items()}


def run_job(
    verb: str,
    make_job: Callable[[RunFolder, Options, Settings, Outputs], Job],
    data: Data,
    out: StrPath,
    given: TrainOptions,
) -> Path:
    """Meets the other ranks, if any, and does this one's part of the job."""
    options = Options.of(given)
    if not (options.launch and options.launch.rank):  # Only rank 0 reports.
        options = replace(options, reserve=options.reserve + import_trackers(given.trackers))
    check_out(path := Path(out).expanduser().absolute())
    with default_context(), joined(options.launch, options.processor.threads, verb) as ranks:
        folder = RunFolder(path) if ranks.leads else RankFolder(path, ranks.rank)
        settings, outputs = part(Settings, given), part(Outputs, given)
        _carry_out(make_job(folder, replace(options, ranks=ranks), settings, outputs), data, given)
    return path


def _carry_out(job: Job, data: Data, given: TrainOptions) -> None:
    named, folder, ranks = parse_columns(given.columns), job.folder, job.options.ranks
    minutes = given.max_minutes if ranks.leads else None  # One clock stops them all.
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    with ExitStack() as stack:
        job.read(stack, data, given.eval_data, named)
        job.check_data(data, named)
        if not folder.finished:
            job.choose_device()
        if given.dry_run:
            preview = report.preview(job, job.plan())
            if ranks.leads:
                show(preview)
            return
        if folder.finished:
            folder.check_result()
        elif not all(each.is_ready for each in job.loaders):
            job.plan()
        job.prepare_model()
        if ranks.broadcast(folder.finished):
            folder.drop_state()
            log.info("This run has already finished.")
            return
        plan = job.plan()
        log.info("%s", table(report.summary(job, plan)))
        with _stop_requests() as stop_asked:
            try:
                loop.run(job, plan, lambda: stop_asked() or time.monotonic() > deadline)
            except KeyboardInterrupt:
                if stop_asked() or time.monotonic() <= deadline:
                    raise
                raise OutsizeError("--max-minutes ran out. Repeat the command to go on.") from None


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
