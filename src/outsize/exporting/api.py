"""`outsize.export`."""

import os
from dataclasses import replace
from pathlib import Path

from outsize.checkpoint.adapters import base_precision, is_adapter
from outsize.checkpoint.gguf.file import files_of
from outsize.errors import InputError
from outsize.exporting.exporter import Exporter
from outsize.exporting.tensor_types import parse_type
from outsize.options.declaring import function_of
from outsize.options.exporting import ExportOptions
from outsize.options.keywords import advising
from outsize.options.loading import StrPath
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options


class ExportArguments(ExportOptions, kw_only=False):
    """The arguments of `export`."""

    model: StrPath
    out: StrPath


@advising({})
@function_of(ExportArguments)
def export(given: ExportArguments) -> Path:
    """Writes `model` as the GGUF file `out`, and gives that file. An adapter becomes a GGUF LoRA.

    The options are those of the command line: see docs/exporting.md.
    """
    model, out = os.fspath(given.model), Path(given.out).expanduser()
    _check_out(out)
    folder = Path(model).expanduser().absolute()
    adapter = folder if is_adapter(folder) else None
    if not adapter and (given.merge or given.base):
        option = "--merge" if given.merge else "--base"
        raise InputError(f"{option} is for an adapter, and {model} is not one. Leave it out.")
    arguments = [model, "--merge"] if adapter else [model]
    arguments += ["--base", given.base] if given.base else []
    format = None if given.type is None else parse_type(given.type, arguments, out)
    options = Options.of(given)
    if adapter and given.base:
        weights = options.weights or base_precision(adapter)
        files = ModelFiles(given.base, replace(options, adapters={"": adapter}, weights=weights))
    else:
        files = ModelFiles(model, options)
    files.check_generates()
    if len(files.adapter_folders) > 1:
        raise InputError(f"--base {given.base} is an adapter too. Name a model.")
    exporter = Exporter(files)
    if adapter and not given.merge:
        exporter.write_lora(out, format)
    else:
        exporter.write_model(out, format)
    return out.absolute()


def _check_out(out: Path) -> None:
    if out.suffix.lower() != ".gguf":
        raise InputError(f"--out must name a .gguf file, like {out.absolute().name}.gguf.")
    if os.path.lexists(out):
        raise InputError(f"{out} is there already. Choose a new name, or remove it.")
    if files_of(out) != [out]:
        raise InputError(f"{out.name} is the name of a part of a split model. Choose another.")
