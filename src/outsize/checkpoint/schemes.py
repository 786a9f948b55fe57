"""The ways in which a safetensors checkpoint quantises a matrix, and the matrices that each has."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from outsize.checkpoint.multimodal import text_name
from outsize.formats import layouts
from outsize.formats.layouts import Format
from outsize.formats.scaled import integer_format

WHOLE = 1 << 30  # As a side of a block: all of the rows, or all of the columns.
Packing = Literal["bytes", "rows", "awq", "gptq", "gptq_v2"]


class Scheme(NamedTuple):
    """How one matrix is quantised."""

    kind: Literal["fp8", "int", "nvfp4", "mxfp4"]
    bits: int
    block: tuple[int, int]  # The rows and columns that share a scale.
    symmetric: bool = True
    # Of integers: a signed byte for each, words along each row, or a tool's transposed words.
    packing: Packing = "bytes"

    @property
    def transposed(self) -> bool:
        return self.packing not in ("bytes", "rows")

    def format(self, scales: torch.dtype) -> Format | None:
        """The one that holds it, given the type of its scales."""
        if self.kind == "int":
            return integer_format(self.bits, self.symmetric, self.block[1], scales)
        if self.kind == "fp8":
            return layouts.FP8_G32 if self.block[1] % layouts.FP8.group_columns else layouts.FP8
        return layouts.NVFP4_SCALED if self.kind == "nvfp4" else layouts.MXFP4


class Modules:
    """The modules that a config lists: by class, by whole words of their names, by such words with
    wildcards, or by a regular expression after `re:`."""

    def __init__(self, entries: Iterable[str] | None) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries or ():
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry[3:]))
            elif "*" in entry:
                pattern = ".*".join(map(re.escape, text_name(entry).split("*")))
                self._patterns.append(re.compile(rf"(.*\.)?{pattern}(\.|$)"))
            else:
                self._names.add(text_name(entry))

    def include(self, module: str, kind: str) -> bool:
        """`kind` is its class."""
        words = module.split(".")
        spans = (".".join(words[a:b]) for b in range(len(words) + 1) for a in range(b))
        if kind in self._names or not self._names.isdisjoint(spans):
            return True
        # A multimodal checkpoint's patterns are for its own names.
        names = module, f"language_model.{module}", module.replace(".", ".language_model.", 1)
        return any(pattern.match(name) for pattern in self._patterns for name in names)
