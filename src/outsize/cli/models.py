"""`outsize models`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from outsize.cli.options import Config, Given, command
from outsize.cli.printing import print_report
from outsize.options.served_models import ModelOptions
from outsize.system import control
from outsize.system.sizes import format_size

app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="List, add or remove the models of a server that runs on this machine.",
)
Port = Annotated[int, Option(metavar="N", help="The server's.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")]


@app.command("list")
def list_models(port: Port = 8000, as_json: AsJson = False, config: Config = None) -> None:
    """Show each model, and where its bytes lie."""
    _show(control.send(port, {"verb": "list"}), as_json)


def add(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face id, a folder, a GGUF file or an adapter."),
    ],
    options: Given[ModelOptions],
    name: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="What clients call it. Repeatable. [default: MODEL]"),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="NAME", help="An adapter's model. [default: the one it names]")
    ] = None,
    port: Port = 8000,
) -> None:
    """Serve one more model or adapter, within the same budgets."""
    own, *aliases = name or [model]
    entry: dict[str, Any] = dict(options) | {"model": _absolute(model), "aliases": aliases}
    entry |= {key: _absolute(entry[key]) for key in ("draft", "mmproj") if key in entry}
    if "lora" in entry:
        parts = (spec.rpartition("=") for spec in entry["lora"])
        entry["lora"] = [name + sign + _absolute(path) for name, sign, path in parts]
    _show(control.send(port, {"verb": "add", "name": own, "entry": entry, "base": base}))


app.command()(command(add))


@app.command()
def remove(
    name: Annotated[str, Argument(metavar="NAME", help="A model's or an adapter's, as listed.")],
    port: Port = 8000,
    config: Config = None,
) -> None:
    """Stop serving one, once its open requests have finished. Its files stay."""
    _show(control.send(port, {"verb": "remove", "name": name}))


def _absolute(name: str) -> str:
    """The server has another working folder."""
    return str(path.absolute()) if name and (path := Path(name).expanduser()).exists() else name


def _show(status: dict[str, Any], as_json: bool = False) -> None:
    rows = [["MODEL", "GPU", "RAM", "DRIVE", "REQUESTS", "ALSO NAMED", "ADAPTERS"]]
    for each in status["models"]:
        sizes = [format_size(sum(each[tier].values())) for tier in ("gpu", "ram", "drive")]
        others = [", ".join(each[key]) for key in ("aliases", "adapters")]
        rows.append([each["name"], *sizes, str(each["running"] + each["waiting"]), *others])
    print_report(status, [rows], as_json)
