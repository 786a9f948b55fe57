"""The options of `plan`, `bench` and `tune`."""

import os
from pathlib import Path

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, option, variant
from outsize.options.kinds import ABOVE_0, DURATION, FILE, Kind, integer, number, series
from outsize.options.loading import InferenceOptions, StrPath
from outsize.options.serving import ServerOptions
from outsize.options.training import Settings

MOST_RUNS = 16
ROW_TOKENS = 512
_TOKENS = integer(1, 10_000_000)


class WorkloadOptions(OptionGroup):
    """The options of the work whose speed is predicted."""

    prompt_tokens: int = option(512, _TOKENS, "The prompt to prefill.")
    context: int = option(128, _TOKENS, "The tokens before those decoded.")
    batch: int = option(1, _TOKENS, "Sequences that decode together.")


class TrainingWorkloadOptions(OptionGroup):
    """The options of the training step whose speed is predicted."""

    lora_rank: int | None = variant(Settings, "lora_rank", help="With --train: an adapter.")
    lora_targets: Parsed[str | list[str] | None, str | None] = variant(
        Settings, "lora_targets", help="With --train: what the adapter changes."
    )
    optimizer: str = variant(
        Settings, "optimizer", help="With --train: the last two keep less state."
    )
    galore_rank: int | None = variant(Settings, "galore_rank", help="With --train: galore's rank.")
    batch_size: int = variant(Settings, "batch_size", help="With --train: rows in a step.")
    max_length: int | None = option(
        Default(str(ROW_TOKENS)), integer(2), "With --train: tokens in every row."
    )


class SpeedOptions(InferenceOptions):
    """The options of timing a model."""

    prompt_tokens: int = variant(WorkloadOptions, "prompt_tokens")
    context: int = variant(WorkloadOptions, "context")
    batch: Parsed[str | list[str], list[int]] = option(
        "1,4,16", series(_TOKENS, MOST_RUNS), "Sequences that decode together."
    )
    rounds: int = option(3, integer(1), "Each figure is the median of these.")


class TuneOptions(OptionGroup):
    """The options of tuning a GPU's kernels."""

    weights: str | None = variant(InferenceOptions, "weights")
    cache_dir: StrPath | None = variant(InferenceOptions, "cache_dir")
    time_limit: Parsed[str, float] = option("300s", DURATION, "When to stop searching.")


class ReplayOptions(OptionGroup):
    """The options of replaying a trace."""

    trace: Path | None = option(None, FILE, "Requests' times and lengths, as in Azure's trace.")
    requests: int | None = option(None, integer(1), "Only its first N.")
    rate: Parsed[str | list[str] | None, list[float] | None] = option(
        Default("the trace's"),
        series(number(), MOST_RUNS),
        "Requests a second, with a run for each.",
    )
    scale_lengths: float = option(1.0, number(ABOVE_0, 10**6), "Multiplies its lengths.")
    ttft: Parsed[str, float] = option("3s", DURATION, "The SLO for a first token.")
    tpot: Parsed[str, float] = option("100ms", DURATION, "The SLO for each later one, on average.")
    plot: Path | None = option(None, FILE._replace(metavar="FILE.svg"), "Draws the spread of both.")

    def _check(self) -> None:
        super()._check()
        if (plot := self.plot) and (
            plot.suffix.lower() != ".svg" or plot.is_dir() or not plot.absolute().parent.is_dir()
        ):
            raise InputError("--plot must name an .svg file, in a folder that exists.")


class TraceOptions(ReplayOptions):
    """The options of replaying one against a server."""

    api_key: str | None = option(
        Default("$OUTSIZE_API_KEY", lambda _: os.environ.get("OUTSIZE_API_KEY")),
        Kind("KEY"),
        "The server's.",
    )


class SimulationOptions(ReplayOptions):
    """The options of replaying one against a described fleet."""

    attainment: float = option(
        0.9,
        number(ABOVE_0, 1, "SHARE"),
        "With --fleet: the share of requests that must meet the SLO.",
    )
    target_tpot: Parsed[str, float] = variant(
        ServerOptions, "target_tpot", help="With --fleet: as for `serve`."
    )
    max_queue: int = variant(ServerOptions, "max_queue", help="With --fleet: as for `serve`.")
