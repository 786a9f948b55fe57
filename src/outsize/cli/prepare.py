"""`outsize plan` and `outsize pack`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from outsize.cli.options import COMPRESSING, GENERATING, Model, loading_without, with_options
from outsize.errors import InputError
from outsize.terminal import harmless, table


@with_options(loading=GENERATING)
def plan(
    model: Model,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Show where a model would live and how fast it would run, without fetching its weights."""
    from outsize.cli.plan_report import plan_report, plan_rows
    from outsize.runtime.gpu_loader import find_loader
    from outsize.runtime.options import Options
    from outsize.text.tokenizer import Tokenizer

    options = Options.parse(**loading)
    loader = find_loader(model, options)
    tokenizer = Tokenizer(loader.source.folder, loader.source.side_files())
    chosen = loader.plan()
    del tokenizer  # It only had to count in the process's measured share.
    report = plan_report(loader, options, chosen)
    print(json.dumps(report, indent=2) if as_json else table(plan_rows(report)))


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
