"""The `outsize` command."""

import logging
import os
import sys
import traceback
from typing import Annotated

import typer

import outsize
from outsize.cli import (
    bench,
    cache,
    doctor,
    evaluate,
    export,
    generate,
    models,
    pack,
    plan,
    train,
    tune,
)
from outsize.cli.options import command
from outsize.cli.printing import NoticeHandler, notice
from outsize.errors import RankError, RewardError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (
    generate.run, generate.chat, generate.serve, generate.batch, train.train, train.rl,
    evaluate.evaluate, train.merge, export.export, plan.plan, pack.pack, bench.bench, tune.tune,
    doctor.doctor,
):  # fmt: skip
    app.command("eval" if verb is evaluate.evaluate else None)(command(verb))
app.add_typer(cache.app, name="cache")
app.add_typer(models.app, name="models")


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
    except RankError:
        sys.exit(1)
    except outsize.OutsizeError as error:
        if isinstance(error, RewardError) and error.__cause__:
            notice("".join(traceback.format_exception(error.__cause__)).rstrip())
        notice(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        notice(f"Error: {error.strerror or error}{place}")
        sys.exit(1)
