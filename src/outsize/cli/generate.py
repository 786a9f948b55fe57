"""`outsize run`, `chat`, `serve` and `batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outsize.cli.options import Given, Model
from outsize.engine.params import SamplingParams
from outsize.errors import InputError
from outsize.options.loading import GenerationOptions, ParallelOptions
from outsize.options.serving import BatchOptions, ServerOptions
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


def serve(
    given: Given[ServerOptions],
    model: Annotated[
        list[str] | None,
        Argument(metavar="MODEL...", help="Hugging Face ids, folders, GGUF files or adapters."),
    ] = None,
) -> None:
    """Serve models over the OpenAI, Anthropic and Ollama APIs, with a page to chat at."""
    from outsize.runtime.options import Options
    from outsize.runtime.parallel.opening import lead_or_follow
    from outsize.server.lineup import entries_of, lineup

    entries = entries_of(model or (), settings := given.parsed)
    if settings.replicas:
        from outsize.fleet.serving import serve_fleet

        return serve_fleet(model or (), settings)
    first, *others = lineup(entries, settings)

    def lead(joined: Options) -> None:
        from outsize.server import serving

        serving.serve([first._replace(options=joined), *others], settings, entries[0].names[0])

    return lead_or_follow(first.entry.model, first.options, lead)


def batch(
    model: Model,
    data: Annotated[Path, Option(metavar="FILE", help="Requests, in OpenAI's batch format.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where their results go, as JSON Lines.")],
    loading: Given[BatchOptions],
) -> None:
    """Answer a file of requests in the largest passes that fit. Run it again to resume."""
    from outsize.runtime.options import Options
    from outsize.runtime.parallel.opening import lead_or_follow

    def lead(joined: Options) -> None:
        from outsize.batching.job import run_batch

        run_batch(model, joined, data.expanduser(), out.expanduser())

    lead_or_follow(model, Options.of(loading.parsed), lead)
