"""A small, awkward problem for each kernel of a recurrent layer."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import DeltaShape, Places, Segments, States

_SHAPE, _TAPS, _TOKENS = DeltaShape(1, 2, 12, 20), 4, 13
_COLUMNS = _SHAPE.columns
_PAGE_FLOATS, _PAGES = 500, 4
_RUNS = Segments([0, 2, 7, 11, _TOKENS], [0, 0, 5, 5])  # A sequence, and a trunk with two branches.


def recurrent_cases(training: bool) -> list[Case]:
    names = "convolve", "delta_inputs", "delta_rule"
    gradients = [Case(f"{name}_gradient", "", partial(_gradient, name)) for name in names]
    return [Case(name, "", partial(_forward, name)) for name in names] + gradients * training


def _records(given: CaseInputs) -> Tensor:
    values = given.random.standard_normal((_TOKENS, 2, _SHAPE.record), np.float32) / 4
    values[..., -2:] = np.abs(values[..., -2:]) * [-1, 1]
    return given.put(values).view(torch.float32).view(_TOKENS, -1)


def _forward(name: str, kernels: Kernels, given: CaseInputs) -> Tensor:
    if name == "delta_inputs":
        buffers = [given.normal(3, n) for n in (_COLUMNS, 2, 2, 2 * _SHAPE.record)]
        kernels.delta_inputs(buffers, _SHAPE, *(given.normal(2).data_ptr() for _ in range(2)))
        return buffers[3]
    convolves, taps = name == "convolve", given.normal(_COLUMNS, _TAPS).data_ptr()
    x = given.normal(_TOKENS, _COLUMNS) if convolves else _records(given)
    out = given.normal(2, _TOKENS, _COLUMNS if convolves else 40)

    def run(rows: slice, states: States, out: Tensor) -> None:
        if convolves:
            kernels.convolve(x[rows], taps, _TAPS, states, out[rows])
        else:
            kernels.delta_rule(x[rows], _SHAPE, states, out[rows])

    tokens = [(at + n, first) for first, end, _, at in _RUNS.records() for n in range(end - first)]
    positions, starts = np.array(tokens, np.int32).T.copy()
    run(slice(None), States(_RUNS, Places.of(positions, starts, None, given.table)), out[0])
    pages = given.normal(2 * _PAGES, _PAGE_FLOATS).data_ptr()
    # The second step takes a token back, and moves the state to other pages.
    steps = (
        (slice(0, 7), 0, 0, 4, 0, 0),
        (slice(7, 11), 6, 4, 5, 0, 1),
        (slice(11, 13), 10, 5, 12, 1, 1),
    )
    for rows, start, taken, firm, source, target in steps:
        own = [2 * page + side for page in range(_PAGES) for side in (target, source)]
        table = np.array([*own, firm, taken], np.int32)
        positions = np.arange(start, start + rows.stop - rows.start, dtype=np.int32)
        places = Places.of(positions, 0 * positions + len(table), table, given.table)
        segments = Segments([0, len(positions)], [start])
        run(rows, States(segments, places, pages, _PAGE_FLOATS, 7), out[1])
    return out


def _gradient(name: str, kernels: Kernels, given: CaseInputs) -> Tensor:
    size, taps = 2 * _SHAPE.record, given.normal(_COLUMNS, _TAPS).data_ptr()
    if name == "convolve":
        buffers = [given.normal(_TOKENS, _COLUMNS) for _ in range(3)]
        outs = [buffers[2], given.normal(_COLUMNS, _TAPS)]
        kernels.convolve_gradient(buffers, taps, _TAPS, _RUNS, outs[1].data_ptr())
    elif name == "delta_inputs":
        buffers = [given.normal(3, n) for n in (_COLUMNS, 2, 2, size, _COLUMNS, 2, 2, 2)]
        kernels.delta_inputs_gradient(buffers, _SHAPE, taps, taps + 8)
        outs = buffers[4:]
    else:
        buffers = [_records(given), given.normal(_TOKENS, 40), given.normal(_TOKENS, size)]
        kernels.delta_rule_gradient(buffers, _SHAPE, _RUNS)
        outs = buffers[2:]
    given.finish()
    return torch.cat([x.flatten() for x in outs])
