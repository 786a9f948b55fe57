"""What can be told about a family that does not run here, from its config alone."""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any

from outsize.errors import ModelError
from outsize.models.settings import ALSO_KNOWN, bearing

_Values = Mapping[str, Any]
_KINDS_OF_LAYER = "layer_types", "layers_block_type"
_MOST_NAMED = 12


def unknown_family(stored: _Values, families: Collection[str]) -> ModelError:
    """It names the nearest of the `families`, and what the config has beyond that one's."""
    text = stored["text_config"] if isinstance(stored.get("text_config"), dict) else stored
    kind, defaults = stored.get("model_type"), {name: _defaults(name) for name in families}
    common = _defaults("").keys() | ALSO_KNOWN
    own = bearing(text) - common
    lines = [f"The model type {kind!r} is not supported."]

    def likeness(family: str) -> float:
        """Mostly the share of the config's settings that it has. Like names break near ties."""
        known = bearing(dict.fromkeys(defaults[family], True)) - common
        same_name = SequenceMatcher(None, family, str(text.get("model_type", kind))[:99]).ratio()
        share = (2 * len(own & known) / len(own) + len(own & known) / len(known)) / 3
        return (family == text.get("model_type")) + share + same_name / 20

    if any(own & values.keys() for values in defaults.values()):
        nearest = max(families, key=likeness)
        lines.append(f"The nearest family is {nearest}.")
        extra = own - defaults[nearest].keys()
        new = extra.difference(*defaults.values())
        known_layers = set[str]().union(*map(_layer_types, defaults.values()))
        found = {
            "Layer types that no family has": _layer_types(text) - known_layers,
            "Settings that no family has": new,
            "Settings that only other families have": extra - new,
        }
        lines += [f"{what}: {_listed(names)}." for what, names in found.items() if names]
        if not any(found.values()):
            lines.append("Its config has nothing more, but its code may still differ.")
    return ModelError(" ".join([*lines, f"The families are: {', '.join(families)}."]))


def _defaults(family: str) -> _Values:
    """Without a family, those that every config has."""
    from transformers import AutoConfig, PreTrainedConfig

    return dict((AutoConfig.for_model(family) if family else PreTrainedConfig()).to_dict())


def _layer_types(values: _Values) -> set[str]:
    lists = (x for name, x in values.items() if name.endswith(_KINDS_OF_LAYER))
    return {str(kind) for each in lists if isinstance(each, list) for kind in each}


def _listed(names: Collection[str]) -> str:
    first = ", ".join(name[:60] for name in sorted(names)[:_MOST_NAMED])
    return first if len(names) <= _MOST_NAMED else f"{first} and {len(names) - _MOST_NAMED} more"
