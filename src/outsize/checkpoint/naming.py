"""How a family's checkpoints differ from the modules of `transformers`.

Families declare their weights under the modules' names. Either kind of name is read, and a model
is written as its published checkpoints are, since that is the form which every engine loads.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from outsize.checkpoint.multimodal import text_name
from outsize.memory.stack import Stack

Stacks = Mapping[str, Stack]
# Whole words of a checkpoint's name, and those of the module's. `^` and `$` are a name's ends,
# `#` is a number, and `#+1` the one after it.
Pair = tuple[str, str]

_EXPERT = re.compile(r"\.experts\.\d+\.")
_FIRST_EXPERT = ".experts.0."


class _Renaming:
    """Replaces words in names, by one pair after another."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._rules = [self._rule(*pair) for pair in pairs]
        self._renamed = lru_cache(256)(self._rename)

    def __call__(self, name: str) -> str:
        if not self._rules:
            return name
        if not (expert := _EXPERT.search(name)):
            return self._renamed(name)
        # A layer's experts are renamed once, since a model may have 100,000 such tensors.
        first = self._renamed(name.replace(expert[0], _FIRST_EXPERT))
        return first.replace(_FIRST_EXPERT, expert[0])

    def _rename(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name

    @staticmethod
    def _rule(old: str, new: str) -> tuple[re.Pattern[str], Callable[[re.Match[str]], str]]:
        step = ("#+1" in new) - ("#+1" in old)
        old, new = old.replace("#+1", "#"), new.replace("#+1", "#").strip("^$")
        words = old.replace(".", r"\.").replace("#", r"(\d{1,9})")

        def replacement(found: re.Match[str]) -> str:
            return new.replace("#", str(int(found[1]) + step)) if "#" in old else new

        return re.compile(rf"(?<![^.]){words}(?![^.])"), replacement


class Naming:
    """A family's tensors, as its checkpoints hold them.

    `pairs` go both ways, and `also_read` are further spellings, which `save_pretrained` writes.
    `joined` has the words for the equal parts of a vector that checkpoints hold apart.
    `regroup` makes any tensors that hold the weights in other ways than the modules do.
    If it `interleaves_experts`, a gate's rows take turns with its up's in their fused parameter.
    """

    def __init__(
        self,
        pairs: Sequence[Pair] = (),
        also_read: Sequence[Pair] = (),
        joined: Mapping[str, Sequence[str]] | None = None,
        regroup: Callable[[Stacks], Stacks] = lambda stacks: stacks,
        interleaves_experts: bool = False,
    ) -> None:
        self.interleaves_experts = interleaves_experts
        self._to_module = _Renaming([*pairs, *also_read])
        self._to_checkpoint = _Renaming([(new, old) for old, new in reversed(pairs)])
        self._joined, self.regroup = joined or {}, regroup

    def module_name(self, name: str) -> str:
        """What a tensor of either kind is called in the language model alone."""
        return self._to_module(text_name(name))

    def checkpoint_name(self, name: str) -> str:
        return self._to_checkpoint(name)

    def pieces(self, name: str) -> list[str]:
        """The tensors that a checkpoint holds one in, end to end."""
        for word, pieces in self._joined.items():
            if f".{word}." in name:
                return [name.replace(f".{word}.", f".{piece}.") for piece in pieces]
        return [name]

    def first_pieces(self, stacks: Stacks) -> Stacks:
        """Those that may be held in pieces, under the name of the first."""
        names = [name for word in self._joined for name in stacks if f".{word}." in name]
        return {self.pieces(name)[0]: stacks[name] for name in names}

    def following(self, name: str) -> list[str]:
        """The other pieces, if that tensor is the first of several."""
        for first, *rest in self._joined.values():
            if f".{first}." in name:
                return [name.replace(f".{first}.", f".{piece}.") for piece in rest]
        return []
