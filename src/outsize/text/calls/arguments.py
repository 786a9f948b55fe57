"""What every syntax of arguments has, and the commonest: a JSON object."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from outsize.text.calls.schemas import ParameterSchema, Schema
from outsize.text.grammar import json_rule

_BITS = 64  # In the parameter of a rule of `llguidance`.


class ReadResult(NamedTuple):
    """What a reader made of some more text."""

    json: str  # More of the arguments.
    rest: str  # What was not taken.
    ended: bool


class ArgumentReader(Protocol):
    """A translator of one call's arguments into JSON, as they come."""

    def read(self, text: str, last: bool) -> ReadResult: ...


@dataclass(frozen=True)
class ArgumentSyntax:
    """How a template writes a call's arguments: as a JSON object, but for subclasses."""

    @property
    def literals(self) -> tuple[str, ...]:
        """The text that it puts around them."""
        return ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def shared_rules(self) -> list[str]:
        """Lark rules that define `any_arguments`."""
        return [f"any_arguments: {json_rule({'type': 'object'})}"]

    def rules(self, name: str, schema: Schema) -> list[str]:
        """Lark rules that define `name`, for arguments that follow the schema."""
        return [f"{name}: {json_rule(schema)}"]

    def reader(self, schema: Schema | None, enforced: bool) -> ArgumentReader:
        return ObjectScanner()


class ObjectScanner:
    """The reader of a JSON object, which only has to find its end."""

    def __init__(self) -> None:
        self._depth, self._quoted, self._escaped = 0, False, False

    def read(self, text: str, last: bool) -> ReadResult:
        text = text if self._depth else text.lstrip()
        for end, letter in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._escaped, self._quoted = letter == "\\", letter != '"'
            else:
                self._quoted = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    return ReadResult(text[:end], text[end:], True)
        return ReadResult(text, "", False)


def in_any_order(
    name: str, parameters: ParameterSchema, rule_of: Callable[[str], str], separator: str = ""
) -> list[str]:
    """Rules for arguments that are written one by one: each at most once, and the required ones.

    A rule's parameter has a bit for each that has been written, so many go in several groups.
    """
    required = parameters.required
    keys = sorted(parameters.names, key=lambda key: key not in required)
    groups, rules = range(0, len(keys), _BITS), [f"{name}: {f'{name}_0::0x0' * bool(keys)}"]
    for first in groups:
        own, group = f"{name}_{first}", keys[first : first + _BITS]
        count = sum(key in required for key in group)
        done = f" %if is_ones([0:{count}])" * bool(count)
        is_last, following = first == groups[-1], f"{name}_{first + _BITS}"
        rules += [f"{own}_{bit}: {rule_of(key)}" for bit, key in enumerate(group)]
        each = [
            f"{own}_{bit} {own}_more::set_bit({bit}) %if bit_clear({bit})"
            for bit in range(len(group))
        ]
        end = '""' if is_last else f"{following}::0x0"
        rules.append(f"{own}::_ : {' | '.join([end + done, *each])}")
        unfinished = any(key in required for key in keys[first + _BITS :])
        stop = [f'""{done}'] * (not unfinished)
        rules.append(f"{own}_more::_ : {' | '.join([*stop, f'{separator} {own}::_'])}")
    return rules


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
