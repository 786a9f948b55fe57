"""`outsize plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.cli.options import GENERATING, option, with_options
from outsize.errors import InputError
from outsize.reporting.terminal import table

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
        str,
        Argument(
            metavar="MODEL", help="A Hugging Face id, a folder, a GGUF file, or a config.json."
        ),
    ],
    train: Annotated[bool, Option("--train", help="Plan fine-tuning instead of serving.")] = False,
    hardware: Annotated[
        Path | None,
        Option(metavar="FILE", help="Another machine, as `doctor --toml` describes one."),
    ] = None,
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="Several ranks, and the link between them.")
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
    if hardware and cluster:
        raise InputError("--hardware cannot go with --cluster, which describes every machine.")
    if cluster and (stray := sorted(loading.keys() & {"speculation", "draft", "compression"})):
        raise InputError(f"--{stray[0]} cannot go with --cluster, whose plan is without it.")
    from outsize.cli import cluster_report, plan_report, training_report
    from outsize.planning.hardware import read_cluster, read_hardware
    from outsize.runtime.what_if import find_described, foresee

    given = training if train else workload
    if cluster:
        machines, link = read_cluster(cluster.expanduser())
        ranks = [foresee(machine, loading, train) for machine in machines]
        predict = cluster_report.training if train else cluster_report.serving
        report, tables = (
            predict(find_described(model, loading.get("cache_dir")), ranks, link, given),
            cluster_report.tables,
        )
    else:
        options = foresee(
            read_hardware(hardware.expanduser()) if hardware else None, loading, train
        )
        kind = training_report if train else plan_report
        report, tables = (
            kind.report(find_described(model, loading.get("cache_dir")), options, given),
            kind.tables,
        )
    print(json.dumps(report, indent=2) if as_json else "\n\n".join(map(table, tables(report))))
