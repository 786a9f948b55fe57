"""`outsize run`, `outsize chat` and `outsize serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outsize.cli.options import Given, Model
from outsize.engine.params import SamplingParams
from outsize.errors import InputError
from outsize.options.loading import GenerationOptions, ParallelOptions
from outsize.options.serving import ServerOptions
from outsize.system.collecting import without_collecting

System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]


def run(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The text, or - to read standard input.")
    ],
    sampling: Given[SamplingParams],
    loading: Given[ParallelOptions],
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    image: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="An image to show before the prompt. It may be repeated."),
    ] = None,
) -> None:
    """Answer one prompt. Only the reply goes to standard output."""
    if raw and (system is not None or image):
        given = "--image" if image else "--system"
        raise InputError(f"{given} needs the chat template, so it cannot go with --raw.")
    with without_collecting():
        from outsize.runtime.options import Options
        from outsize.runtime.parallel.opening import lead_or_follow

    def answer(joined: Options) -> None:
        with without_collecting():  # Only rank 0 needs an engine's libraries.
            from outsize.cli import replies

        replies.answer(model, joined, sampling, system, prompt, raw, image or ())

    lead_or_follow(model, Options.of(loading.parsed), answer)


def chat(
    model: Model,
    sampling: Given[SamplingParams],
    loading: Given[GenerationOptions],
    system: System = None,
) -> None:
    """Talk with a model. /clear starts afresh, Ctrl-C drops a reply, /exit or Ctrl-D leaves.

    /image FILE shows an image with the next message.
    """
    with without_collecting():
        from outsize.cli import replies
        from outsize.runtime.options import Options

    replies.converse(model, Options.of(loading.parsed), sampling, system)


def serve(model: Model, given: Given[ServerOptions]) -> None:
    """Serve a model over the OpenAI and Anthropic APIs, and with --train-dir, Tinker's."""
    from outsize.runtime.options import Options
    from outsize.runtime.parallel.opening import lead_or_follow
    from outsize.server import serving

    options = Options.of(given.parsed)
    lead_or_follow(model, options, lambda joined: serving.serve(model, joined, given.parsed))
