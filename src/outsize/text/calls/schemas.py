"""What a tool's JSON Schema says of one argument, through references and combinations."""

from collections.abc import Iterator, Mapping
from itertools import count, islice, product
from typing import Any

Schema = Mapping[str, Any]

_MOST_STEPS = 256  # References may be circular, and combinations multiply.
_NOTES = {"description", "title", "default", "examples", "deprecated", "$comment", "nullable"}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_TYPE_SIGNS = {
    "object": ("properties",),
    "array": ("items", "prefixItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
}


class ParameterSchema:
    """The schema of a tool's arguments."""

    def __init__(self, root: Schema | None) -> None:
        self._root = root or {}
        self._shapes = self._alternatives(self._root, count())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(key for s in self._shapes for key in _mapping(s, "properties")))

    @property
    def required(self) -> set[str]:
        """The required arguments. Where there are several shapes, those that all require."""
        each = [{k for k in _list(s, "required") if isinstance(k, str)} for s in self._shapes]
        return set.intersection(*each) if each else set()

    def schema(self, key: str) -> Schema:
        """One argument's schema, with the definitions that it may refer to."""
        properties = (_mapping(shape, "properties") for shape in self._shapes)
        found = [each[key] for each in properties if key in each]
        found = found or [_mapping(self._root, "additionalProperties")]
        own = found[0] if len(found) == 1 else {"anyOf": found}
        shared = {name: self._root[name] for name in ("$defs", "definitions") if name in self._root}
        return shared | (own if isinstance(own, dict) else {})

    def alternatives(self, key: str) -> list[Schema]:
        """An argument's schema as plain ones, each with at most one type, of which any may hold."""
        return self._alternatives(self.schema(key), count())

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. An integer is a number."""
        return {name for own in self.alternatives(key) for name in _types(own)}

    def _alternatives(self, schema: object, steps: Iterator[int]) -> list[Schema]:
        if not isinstance(schema, Mapping) or next(steps) > _MOST_STEPS:
            return [{}]
        own = {k: v for k, v in schema.items() if k not in _NOTES | {"$defs", "definitions"}}
        parts = [*_list(own, "allOf"), *([self._referred(own["$ref"])] if "$ref" in own else ())]
        factors = [self._alternatives(part, steps) for part in parts]
        for word in "anyOf", "oneOf":
            if options := _list(own, word):
                factors.append([a for each in options for a in self._alternatives(each, steps)])
        if kinds := _list(own, "type"):
            factors.append([{"type": kind} for kind in kinds])
            del own["type"]
        own = {k: v for k, v in own.items() if k not in ("$ref", "allOf", "anyOf", "oneOf")}
        merged = [_merged(own, *each) for each in islice(product(*factors), _MOST_STEPS)]
        return merged + [{"type": "null"}] * (schema.get("nullable") is True)

    def _referred(self, reference: object) -> object:
        target: object = self._root
        for step in str(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
        return target if str(reference).startswith("#") else None


def type_of(value: object) -> str:
    return _JSON_TYPES[type(value)]


def choices(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _list(schema, "enum") or None


def is_any_text(schema: Schema) -> bool:
    return schema in ({"type": "string"}, {})


def _types(schema: Schema) -> set[str]:
    if listed := choices(schema):
        return set(map(type_of, listed))
    kind = "number" if schema.get("type") == "integer" else schema.get("type")
    if kind in _JSON_TYPES.values():
        return {str(kind)}
    for name, words in _TYPE_SIGNS.items():
        if schema.keys() & words:
            return {name}
    return set(_JSON_TYPES.values())


def _merged(*schemas: Schema) -> Schema:
    merged = {key: value for schema in schemas for key, value in schema.items()}
    if "properties" in merged:
        merged["properties"] = {k: v for s in schemas for k, v in _mapping(s, "properties").items()}
    if "required" in merged:
        merged["required"] = [key for schema in schemas for key in _list(schema, "required")]
    return merged


def _mapping(schema: Schema, key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def _list(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
