"""`outsize export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import outsize
from outsize.cli.options import Given
from outsize.cli.printing import notice
from outsize.options.exporting import ExportOptions


def export(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face id, a folder, a GGUF file, or an adapter."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="A new .gguf file.")],
    given: Given[ExportOptions],
) -> None:
    """Write a model or an adapter as a GGUF file, for llama.cpp."""
    notice(f"Wrote {outsize.export(model, out, **given)}")
