"""The job for each `--method`."""

from typing import Any

from outsize.options.methods import MethodSettings
from outsize.training.distillation_job import DistillationJob
from outsize.training.job import Job
from outsize.training.preference_jobs import DpoJob, KtoJob, OrpoJob
from outsize.training.run_folder import RunFolder
from outsize.training.supervised import SupervisedJob

_JOBS: dict[str, type[SupervisedJob]] = {
    "sft": SupervisedJob,
    "dpo": DpoJob,
    "kto": KtoJob,
    "orpo": OrpoJob,
    "distill": DistillationJob,
}


def make_job(
    method: MethodSettings, model: str, folder: RunFolder, *arguments: Any, **keywords: Any
) -> Job:
    """The arguments after `method` are those of `PlannedJob`."""
    folder.check({"method": method.method})  # First, since other defaults follow from it.
    job = _JOBS[method.method](model, folder, *arguments, method=method, **keywords)
    job.identity |= method.method_identity
    folder.check(job.identity)
    return job
