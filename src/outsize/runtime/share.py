"""What a process holds of a model: all of it, unless ranks divide it."""

from typing import Any

from outsize.memory.weight import Weight
from outsize.models.model import Model
from outsize.ranks.group import ALONE, Ranks
from outsize.runtime.runner import Runner


class Share:
    replays = True

    def __init__(self, mode: str = "", ranks: Ranks = ALONE) -> None:
        self.ranks, self.name = ranks, mode and f", {mode} {ranks.rank} of {ranks.size}"
        self.wholes: dict[Weight, Weight] = {}  # For the parts of weights in the last `cut`.

    @property
    def has_whole_pages(self) -> bool:
        """Only then can keys and values go to the drive."""
        return self.ranks.size == 1

    def cut(self, model: Model) -> Model:
        return model

    def buffer_bytes(self, model: Model, tokens: int) -> int:
        """What it needs beside the Store, for steps of so many tokens."""
        return 0

    def runner(self, *arguments: Any) -> Runner:
        return Runner(*arguments)

    def save(self) -> None:
        """Whatever it has learnt for the next run."""
