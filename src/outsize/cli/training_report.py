"""What `outsize plan --train` prints."""

from dataclasses import replace
from typing import Any

from outsize.checkpoint.source import Source
from outsize.cli.plan_report import budget_table, machine, with_tokenizer
from outsize.options.measuring import ROW_TOKENS
from outsize.options.training import Settings
from outsize.planning.training_plan import TrainingPlan
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.what_if import sweep
from outsize.system.sizes import format_duration, format_rate, format_size
from outsize.training.report import summary
from outsize.training.start import adapter_settings
from outsize.training.synthetic import SyntheticJob


def synthetic_job(source: Source, options: Options, given: dict[str, Any]) -> SyntheticJob:
    settings = Settings(**given | adapter_settings(source.name, given))
    model = ModelFiles(source, replace(options, max_model_len=settings.max_length)).model
    settings = replace(settings, max_length=settings.length_limit(model.context, ROW_TOKENS))
    return SyntheticJob(source, with_tokenizer(options, model.vocab_size), settings)


def report(source: Source, options: Options, given: dict[str, Any]) -> dict[str, Any]:
    job = synthetic_job(source, options, given)
    job.choose_device()
    options, settings = job.options, job.settings

    def figures(job: SyntheticJob, plan: TrainingPlan) -> dict[str, Any]:
        seconds = job.step_seconds(plan)
        sizes = {"memory": plan.memory, "disk": job.disk_bytes(plan), "written": int(plan.written)}
        return {
            "step_seconds": seconds,
            "tokens_per_second": job.step_tokens / seconds,
            "bytes": sizes,
        }

    def predict(other: Options) -> dict[str, Any]:
        alike = SyntheticJob(source, other, settings, job)
        return figures(alike, alike.plan())

    plan = job.plan()
    swept = sweep(options, "ram", plan.process + plan.ample_bytes, predict)
    if plan.gpu:
        swept += sweep(options, "vram", plan.gpu.process + plan.gpu.ample_bytes, predict)
    return {
        "model": source.name,
        **machine(options),
        **figures(job, plan),
        "summary": summary(job, plan)[:-1],
        "budgets": swept,
    }


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    def speed(each: dict[str, Any]) -> list[str]:
        rate, step = format_rate(each["tokens_per_second"]), format_duration(each["step_seconds"])
        return [f"{rate} tokens/s", step, format_size(each["bytes"]["written"])]

    tokens, step, written = speed(report)
    rows = [
        *[["Machine", report["hardware"]]] * bool(report["hardware"]),
        *report["summary"],
        ["Disk", f"up to {format_size(report['bytes']['disk'])}, and {written} written in a step"],
        ["Speed", f"{tokens}, {step} a step"],
    ]
    return [rows, *budget_table(report["budgets"], ["Speed", "A step", "Written in it"], speed)]
