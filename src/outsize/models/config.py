"""Checked access to a model's `config.json`, with the defaults that `transformers` gives it."""

import math
from collections.abc import Mapping
from typing import Any

from outsize.errors import ModelError

MAX_DIMENSION = 1 << 24


class Config:
    """A model's `config.json`, or a part of it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 1 <= value <= limit:
            raise invalid(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise invalid(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, default))


def invalid(problem: str) -> ModelError:
    return ModelError(f"Cannot run the model's config.json: {problem}.")
