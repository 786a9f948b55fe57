"""The public surface, as JSON: each command's flags, and the signatures of `outsize.__all__`.

`python tests/support/surface.py > tests/fixtures/surface-VERSION.json` records a release's.
"""

import dataclasses
import inspect
import json
import re

import typer

import outsize
from outsize.cli.app import app


def surface():
    """Each entry is one thing that a user may rely on."""
    found = dict(_commands("outsize", typer.main.get_command(app)))
    for name in outsize.__all__:
        found |= dict(_python(name, getattr(outsize, name)))
    return found


def _commands(path, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield path, {"arguments": [[each.metavar, each.required, each.nargs] for each in arguments]}
    for option in (each for each in command.params if each not in arguments):
        facts = {
            "takes": "nothing" if option.is_flag else "several" if option.multiple else "one",
            "required": option.required,
            "default": _default(option),
            "opposite": option.secondary_opts,
            "environment": option.envvar,
        }
        for flag in option.opts:
            yield f"{path} {flag}", {name: fact for name, fact in facts.items() if fact}
        if re.fullmatch(r"\w+(\|\w+)+", option.metavar or ""):
            yield from ((f"{path} {option.opts[0]} {x}", {}) for x in option.metavar.split("|"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", inner)


def _default(option):
    """As --help shows it, whether Typer applies it or the library does."""
    if option.default is True:
        return option.opts[0].removeprefix("--")
    stated = re.search(r"\[default: (.*)\]$", option.help or "")
    return str(option.default) if option.default else stated and stated[1]


def _python(path, thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        yield path, {"bases": [base.__name__ for base in thing.__mro__[1:]]}
        return
    yield path, {}
    for place, each in enumerate(inspect.signature(thing).parameters.values()):
        facts = {"kind": each.kind.description, "required": each.default is each.empty}
        facts |= {} if facts["required"] else {"default": repr(each.default)}
        yield (
            f"{path}({each.name})",
            facts | ({} if each.kind is each.KEYWORD_ONLY else {"place": place}),
        )
    if dataclasses.is_dataclass(thing):
        yield from ((f"{path}.{field.name}", {}) for field in dataclasses.fields(thing))
    own = [x for x in getattr(thing, "__mro__", ()) if x.__module__.startswith("outsize.")]
    for name, member in {k: x for base in reversed(own) for k, x in vars(base).items()}.items():
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            inner = f"{path}.{name}"
            yield from _python(inner, member) if inspect.isfunction(member) else [(inner, {})]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
