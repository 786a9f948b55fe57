"""How an option is declared: as a dataclass's field, with its default, kind and help.

The command line's flags, the keywords of `LLM`, `train` and `rl`, their `help()`, and a run's
record are all read off such fields.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from outsize.errors import InputError
from outsize.options.kinds import Kind

_Given = TypeVar("_Given")
_Value = TypeVar("_Value")
_Group = TypeVar("_Group", bound="OptionGroup")
_Self = TypeVar("_Self")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_Fields = ParamSpec("_Fields")


class Parsed(Generic[_Given, _Value]):
    """The annotation of an option that is given as one type and read as another, like a size.

    It has no instances. Type checkers take it for a descriptor, and so see both types.
    """

    if TYPE_CHECKING:

        def __set__(self, group: object, value: _Given) -> None: ...
        def __get__(self, group: object, owner: object) -> _Value: ...


class Default(NamedTuple):
    """A default that help shows in words. With no `value`, the code that reads it decides."""

    words: str
    value: Any = None  # It may be a function of the group's other options.


@dataclass(frozen=True)
class Option:
    """The declaration of one option."""

    default: Default
    kind: Kind
    help: str
    advice: str = ""  # Follows the complaint about a bad value.
    python_only: bool = False
    agreed: bool = False  # Whether all ranks must be given the same.
    envvar: str | None = None
    flag: str | None = None  # If it is not the name's, as where each use gives one of several.

    @property
    def has_flag(self) -> bool:
        return bool(self.help) and not self.python_only

    @property
    def description(self) -> str:
        return self.help + f" [default: {self.default.words}]" * bool(self.default.words)

    def parse(self, value: Any, name: str) -> Any:
        if value is None and self.initial is None:
            return None
        try:
            return self.kind.parse(value, name)
        except InputError as error:
            raise InputError(f"{error} {self.advice}".rstrip()) from None

    @property
    def initial(self) -> Any:
        """The default that signatures show."""
        return None if callable(self.default.value) else self.default.value


def option(default: Any, kind: Kind, help: str = "", **details: Any) -> Any:
    """A field that is an option. `details` are those of `Option`."""
    if not isinstance(default, Default):
        words = f"{default:g}" if isinstance(default, float) else str(default)
        default = Default("" if default is None or default is False else words, default)
    return _field(Option(default, kind, help, **details))


def variant(group: type["OptionGroup"], name: str, **changes: Any) -> Any:
    """A field for an option of another group, with some of its declaration changed."""
    return _field(replace(declared(group)[name], **changes))


def _field(declaration: Option) -> Any:
    return field(default=declaration.initial, metadata={Option: declaration})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(group: Any) -> dict[str, Option]:
    return {each.name: each.metadata[Option] for each in fields(group) if each.metadata}


@dataclass_transform(kw_only_default=True)
class OptionGroup:
    """The base of a dataclass of options. Making one checks them, and works out their defaults."""

    def __init_subclass__(cls, **arguments: bool) -> None:
        # Type checkers are not told of `frozen`, with which mypy misreads an inherited `Parsed`.
        # Each method that is generated holds up `outsize --help`.
        usual = {"kw_only": True, "frozen": True, "eq": False, "repr": False}
        dataclass(**usual | arguments)(cls)

    def __post_init__(self) -> None:
        options = declared(self)
        for name, each in options.items():
            label = self._label(name) if each.has_flag else name
            vars(self)[name] = each.parse(getattr(self, name), label)
        self._check()
        derived = {
            name: each.default.value(self)
            for name, each in options.items()
            if callable(each.default.value) and getattr(self, name) is None
        }
        vars(self).update(derived)

    def _check(self) -> None:
        """Refuses options that do not go together. Each override calls its `super()`."""

    def _label(self, name: str) -> str:
        """An option's name in an error."""
        return flag(name)


def shared(group: Any, other: OptionGroup) -> dict[str, Any]:
    """What `other` holds of a group's fields."""
    return {f.name: getattr(other, f.name) for f in fields(group) if hasattr(other, f.name)}


def part(group: type[_Group], whole: OptionGroup) -> _Group:
    return group(**shared(group, whole))


def agreed(options: OptionGroup) -> dict[str, Any]:
    """The values that all ranks must have alike, by flag."""
    every = declared(options)
    return {flag(name): getattr(options, name) for name, each in every.items() if each.agreed}


def function_of(
    group: Callable[_Fields, _Group],
) -> Callable[[Callable[[_Group], _Value]], Callable[_Fields, _Value]]:
    """Turns a function of a group into one of its fields, for type checkers and `help()` too."""
    return functools.partial(_spread, group)


def method_of(
    group: Callable[_Fields, _Group],
) -> Callable[[Callable[[_Self, _Group], _Value]], Callable[Concatenate[_Self, _Fields], _Value]]:
    """The same for a method."""
    return functools.partial(_spread, group)


def _spread(group: Any, function: Any) -> Any:
    own = inspect.signature(function)
    *parameters, _ = own.parameters.values()
    bound = len(parameters)

    @functools.wraps(function)
    def spread(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments[:bound], group(*arguments[bound:], **keywords))

    for each in inspect.signature(group).parameters.values():
        is_parsed = get_origin(each.annotation) is Parsed
        given = get_args(each.annotation)[0] if is_parsed else each.annotation
        parameters.append(each.replace(annotation=given))
    lines = [f"    {name}: {each.description}" for name, each in declared(group).items()]
    spread.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *lines])
    return with_signature(spread, own.replace(parameters=parameters))


def with_signature(function: _Callable, signature: inspect.Signature) -> _Callable:
    """Has `inspect`, and so Typer and `help()`, see a wrapper's real parameters."""
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {
        name: each.annotation
        for name, each in signature.parameters.items()
        if each.annotation is not each.empty
    }
    return function
