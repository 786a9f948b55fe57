"""`outsize plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outsize.cli.options import Given, refuse
from outsize.cli.printing import print_report
from outsize.errors import InputError
from outsize.options.declaring import declared
from outsize.options.loading import GenerationOptions
from outsize.options.measuring import SimulationOptions, TrainingWorkloadOptions, WorkloadOptions
from outsize.options.training import TrainingDeviceOptions


def plan(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="A Hugging Face id, a folder, a GGUF file, or a config.json."
        ),
    ],
    workload: Given[WorkloadOptions],
    training: Given[TrainingWorkloadOptions],
    loading: Given[GenerationOptions],
    load: Given[SimulationOptions],
    train: Annotated[bool, Option("--train", help="Plan fine-tuning instead of serving.")] = False,
    hardware: Annotated[
        Path | None,
        Option(metavar="FILE", help="Another machine, as `doctor --toml` describes one."),
    ] = None,
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="Several ranks, and the link between them.")
    ] = None,
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="Machines for replicas, to replay a --trace on.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Show where a model would live and how fast it would run, without fetching its weights."""
    if fleet:
        others = {"train": train, "hardware": hardware, "cluster": cluster}
        unplanned = {*workload, *training, *loading.keys() & {"speculation", "draft"}}
        refuse([*unplanned, *(name for name, x in others.items() if x)], "cannot go with --fleet")
        return _simulate(model, fleet.expanduser(), loading.parsed, load.parsed, as_json)
    refuse(load, "needs --fleet")
    if train:
        refuse(
            [*workload, *loading.keys() - declared(TrainingDeviceOptions)], "cannot go with --train"
        )
    else:
        refuse(training, "needs --train")
    if hardware and cluster:
        raise InputError("--hardware cannot go with --cluster, which describes every machine.")
    if cluster:
        unplanned = loading.keys() & {"speculation", "draft", "compression"}
        refuse(unplanned, "cannot go with --cluster, whose plan is without it")
    from outsize.cli import cluster_report, plan_report, training_report
    from outsize.planning.hardware import read_cluster, read_hardware
    from outsize.runtime.what_if import find_described, options_on

    chosen = TrainingDeviceOptions(**loading) if train else loading.parsed
    given = training if train else workload
    if cluster:
        machines, link = read_cluster(cluster.expanduser())
        ranks = [options_on(machine, chosen) for machine in machines]
        predict = cluster_report.training if train else cluster_report.serving
        report = predict(find_described(model, chosen.cache_dir), ranks, link, given)
        return print_report(report, cluster_report.tables(report), as_json)
    options = options_on(read_hardware(hardware.expanduser()) if hardware else None, chosen)
    kind = training_report if train else plan_report
    report = kind.report(find_described(model, chosen.cache_dir), options, given)
    return print_report(report, kind.tables(report), as_json)


def _simulate(
    model: str, fleet: Path, loading: GenerationOptions, load: SimulationOptions, as_json: bool
) -> None:
    from outsize.cli import fleet_report
    from outsize.planning.hardware import read_fleet
    from outsize.runtime.what_if import find_described

    machines = read_fleet(fleet)
    report = fleet_report.report(find_described(model, loading.cache_dir), machines, loading, load)
    print_report(report, fleet_report.tables(report), as_json)
