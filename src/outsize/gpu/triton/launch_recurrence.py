"""Starts the kernels of a recurrent layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor
from triton import next_power_of_2

from outsize.gpu.triton import convolution, delta_gradients, delta_inputs, delta_rule
from outsize.gpu.triton.launch_sampling import SamplingTritonKernels
from outsize.kernels.types import ConvolutionShape, DeltaShape, Segments, States
from outsize.system.sizes import ceil_div

_STRIP = 32  # Four warps' columns. Those of a program share their reads of each key and query.
# Up to this many tokens a run, one program takes a whole head, which saves a launch.
_FEW_TOKENS = 4
_TILE_TOKENS = 8  # A program's in a convolution, unless that looks further back.


class RecurrentTritonKernels(SamplingTritonKernels):
    """Adds the kernels of convolutions and recurrences, and their gradients."""

    def convolve(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        states: States,
    ) -> None:
        tokens = max(_TILE_TOKENS, shape.reach)
        tiles = self._table_for(states.segments, _token_tiles, tokens)
        self.launch(
            convolution.convolve, (len(tiles), ceil_div(shape.columns, convolution.BLOCK.value)),
            *buffers, *vectors, tiles, *self._where(states.segments, states), shape.columns,
            shape.heads, **_taps(shape), tokens=tokens,
        )  # fmt: skip

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        self.launch(
            delta_inputs.delta_inputs, (len(buffers[0]), shape.value_heads), *buffers, *vectors,
            *_settings(shape), **_rule(shape), block=_block(shape), num_warps=1,
        )  # fmt: skip

    def delta_rule(
        self, records: Tensor, shape: DeltaShape, skips: int, states: States, out: Tensor
    ) -> None:
        runs, where = states.segments, self._where(states.segments, states)
        is_short = all(end - first <= _FEW_TOKENS for first, end in pairwise(runs.bounds))
        width = max(_STRIP, next_power_of_2(shape.value_dim) * is_short)
        strips, constants = ceil_div(shape.value_dim, width), _strips(shape, width, states)
        grid = shape.value_heads, len(runs.starts)
        self.launch(
            delta_rule.scan, (strips, *grid), records, out, skips, *where, **constants, errors=False
        )
        if states.pages and strips > 1:
            self.launch(delta_rule.keep_records, grid, records, *where, **_dims(shape))

    def convolve_gradient(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        runs: Segments,
    ) -> None:
        (*others, to_token_taps, to_sums), records = (
            buffers,
            self._table_for(runs, Segments.records),
        )
        self.launch(
            convolution.convolve_gradient, [ceil_div(shape.columns, convolution.COLUMNS.value)],
            *others, to_sums, *vectors, records, len(runs.starts), shape.columns, shape.heads,
            **_taps(shape),
        )  # fmt: skip
        if shape.heads:
            tiles = self._table_for(runs, _token_tiles, 1)
            self.launch(
                convolution.token_taps_gradient, (len(tiles), shape.heads),
                buffers[0], to_sums, to_token_taps, tiles, records, shape.columns // shape.heads,
                shape.width, shape.dilation, num_warps=1,
            )  # fmt: skip

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        self.launch(
            delta_inputs.delta_inputs_gradient, (len(buffers[0]), shape.key_heads), *buffers,
            *vectors, *_settings(shape), **_rule(shape), block=_block(shape), num_warps=1,
        )  # fmt: skip

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, skips: int, runs: Segments
    ) -> None:
        to_skips, buffers = buffers[3], [*buffers[:3], buffers[4]]
        tables = self._table_for(runs, Segments.records), self._table_for(runs, _trunks)
        each_run, each_trunk = (
            (shape.value_heads, n) for n in (len(tables[0]), len(tables[1]) - 1)
        )
        down, across = (ceil_div(dim, _STRIP) for dim in (shape.value_dim, shape.key_dim))
        constants = _strips(shape, _STRIP, None)
        self.launch(
            delta_rule.scan, (down, *each_run), buffers[0], buffers[3], skips,
            *self._where(runs, None), **constants, errors=True,
        )  # fmt: skip
        for strips, is_across in (down, False), (across, True):
            self.launch(
                delta_gradients.scan_back, (strips, *each_trunk), *buffers, *tables,
                **constants, across=is_across,
            )  # fmt: skip
        self.launch(
            delta_gradients.scan_across, (across, *each_run), *buffers, tables[0], **constants
        )
        self.launch(
            delta_gradients.finish_records, each_trunk, *buffers, *tables, skips, to_skips,
            **_rule(shape), block=_block(shape), num_warps=8, num_stages=1,
        )  # fmt: skip

    def _where(self, runs: Segments, states: States | None) -> list[object]:
        records = self._table_for(runs, Segments.records)
        if not (states and states.pages):
            return [records, None, None, None, 0, 1, 0]
        own = states.places
        return [records, own.positions, own.table_starts, own.page_table, *states[2:]]


def _token_tiles(runs: Segments, tokens: int) -> list[tuple[int, int]]:
    return [
        (number, skipped)
        for number, (first, end) in enumerate(pairwise(runs.bounds))
        for skipped in range(0, end - first, tokens)
    ]


def _trunks(runs: Segments) -> list[int]:
    return [number for number, start in enumerate([*runs.starts, 0]) if not start]


def _dims(shape: DeltaShape) -> dict[str, int]:
    return {"key_dim": shape.key_dim, "value_dim": shape.value_dim, "size": shape.record}


def _rule(shape: DeltaShape) -> dict[str, int]:
    return {**_dims(shape), "rule": shape.rule.value}


def _settings(shape: DeltaShape) -> Sequence[float]:
    """Those that no code is compiled for."""
    return *shape[:2], float(shape.lower_bound), float(shape.least), float(shape.most)


def _taps(shape: ConvolutionShape) -> dict[str, Any]:
    sizes = {"width": shape.width, "dilation": shape.dilation, "num_warps": 1, "num_stages": 1}
    return {**sizes, "dynamic": shape.heads > 0, "silu": shape.silu}


def _strips(shape: DeltaShape, width: int, states: States | None) -> dict[str, Any]:
    """The constants of a kernel that holds strips of that `width`."""
    aligned = shape.key_dim % _STRIP == shape.value_dim % width == 0
    if states and states.pages:
        aligned &= states.offset % 2 == states.page_floats % 2 == 0
        aligned &= shape.key_dim * shape.value_dim <= states.page_floats
    sizes = {"width": width, "num_warps": width // 8, "num_stages": 1}
    return {**_rule(shape), **sizes, "aligned": aligned}


def _block(shape: DeltaShape) -> int:
    return int(next_power_of_2(max(shape.key_dim, shape.value_dim, 2)))
