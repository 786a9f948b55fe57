"""`outsize cache`."""

from pathlib import Path
from typing import Annotated

import typer

from outsize.cli.options import CacheDir, Config
from outsize.cli.printing import notice
from outsize.errors import InputError
from outsize.reporting.terminal import table
from outsize.system.sizes import format_size

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _cache(context: typer.Context, cache_dir: CacheDir = None) -> None:
    """List or remove the packed models and the prompts in the cache."""
    context.obj = cache_dir
    if context.invoked_subcommand is None:
        list_entries(context)


@app.command("list")
def list_entries(context: typer.Context, cache_dir: CacheDir = None, config: Config = None) -> None:
    """List the packed models."""
    from outsize.checkpoint.cache import Cache

    cache = Cache(cache_dir or context.obj)
    entries, rows = cache.entries(), [["MODEL", "WEIGHTS", "SIZE", "STATE"]]
    for entry in entries:
        state = "ready" if entry.complete else "partial"
        rows.append([entry.source, entry.precision, format_size(entry.size), state])
    if entries:
        print(table(rows))
    notice(
        f"{format_size(sum(entry.size for entry in entries))} of packed models and "
        f"{format_size(cache.prompt_bytes())} of prompts in {cache.root}"
    )


@app.command()
def remove(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="As listed.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="KIND", help="Only this one, as listed.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every model and prompt.")
    ] = False,
    prompts: Annotated[bool, typer.Option("--prompts", help="Remove the prompts.")] = False,
    cache_dir: CacheDir = None,
    config: Config = None,
) -> None:
    """Remove packed models, or prompts. The models' sources are left alone."""
    from outsize.checkpoint.cache import Cache

    if bool(model) + everything + prompts != 1:
        raise InputError("Name one model to remove, or give --prompts or --all.")
    if prompts and weights:
        raise InputError("--weights chooses among packed models, so it cannot go with --prompts.")
    cache = Cache(cache_dir or context.obj)
    if prompts or (everything and not weights):
        size = cache.prompt_bytes()
        cache.remove_prompts()
        notice(f"Removed {format_size(size)} of prompts")
    path = Path(model or "").expanduser()
    names = (model, str(path.absolute()), str(path.resolve())) if model else ()
    chosen = [
        entry
        for entry in cache.entries()
        if (everything or entry.source in names)
        and (weights or entry.precision).lower() == entry.precision
    ]
    if model and not chosen:
        raise InputError(f"The cache holds no such copy of {model}. `outsize cache` lists them.")
    for entry in chosen:
        cache.remove(entry)
        notice(f"Removed {entry.source} ({entry.precision}, {format_size(entry.size)})")
