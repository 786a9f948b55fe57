"""Finds the functions and classes that options name in the user's files."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from outsize.errors import InputError, RewardError


class UserCode:
    """The user's modules. Each is loaded once, so a file's rewards and tools share its state."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def find(self, spec: object, option: str, forms: str, kind: Any = Callable) -> Any:
        """What `PLACE:NAME` names, which must be of that `kind`, or `spec` if it is one already."""
        if isinstance(spec, kind):
            return spec
        place, _, name = str(spec).rpartition(":")
        if not (isinstance(spec, str) and place and name):
            raise InputError(f"{option} must be one of {forms}, not {spec!r}.")
        key = str(Path(place).expanduser().resolve()) if _is_file(place) else place
        if key not in self._modules:
            self._modules[key] = _load(place, f"{option} must be {forms}.")
        if not isinstance(found := getattr(self._modules[key], name, None), kind):
            noun = "function" if kind is Callable else "class"
            raise InputError(f"{place} has no {noun} named {name}.")
        return found


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function without **kwargs gets only the arguments that it names."""
    named = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in named.values()):
        return arguments
    return {key: value for key, value in arguments.items() if key in named}


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns what the user's code raises into a RewardError, at which a run saves and stops."""
    try:
        yield
    except InputError as error:
        raise RewardError(f"{subject} failed: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # An exit, even with status 0, must not pass for success.
        is_exit = isinstance(error, SystemExit)
        deed = f"called sys.exit({error})" if is_exit else f"raised {type(error).__name__}"
        raise RewardError(
            f"{subject} {deed}. Mend it, and run the same command to carry on."
        ) from error


def _is_file(place: str) -> bool:
    return place.lower().endswith(".py")


def _load(place: str, advice: str) -> ModuleType:
    """A file may import its neighbours, as when it is run."""
    path, is_file = Path(place).expanduser().absolute(), _is_file(place)
    if is_file and not path.is_file():
        raise InputError(f"There is no file {path}. Check its name.")
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if not is_file:
            return importlib.import_module(place)
        loader = importlib.machinery.SourceFileLoader(f"outsize_rewards_{path.stem}", str(path))
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except SystemExit as error:
        raise RewardError(
            f"{place} called sys.exit({error.code!r}) while it was imported. Put that code under "
            '`if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {place}. {advice}") from None
        raise RewardError(f"{place} cannot be imported. Mend it, and try again.") from error
    return module
