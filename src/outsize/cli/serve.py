"""`outsize serve`."""

from typing import Annotated, Any

from typer import Option

from outsize.cli.options import GENERATING, PARALLEL, Model, with_options
from outsize.errors import InputError
from outsize.system.sizes import MIB, parse_duration, parse_size


@with_options(loading=GENERATING | PARALLEL)
def serve(
    model: Model,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What clients call it. Repeatable. [default: MODEL]"),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="OUTSIZE_API_KEY", help="Refuse those without it.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let this site's pages call. Repeatable.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH|DIR", help="A PEFT adapter, or a folder of them. Repeatable."),
    ] = None,
    target_tpot: Annotated[
        str, Option(metavar="TIME", help="The longest that prefill may hold up a stream's token.")
    ] = "250ms",
    max_queue: Annotated[
        int, Option(metavar="N", min=1, help="Sequences, running or waiting, before a 429.")
    ] = 256,
    request_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The part of --ram for open requests. [default: 96MiB, or 1/64 of --ram]",
        ),
    ] = None,
    no_request_log: Annotated[
        bool, Option("--no-request-log", help="Leave requests out of the log.")
    ] = False,
    prompt_cache_size: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="Disk for prompts. [default: 20GiB, or a tenth of what is free]"
        ),
    ] = None,
    no_prompt_cache: Annotated[
        bool, Option("--no-prompt-cache", help="Keep prompts off the disk.")
    ] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs."""
    if no_prompt_cache and prompt_cache_size:
        raise InputError("--prompt-cache-size cannot go with --no-prompt-cache. Leave one out.")
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty. Give a key, or leave the option out.")
    seconds = parse_duration(target_tpot, "--target-tpot")
    reserve = None if request_memory is None else parse_size(request_memory, "--request-memory")
    if reserve is not None and reserve < 96 * MIB:
        raise InputError("--request-memory must be 96MiB or more, which the largest body needs.")
    from outsize.runtime.options import Options
    from outsize.runtime.parallel.opening import lead_or_follow
    from outsize.server import serving

    prompt_cache = prompt_cache_size or not no_prompt_cache
    options = Options.parse(**loading, lora=lora or (), prompt_cache=prompt_cache)
    origins = [origin.rstrip("/").lower() for origin in allow_origin or ()]
    name, *aliases = [name for name in served_model_name or () if name] or [model]
    key = api_key and api_key.strip()
    settings = serving.ServerSettings(
        host, port, name, key, origins, seconds, max_queue, aliases, reserve, not no_request_log
    )
    lead_or_follow(model, options, lambda joined: serving.serve(model, joined, settings))
