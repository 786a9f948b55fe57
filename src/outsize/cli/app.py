"""The `outsize` command."""

import logging
import os
import sys
from typing import Annotated

import typer

import outsize
from outsize.cli import cache, doctor, generate, prepare, rl, serve, train
from outsize.cli.printing import NoticeHandler, notice

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.run)
app.command()(generate.chat)
app.command()(serve.serve)
app.command()(train.train)
app.command()(rl.rl)
app.command()(train.merge)
app.command()(prepare.plan)
app.command()(prepare.pack)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"outsize {outsize.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run and fine-tune Hugging Face language models larger than your memory."""


def main() -> None:
    log = logging.getLogger("outsize")
    log.setLevel(logging.INFO)
    log.handlers = [NoticeHandler()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="outsize")
    except outsize.OutsizeError as error:
        notice(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        notice(
            f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else "")
        )
        sys.exit(1)
