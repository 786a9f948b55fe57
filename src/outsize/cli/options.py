"""Turns the declared options into Typer's flags."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

import typer

from outsize.cli.config_file import use_config
from outsize.cli.printing import notice
from outsize.errors import InputError
from outsize.options.declaring import Default, Option, OptionGroup, declared, flag, with_signature
from outsize.options.kinds import FILE
from outsize.options.loading import ResourceOptions
from outsize.ranks.launch import Launch

Verb = Callable[..., None]
_Group = TypeVar("_Group", bound=OptionGroup)


class Given(dict[str, Any], Generic[_Group]):
    """The options of a group that the user gave. `parsed` has them checked, with the defaults."""

    def __init__(self, group: type[_Group], values: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in values.items() if value is not None})
        self.parsed = group(**self)


def _typer_option(name: str, option: Option) -> Any:
    spelled = (option.flag or flag(name)) + f"/{flag('no_' + name)}" * (option.initial is True)
    if get_origin(option.kind.type) is list:
        option = replace(option, help=f"{option.help} Repeatable.")
    return typer.Option(
        spelled, metavar=option.kind.metavar, help=option.description, envvar=option.envvar
    )


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a folder, or a GGUF file.")
]
CacheDir = Annotated[
    Path | None, _typer_option("cache_dir", declared(ResourceOptions)["cache_dir"])
]
Config = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="YAML, TOML or JSON with any of these options. The command line wins. Repeatable.",
        callback=use_config,
        is_eager=True,
    ),
]
_PROFILE = Option(Default(""), FILE, "Write a trace for Perfetto, and say where the time went.")


def command(verb: Verb) -> Verb:
    """A verb as Typer takes it: with `--config`, `--profile`, and flags for each `Given[Group]`."""
    parameters, groups = [], {}
    flags: dict[str, Option] = {}
    for each in signature(verb).parameters.values():
        if get_origin(each.annotation) is Given:
            (group,) = get_args(each.annotation)
            own = {name: option for name, option in declared(group).items() if option.has_flag}
            groups[each.name] = group, own
            flags |= own
        else:
            parameters.append(each)

    @functools.wraps(verb)
    def run(profile: Path | None, config: object, **arguments: Any) -> None:
        with _profiling(profile, arguments) if profile else nullcontext():
            for parameter, (group, names) in groups.items():
                arguments[parameter] = Given(group, {name: arguments.pop(name) for name in names})
            verb(**arguments)

    # Each is None unless it is given, and the group applies the default.
    for name, option in (flags | {"profile": _PROFILE}).items():
        value, typer_option = option.kind.type | None, _typer_option(name, option)
        kind = Annotated[value, typer_option]  # type: ignore[valid-type]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    parameters.append(Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=Config))
    return with_signature(run, Signature(parameters))


def _profiling(path: Path, given: dict[str, Any]) -> AbstractContextManager[None]:
    from outsize.measuring.profile import profiling

    on_ray = [name for name in ("replicas", "workers") if given.get(name)]
    refuse(on_ray, "cannot go with --profile, which sees only this process")
    if rank := own_rank(given):
        path = path.with_stem(f"{path.stem}-rank-{rank}")
    return profiling(path.expanduser(), given.get("threads"), (lambda _: None) if rank else notice)


def own_rank(given: dict[str, Any]) -> int:
    return Launch.read().rank if given.get("parallel") else 0


def refuse(names: Iterable[str], reason: str) -> None:
    """For options that the verb would ignore, given its others."""
    if stray := sorted(names):
        raise InputError(f"{flag(stray[0])} {reason}.")
