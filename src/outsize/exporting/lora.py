"""An adapter as a GGUF LoRA: two factors for each of a file's tensors that it changes."""

import math
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.gguf.file import TYPE_NUMBERS, row_bytes
from outsize.errors import InputError
from outsize.exporting.layout import Layout, Placement, Tensor
from outsize.exporting.tensor_types import fitting, rounded
from outsize.exporting.writer import Chunks, Entry
from outsize.formats.layouts import Format

# Each module may have a scale of its own, so that is in its B. With no alpha, llama.cpp adds none.
KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}
# llama.cpp multiplies by these tensors directly, and passes over their factors without a word.
_IGNORED = {
    **dict.fromkeys(["deepseek2", "deepseek32", "glm-dsa"], r"attn_(q|kv_a)|^output"),
    **dict.fromkeys(["glm5-next", "kimi-linear"], r"attn_|ssm_|^output"),
    "deepseek4": r"^output",
    "gemma4": r"per_layer_model_proj",
    "nemotron_h_moe": r"ffn_latent",
}


def is_ignored(architecture: str, tensor: str) -> bool:
    return architecture in _IGNORED and bool(re.search(_IGNORED[architecture], tensor))


def needs_merging(reason: str) -> InputError:
    return InputError(f"A GGUF LoRA cannot hold this adapter: {reason}. Add --merge.")


def lora_entries(layout: Layout, adapter: AdapterFolder, format: Format) -> list[Entry]:
    entries = []
    for name, tensor in layout.items():
        if tensor.adapted:
            factors = _Factors(name, tensor, adapter)
            entries += [factors.entry(kind, format) for kind in "ab"]
    return entries


class _Factors:
    """Those of one tensor. Experts have a pair each.

    A matrix that is several weights fused has all their ranks side by side: their As end to end,
    and their Bs along a diagonal.
    """

    def __init__(self, name: str, tensor: Tensor, adapter: AdapterFolder) -> None:
        self._name, self._adapter = name, adapter
        *self._experts, self._rows, self._columns = tensor.shape
        self._matrices: dict[int, list[Placement]] = {}
        for each in tensor.placements:
            if adapter.rank_of(each.weight.name):
                self._matrices.setdefault(each.first // self._rows, []).append(each)
        self._rank = max(
            sum(adapter.rank_of(each.weight.name) for each in placements)
            for placements in self._matrices.values()
        )

    def entry(self, kind: str, format: Format) -> Entry:
        matrix = (self._rank, self._columns) if kind == "a" else (self._rows, self._rank)
        shape, format = (*self._experts, *matrix), fitting(format, matrix)
        size = math.prod(shape[:-1]) * row_bytes(format, shape[-1])
        chunks = partial(self._chunks, kind, matrix, format)
        return Entry(f"{self._name}.lora_{kind}", shape, TYPE_NUMBERS[format], size, chunks)

    def _chunks(self, kind: str, shape: tuple[int, int], format: Format) -> Chunks:
        for number, placements in self._matrices.items():
            factor = np.zeros(shape, np.float32)
            for ranks, placement, down, up in self._updates(placements):
                if kind == "a":
                    factor[ranks] = (
                        down if placement.columns is None else down[:, placement.columns]
                    )
                else:
                    order = np.arange(len(up)) if placement.order is None else placement.order
                    factor[placement.first % self._rows + order[order >= 0], ranks] = up[order >= 0]
            data = rounded(factor, format, f"The adapter for {self._name}")
            yield number * data.nbytes, data

    def _updates(
        self, placements: list[Placement]
    ) -> Iterator[tuple[slice, Placement, np.ndarray, np.ndarray]]:
        """For each weight: which of the ranks are its own, and its A and its scaled B."""
        start = 0
        for placement in placements:
            update = self._adapter.update_of(placement.weight.name)
            assert update
            ranks = slice(start, start := start + len(update.down))
            yield ranks, placement, update.down, update.up * np.float32(update.scale)
