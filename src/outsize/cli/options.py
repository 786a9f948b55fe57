"""Options that several verbs share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.cli.printing import notice
from outsize.ranks.launch import Launch

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face id, a folder, or a GGUF file.")
]
CacheDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Where packed models are kept. [default: $OUTSIZE_CACHE, or ~/.cache/outsize]",
    ),
]
Verb = Callable[..., None]


def option(kind: type, metavar: str, help: str) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=help)]


def repeatable(metavar: str, help: str) -> Any:
    """An option that names several things, so that giving it again adds to them."""
    return option(list[str], metavar, help)


LOADING = {
    "ram": option(
        str,
        "SIZE",
        "Peak memory of the whole process, like 1.5GiB. [default: 85% of what is available]",
    ),
    "disk": option(str, "SIZE", "The most that the cache folder may hold. [default: what is free]"),
    "weights": option(str, "original|q8|q4", "original keeps every bit. [default: original]"),
    "kv_cache": option(str, "f16|f32|q8", "The type of keys and values. [default: f16]"),
    "max_model_len": option(int, "N", "The longest context. [default: the model's, or what fits]"),
    "device": option(
        str,
        "auto|cpu|cuda",
        "Where to compute. auto is the CPU, unless an option for a GPU is given.",
    ),
    "threads": option(int, "N", "Threads to compute on. [default: the physical cores]"),
    "cache_dir": CacheDir,
}
COMPRESSING = {
    "compression": option(
        str, "auto|off", "Shrink bf16 weights that would stream. Same output. [default: auto]"
    )
}
GPU = {
    "vram": option(str, "SIZE", "The most GPU memory to take. [default: 92% of what is free]"),
    "placement": option(str, "gpu", "Training has only this one."),
    "portable_math": Annotated[
        bool | None, Option("--portable-math", help="Slower, IEEE-only arithmetic on a GPU.")
    ],
}
GENERATING = (
    LOADING
    | COMPRESSING
    | GPU
    | {
        "placement": option(
            str, "gpu|hybrid|dynamic", "What the CPU may compute beside a GPU. [default: hybrid]"
        ),
        "speculation": option(
            str, "auto|off", "Guess ahead where it pays. Same output. [default: auto]"
        ),
        "draft": option(
            str, "MODEL", "A small model with the same tokenizer, to make those guesses."
        ),
    }
)
PARALLEL = {
    "parallel": option(
        str, "pipeline|tensor|expert|auto", "Share the model among torchrun's ranks."
    )
}
DATA_PARALLEL = {"parallel": option(str, "data|auto", "Share the rows among torchrun's ranks.")}
SAMPLING = {
    "max_tokens": option(int, "N", "The longest reply. [default: the rest of the context]"),
    "temperature": option(float, "T", "0 takes the likeliest token. [default: the model's, or 0]"),
    "top_k": option(int, "K", "Sample from the K likeliest tokens."),
    "top_p": option(float, "P", "Sample from the likeliest tokens that add up to P."),
    "min_p": option(float, "P", "Sample from tokens at least P times as likely as the best."),
    "repetition_penalty": option(float, "X", "Above 1, discourages tokens already seen."),
    "seed": option(int, "N", "Makes sampling repeatable."),
}


def loading_without(*names: str) -> dict[str, Any]:
    return {name: kind for name, kind in LOADING.items() if name not in names}


def with_options(**groups: dict[str, Any]) -> Callable[[Verb], Verb]:
    """Adds each group's options to a verb, which gets those that were given as one dictionary."""

    def decorate(verb: Verb) -> Verb:
        @functools.wraps(verb)
        def command(**arguments: Any) -> None:
            for group, options in groups.items():
                values = {name: arguments.pop(name) for name in options}
                arguments[group] = {name: v for name, v in values.items() if v is not None}
            verb(**arguments)

        kept = [p for p in inspect.signature(verb).parameters.values() if p.name not in groups]
        return _signed(
            command, kept, {n: kind for group in groups.values() for n, kind in group.items()}
        )

    return decorate


def own_rank(given: dict[str, Any]) -> int:
    return Launch.read().rank if given.get("parallel") else 0


def with_profile(verb: Verb) -> Verb:
    @functools.wraps(verb)
    def command(profile: Path | None, **arguments: Any) -> None:
        if profile is None:
            return verb(**arguments)
        from outsize.measuring.profile import profiling

        if rank := own_rank(arguments):
            profile = profile.with_stem(f"{profile.stem}-rank-{rank}")
        report = (lambda _: None) if rank else notice
        with profiling(profile.expanduser(), arguments.get("threads"), report):
            return verb(**arguments)

    kind = option(Path, "FILE", "Write a trace for Perfetto, and say where the time went.")
    return _signed(command, list(inspect.signature(verb).parameters.values()), {"profile": kind})


def _signed(command: Verb, parameters: list[inspect.Parameter], options: dict[str, Any]) -> Verb:
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in options.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
