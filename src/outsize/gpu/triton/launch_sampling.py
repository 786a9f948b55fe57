"""Starts the kernels that work on a row of logits.

Their scratch comes from PyTorch's allocator, which keeps streams apart and works within a graph.
A row takes up to 1 KiB for `log_softmax` and 36 KiB for `sample`, with 262,144 tokens.
"""

import struct
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize.gpu.triton import sampling, softmax
from outsize.gpu.triton.launch import ForwardTritonKernels
from outsize.kernels.draws import Draw
from outsize.system.sizes import ceil_div

_PART, _GROUP, _TILE = softmax.PART.value, sampling.GROUP.value, sampling.TILE.value
_RULE = struct.Struct("4Q3d")
_USUAL_COLUMNS = 1 << 18  # All vocabularies up to this size share their code with the checks.


class SamplingTritonKernels(ForwardTritonKernels):
    """Adds log-probabilities and sampling."""

    def log_softmax(self, x: Tensor, out: Tensor) -> None:
        rows, columns = x.shape
        grid = rows, ceil_div(columns, _PART)
        sums = x.new_empty(*grid, 2)
        self.launch(softmax.softmax_sums, grid, x, sums, columns)
        parts = _capacity(columns) // _PART
        self.launch(softmax.log_softmax, grid, x, sums, out, columns, parts=parts)

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        rows, columns = logits.shape
        table, races = bytearray(), 0
        for temperature, seed, choice, position, top_k, top_p, min_p in draws:
            top_k = top_k if top_k < columns else 0
            table += _RULE.pack(seed, choice, position, top_k, temperature, top_p, min_p)
            if temperature and not top_k:
                races = max(races, 1 + (top_p < 1))
        groups, grid = _capacity(columns) // _GROUP, (rows, ceil_div(columns, _TILE * _GROUP))
        scratch, sizes = logits.new_empty(rows, 9 * groups // 4), {"groups": groups, "num_warps": 8}
        rules = self._put(np.frombuffer(table, np.int64))
        self.launch(sampling.find_peaks, grid, logits, scratch, columns, **sizes)
        for turn in range(races):
            self.launch(sampling.race, grid, logits, rules, scratch, columns, turn=turn, **sizes)
        self.launch(
            sampling.sample, [rows], logits, logprobs, rules, scratch, out, columns,
            **sizes, num_stages=1,
        )  # fmt: skip


def _capacity(columns: int) -> int:
    return _USUAL_COLUMNS if columns <= _USUAL_COLUMNS else int(next_power_of_2(columns))
