"""`outsize plan` and `outsize pack`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from outsize.cli.options import COMPRESSING, GENERATING, Model, loading_without, with_options
from outsize.errors import InputError
from outsize.sizes import format_size
from outsize.terminal import harmless, table


@with_options(loading=GENERATING)
def plan(
    model: Model,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Show where a model would live and how fast it would run, without fetching its weights."""
    from outsize._native import PAGE_TOKENS
    from outsize.runtime.loader import Loader
    from outsize.runtime.options import Options
    from outsize.text.tokenizer import Tokenizer

    options = Options.parse(**loading)
    loader = Loader(model, options)
    tokenizer = Tokenizer(loader.source.folder, loader.source.side_files())
    chosen = loader.plan()
    del tokenizer  # It only had to count in the process's measured share.
    spill = chosen.spill
    speeds = loader.forecast(chosen)
    draft = "the model in q4" if loader.substitute(chosen) else "prompt lookup"
    draft = loader.draft.source.name if loader.draft else draft
    report = {
        "model": loader.source.name,
        "weights": loader.precision,
        "compressed": loader.packed_as != loader.precision,
        "parameters": sum(weight.parameters for weight in loader.model.weights),
        **asdict(options.processor),
        "max_model_len": chosen.max_model_len,
        "tokens_in_memory": spill.resident_pages * PAGE_TOKENS if spill else chosen.max_model_len,
        "step_tokens": chosen.step_tokens,
        "draft": draft if options.speculation else None,
        "experts": {"all": chosen.experts, "in_memory": chosen.cached_experts},
        "bytes": {
            "ram": chosen.ram,
            "process": chosen.process,
            "weights": chosen.weights,
            "pinned": chosen.pinned,
            "streamed": chosen.streamed,
            "ring": chosen.ring if chosen.pinned < chosen.weights else 0,
            "activations": chosen.workspace,
            "kv_cache": chosen.kv_pages * chosen.kv_page,
        },
        **asdict(speeds),
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(table(_plan_rows(report)))


def _plan_rows(report: dict[str, Any]) -> list[list[str]]:
    size = {name: format_size(count) for name, count in report["bytes"].items()}
    streamed = f"{size['streamed']} for each pass, through a ring of {size['ring']}"

    def speed(phase: str) -> str:
        rate, bottleneck = report[phase]["tokens_per_second"], report[phase]["bottleneck"]
        return f"{rate:.{2 if rate < 10 else 0}f} tokens/s, limited by {bottleneck}"

    return [
        ["Model", f"{report['model']}, {report['parameters'] / 1e9:.2f} billion parameters"],
        ["Processor", f"{report['threads']} threads, {report['isa']}"],
        ["Budget", f"{size['ram']}, of which {size['process']} for Python and its libraries"],
        [
            "Weights",
            f"{size['weights']}, {report['weights']}" + ", compressed" * report["compressed"],
        ],
        ["  in memory", size["pinned"]],
        ["  from disk", streamed if report["bytes"]["streamed"] else "nothing streams"],
        *[["  experts", "{in_memory:,} of {all:,} in memory".format(**report["experts"])]]
        * bool(report["experts"]["all"]),
        ["Activations", f"up to {size['activations']}, for {report['step_tokens']} tokens a step"],
        ["KV cache", f"up to {size['kv_cache']}, taken as it is needed"],
        ["Context", f"{report['max_model_len']:,} tokens"],
        *[["  on disk", f"keys and values after the first {report['tokens_in_memory']:,}"]]
        * (report["tokens_in_memory"] < report["max_model_len"]),
        ["Prefill", speed("prefill")],
        [
            "Decode",
            speed("decode") + f", before guesses by {report['draft']}" * bool(report["draft"]),
        ],
    ]


@with_options(loading=loading_without("kv_cache", "max_model_len", "device") | COMPRESSING)
def pack(
    model: Model,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Write a model that runs without its source. [default: the cache]"
        ),
    ] = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Pack a model's weights ahead of time, and print the folder."""
    from outsize.runtime.loader import Loader
    from outsize.runtime.options import Options

    if out and "disk" in loading:
        raise InputError("--disk limits the cache, which --out does not use. Leave one out.")
    print(harmless(str(Loader(model, Options.parse(**loading)).pack(out and out.expanduser()))))
