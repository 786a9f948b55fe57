"""`outsize pack`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from outsize.cli.options import COMPRESSING, Model, loading_without, with_options
from outsize.errors import InputError
from outsize.reporting.terminal import harmless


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
