"""Describes a run before it starts."""

from outsize.memory.swap_files import Storage
from outsize.planning.training_plan import TrainingPlan, describe_activations
from outsize.reporting.terminal import table
from outsize.system.sizes import format_duration, format_size
from outsize.training.job import Job
from outsize.training.loop import SAVE_SECONDS
from outsize.training.planned_job import PlannedJob

SHOWN_ROWS = 3
SHOWN_LETTERS = 600


def summary(job: PlannedJob, plan: TrainingPlan) -> list[list[str]]:
    def parameters(count: int) -> str:
        return f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.3g} million"

    trained = parameters(sum(weight.parameters for weight in job.layout.trained))
    rank = job.settings.lora_rank
    method = f"LoRA of rank {rank} over {job.loader.precision}" if rank else "full"
    optimiser = f", with {job.settings.optimizer}" * (job.settings.optimizer != "adamw")
    rows = [
        ["Training", f"{job.loader.source.name}: {method}, {trained} parameters{optimiser}"],
        *[["From", f"the adapter in {job.model_name}"]] * bool(job.start),
        *job.describe(),
        *[["Ranks", f"{job.options.ranks.size}; what follows is rank 0's"]]
        * (job.options.ranks.size > 1),
        ["Memory", f"up to {format_size(plan.memory)} of {format_size(plan.ram)}"],
    ]
    if plan.gpu and job.accelerator:
        size = f"up to {format_size(plan.gpu.memory)} of {format_size(plan.gpu.ram)}"
        rows.append(["GPU", f"{job.accelerator.name}, {size}"])
    for name in "weights", "gradients", "optimiser":
        places = {"in memory": plan.in_memory[name], "on disk": plan.on_disk[name]}
        places["of that also on the GPU"] = plan.gpu.in_memory[name] if plan.gpu else 0
        rows.append(
            [f"  {name}", ", ".join(f"{format_size(n)} {p}" for p, n in places.items() if n)]
        )
    kept = describe_activations(plan, len(job.model.blocks))
    rows.append(["  activations", f"{kept}; up to {plan.policy.pass_tokens:,} tokens a pass"])
    if (images := job.image_needs).ram:
        on_gpu = f", and {format_size(images.vram)} more of the GPU" * bool(images.vram)
        rows.append(["  images", f"{format_size(images.ram)}{on_gpu}"])
    rows.append(["Disk", f"up to {format_size(job.disk_bytes(plan))} in {job.folder.path}"])
    return rows


def preview(job: Job, plan: TrainingPlan) -> str:
    """With the rows as they would be trained, and predictions from the machine's probes."""
    steps, seconds = job.schedule.steps, job.step_seconds(plan)
    every = job.outputs.save_steps
    if every is None:
        every = max(1, round(SAVE_SECONDS / seconds))
    saves = -(-steps // every) if every else 0
    state = sum(each.size for each in plan.resident if each.storage is Storage.STATE)
    written = steps * plan.written + saves * state + job.export_bytes
    rows = [
        *summary(job, plan),
        ["SSD writes", f"{format_size(plan.written)} a step, {format_size(written)} in all"],
        ["Time", f"{format_duration(seconds)} a step, {format_duration(steps * seconds)} in all"],
    ]
    rows[-1][1] += ", besides the encoding of images" * bool(job.vision)
    lines = [table(rows), "", *job.examples()]
    for data in filter(None, [job.data, job.eval_data]):
        if data.drops:
            more = data.dropped - len(data.drops)
            lines += ["", "Dropped:", *data.drops, *[f"and {more:,} more"] * bool(more)]
    return "\n".join(lines)


def abridged(text: str) -> str:
    half = SHOWN_LETTERS // 2
    return text if len(text) <= SHOWN_LETTERS else f"{text[:half]} ... {text[-half:]}"
