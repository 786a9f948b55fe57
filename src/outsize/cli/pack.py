"""`outsize pack`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from outsize.cli.options import Given, Model
from outsize.errors import InputError
from outsize.options.loading import PackOptions
from outsize.reporting.terminal import harmless


def pack(
    model: Model,
    given: Given[PackOptions],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Write a model that runs without its source. [default: the cache]"
        ),
    ] = None,
) -> None:
    """Pack a model's weights ahead of time, and print the folder."""
    from outsize.runtime import loading
    from outsize.runtime.model_files import ModelFiles
    from outsize.runtime.options import Options

    if out and "disk" in given:
        raise InputError("--disk limits the cache, which --out does not use. Leave one out.")
    files = ModelFiles(model, Options.of(given.parsed))
    print(harmless(str(loading.pack(files, out and out.expanduser()))))
