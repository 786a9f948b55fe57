"""A run from its checkpoint to its exported result."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from outsize.checkpoint.adapter_export import export_adapter
from outsize.checkpoint.export import SAVE_DTYPES, export_model
from outsize.errors import DamagedError, OutsizeError, RewardError
from outsize.memory.written_file import cannot_write
from outsize.planning.training_plan import TrainingPlan
from outsize.reporting.progress import StepBar, log
from outsize.reporting.timeline import Span
from outsize.training.job import Job, TrainingMethod
from outsize.training.metrics import Metrics
from outsize.training.opening import open_trainer
from outsize.training.trackers import TrackedRun, Trackers
from outsize.training.trainer import Trainer

SAVE_SECONDS = 600
PLOT_SECONDS = 60
MOST_SKIPS = 20


class _StopError(Exception):
    pass


def run(job: Job, plan: TrainingPlan, stop_asked: Callable[[], bool]) -> None:
    """Once `stop_asked`, it saves the last whole step and raises KeyboardInterrupt."""
    folder, ranks = job.folder, job.options.ranks
    with ExitStack() as claim:
        if ranks.leads:
            claim.enter_context(folder.claimed(job.identity))
        start = folder.checkpoint()
        # Another process may have finished it just now.
        finished, step, updates = ranks.broadcast([folder.finished, start.step, start.updates])
        if finished:
            return
        if not ranks.leads:
            claim.enter_context(folder.claimed(job.identity))
        start = replace(start, step=step, updates=updates)
        if start.step:
            log.info("Resuming after step %s of %s", f"{start.step:,}", f"{job.schedule.steps:,}")
        try:
            with ExitStack() as stack:
                metrics = Metrics(folder.path, start.step, job.schedule.steps, job.plotted)
                stack.enter_context(closing(metrics))
                trackers = stack.enter_context(closing(_open_trackers(job, start.step)))
                with Span("phase", "loading"):
                    trainer = open_trainer(stack, job, plan, start)
                method = job.method(stack, trainer, start.step)
                _Loop(job, trainer, method, metrics, trackers, start.step, stop_asked).run()
                if not ranks.leads:
                    return
                with Span("phase", "export"):
                    _export(job, trainer)
                trackers.finished = True
        except DamagedError as error:
            if str(folder.state) in str(error):
                raise folder.damaged(str(error)) from error
            raise job.loader.damaged(error) from error
        finally:
            if folder.checkpoint().locations is None:
                folder.drop_state()
        folder.finish(job.identity | {"save_dtype": job.outputs.save_dtype})


def _open_trackers(job: Job, done: int) -> Trackers:
    settings = job.identity | {"model": job.loader.source.name}
    run = TrackedRun(job.folder.path, settings, first_step=done + 1 if done else 0)
    return Trackers(job.outputs.trackers if job.options.ranks.leads else [], run)


class _Loop:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        method: TrainingMethod,
        metrics: Metrics,
        trackers: Trackers,
        done: int,
        stop: Callable[[], bool],
    ) -> None:
        self._job, self._trainer, self._metrics, self._stop_asked = job, trainer, metrics, stop
        self._method, self._trackers = method, trackers
        self._done = self._saved = done
        self._saved_at = self._plotted_at = time.monotonic()
        self._skips = 0
        self._bar = StepBar(done, job.schedule.steps)

    def run(self) -> None:
        job = self._job
        halt: BaseException | None = None
        try:
            with closing(self._bar):
                if job.eval_data and not self._done:
                    self._score_start()
                while self._done < job.schedule.steps:
                    with Span("phase", "training"):
                        self._step()
        except _StopError:
            halt = KeyboardInterrupt()
        except RewardError as error:
            halt = error
        if job.outputs.save_steps != 0 and self._done > self._saved:
            self._save()
        if not halt or job.outputs.save_steps != 0:
            self._trainer.settle()
        self._metrics.plot()
        if halt and self._trainer.ranks.leads:  # The others wait for it, and end with it.
            log.warning("Stopped. The same command resumes after step %s.", f"{self._saved:,}")
            raise halt

    def _score_start(self) -> None:
        with Span("phase", "evaluation"):
            record = {"step": 0} | self._method.evaluate(0, lambda _: self._progress(0))
        self._report(record)
        self._bar.start_from(record)

    def _report(self, record: dict[str, Any]) -> None:
        self._metrics.add(record)
        self._trackers.add(record)

    def _step(self) -> None:
        job, memory, step = self._job, self._trainer.memory, self._done + 1
        started, waited, written = time.perf_counter(), memory.waited, memory.files.bytes_written
        lr = job.schedule.lr(step - 1)
        record: dict[str, Any] = {"step": step} | self._method.step(step - 1, lr, self._progress)
        record |= self._trainer.take_metrics() | {
            "lr": lr,
            "seconds": time.perf_counter() - started,
            "io_wait_seconds": memory.waited - waited,
            "bytes_written": memory.files.bytes_written - written,
        }
        if not math.isfinite(record["grad_norm"]):
            record["skipped"] = True
            log.warning("Step %s is skipped, since its gradients are not finite.", step)
        self._skips = self._skips + 1 if "skipped" in record else 0
        every = job.outputs.eval_steps or job.schedule.steps_per_epoch
        try:  # The step's update is under way, so a stop waits, and a fault does not undo it.
            if job.eval_data and (step % every == 0 or step == job.schedule.steps):
                with Span("phase", "evaluation"):
                    record |= self._method.evaluate(step)
        finally:
            self._report(record)
            self._done = step
        self._bar.finish_step(record)
        if self._skips == min(MOST_SKIPS, job.schedule.steps):
            raise OutsizeError(
                f"The gradients were not finite for {self._skips} steps running. Check the "
                "model's weights, or start afresh with a lower --lr."
            )
        now, save_steps = time.monotonic(), job.outputs.save_steps
        if save_steps is None and now - self._saved_at >= SAVE_SECONDS:
            save_steps = 1
        due = bool(save_steps and step % save_steps == 0)
        wishes = self._trainer.ranks.gather([due, self._stop_asked()])
        if wishes[0][0]:
            self._save()
        if any(stop for _, stop in wishes) and step < job.schedule.steps:
            raise _StopError
        if now - self._plotted_at >= PLOT_SECONDS:
            self._metrics.plot()
            self._plotted_at = now

    def _progress(self, share: float) -> None:
        (ranks := self._trainer.ranks).check()
        if self._stop_asked() and ranks.size == 1:  # Ranks stop together, between steps.
            raise _StopError
        self._bar.advance(share)

    def _save(self) -> None:
        step, updates = self._done, self._trainer.updates

        def record(locations: Any) -> None:
            self._metrics.sync()
            self._job.folder.record(step, updates, locations)

        self._trainer.checkpoint(record)
        self._saved, self._saved_at = step, time.monotonic()


def _export(job: Job, trainer: Trainer) -> None:
    trainer.memory.files.drop_scratch()
    dtype = SAVE_DTYPES[job.outputs.save_dtype]
    out, source, rows = job.folder.path, job.loader.source, trainer.rows
    files = job.side_files()
    try:
        if factors := job.layout.factors:
            base = job.loader.precision, job.model.weights
            export_adapter(out, source, files, *base, factors, rows, dtype, bool(job.vision))
        else:
            export_model(out, source, files, job.model.stored(), rows, dtype, job.model.buffers)
    except OSError as error:
        raise cannot_write(out, error) from error
