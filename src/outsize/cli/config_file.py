"""`--config`: reads a file of options, as the defaults of a command's parameters."""

import json
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from outsize.errors import InputError, brief
from outsize.system.files import decode_text, json_fault
from outsize.system.sizes import MIB, format_size

MAX_BYTES = MIB
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "off", "0"], False)
Entries = list[tuple[str, Any]]  # Not a dict, which would hide a key that comes twice.


def use_config(context: typer.Context, paths: list[Path] | None) -> None:
    """Of several files, a later one wins."""
    defaults: dict[str, Any] = {}
    for path in paths or ():
        entries = _read(path.expanduser())
        try:
            defaults |= _defaults(context, entries)
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None
    context.default_map = {name: value for name, value in defaults.items() if value is not None}


def _read(path: Path) -> Entries:
    if not (parse := _PARSERS.get(path.suffix.lower())):
        raise InputError(f"--config takes a .yaml, .toml or .json file, not {path}.")
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {format_size(MAX_BYTES)}.")
    try:
        entries = parse(decode_text(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply. Options are at its top level.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {brief(error)}. Mend it.") from error
    if entries is None:
        raise InputError(f"{path} must map the names of options to values, like batch_size to 8.")
    return entries


def _parse_json(text: str) -> Entries | None:
    objects: list[Entries] = []

    def note(entries: Entries) -> dict[str, Any]:
        objects.append(entries)
        return dict(entries)

    try:
        content = json.loads(text, object_pairs_hook=note)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({json_fault(error)})") from error
    return objects[-1] if isinstance(content, dict) else None


def _parse_toml(text: str) -> Entries:
    import tomllib

    return list(tomllib.loads(text).items())


def _parse_yaml(text: str) -> Entries | None:
    """An option's value stays as it was typed. YAML would make `off` false, and `010` eight."""
    import yaml

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [value(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        return yaml.SafeLoader("").construct_document(node)

    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError("it has an alias (*), which is not read. Put such a text in quotes")
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            return [] if root is None else None
        return [(str(value(key)), value(node)) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML ({error.problem})") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


_PARSERS: dict[str, Callable[[str], Entries | None]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": _parse_toml,
    ".json": _parse_json,
}


def _defaults(context: typer.Context, entries: Entries) -> dict[str, Any]:
    """By the name of each parameter."""
    known: dict[str, Any] = {
        _key(spelling): parameter
        for parameter in context.command.params
        for spelling in (parameter.name or "", *parameter.opts, *parameter.secondary_opts)
        if parameter.name != "config"
    }
    defaults = {}
    for written, value in entries:
        if not (parameter := known.get(key := _key(written))):
            near = get_close_matches(key, known, 1)
            advice = f"Did you mean {near[0]}?" if near else "--help lists them."
            raise InputError(f"{context.command_path} has no option {written[:60]!r}. {advice}")
        if parameter.name in defaults:
            raise InputError(f"{key} is given twice. Keep one.")
        defaults[parameter.name] = _as_typed(parameter, key, value)
    return defaults


def _as_typed(parameter: Any, key: str, value: Any) -> Any:
    """The value as the command line would give it, to be checked alike. None leaves it unset."""
    if value in (None, "", []):
        return None
    if isinstance(value, dict) and "=" in (parameter.metavar or ""):
        value = [f"{name}={each}" for name, each in value.items()]
    words = [_word(parameter, key, x) for x in (value if isinstance(value, list) else [value])]
    if parameter.multiple or parameter.nargs == -1:
        return words
    if len(words) > 1:
        raise InputError(f"{key} takes one value, not a list.")
    if not getattr(parameter, "is_flag", False):
        return words[0]
    if (is_on := _TRUTHS.get(words[0].lower())) is None:
        raise InputError(f"{key} must be true or false, not {words[0][:60]!r}.")
    if not parameter.secondary_opts:
        return is_on or None
    return is_on != (key in map(_key, parameter.secondary_opts))


def _word(parameter: Any, key: str, value: Any) -> str:
    if isinstance(value, dict) and parameter.metavar == "JSON":
        return json.dumps(value, default=str, skipkeys=True)
    if value is None or isinstance(value, dict | list):
        raise InputError(f"{key} takes a text or a number, not {repr(value)[:60]}.")
    return str(value)


def _key(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()
