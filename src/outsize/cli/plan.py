"""`outsize plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.cli.options import GENERATING, option, with_options
from outsize.errors import InputError
from outsize.terminal import table

WORKLOAD = {
    "prompt_tokens": option(int, "N", "The prompt whose prefill is predicted. [default: 512]"),
    "context": option(int, "N", "The tokens before those decoded. [default: 128]"),
    "batch": option(int, "N", "Sequences that decode together. [default: 1]"),
}
TRAINING = {
    "lora_rank": option(int, "N", "With --train: an adapter. [default: all weights]"),
    "batch_size": option(int, "N", "With --train: rows in a step. [default: 8]"),
    "max_length": option(int, "N", "With --train: tokens in every row. [default: 512]"),
}


@with_options(workload=WORKLOAD, training=TRAINING, loading=GENERATING)
def plan(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face id, a folder, or a config.json.")
    ],
    train: Annotated[bool, Option("--train", help="Plan fine-tuning instead of serving.")] = False,
    hardware: Annotated[
        Path | None,
        Option(metavar="FILE", help="Another machine, as `doctor --toml` describes one."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
    *,
    workload: dict[str, int],
    training: dict[str, int],
    loading: dict[str, Any],
) -> None:
    """Show where a model would live and how fast it would run, without fetching its weights."""
    for_serving = [
        *workload,
        *loading.keys() & {"max_model_len", "speculation", "draft", "compression"},
    ]
    if stray := sorted(for_serving if train else training):
        raise InputError(
            f"--{stray[0].replace('_', '-')} {'cannot go with' if train else 'needs'} --train."
        )
    from outsize.cli import plan_report, training_report
    from outsize.runtime.foresight import foresee

    source, options = foresee(model, hardware, loading, train)
    if train:
        report = training_report.report(source, options, training)
    else:
        report = plan_report.report(source, options, workload)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print("\n\n".join(map(table, (training_report if train else plan_report).tables(report))))
