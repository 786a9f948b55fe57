"""A small problem for each kernel of a recurrent layer."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import DeltaShape, Places, Segments, States
from outsize.system.sizes import ceil_div

# Sizes that fill no strip, and those of real models' heads, which compile to other code.
SHAPES = {"": DeltaShape(1, 2, 12, 36), "aligned": DeltaShape(1, 2, 128, 128)}

_TAPS, _TOKENS = 4, 17
_RUNS = Segments([0, 2, 11, 15, _TOKENS], [0, 0, 9, 9])  # A sequence, and a trunk's two branches.
# Their rows, their first position, and the tokens that the state has taken in and is to have.
# The second takes a token back, and moves the state to other pages.
_STEPS = (slice(0, 11), 0, 0, 7), (slice(11, 15), 10, 7, 9), (slice(15, 17), 14, 9, 16)


def recurrent_cases(
    training: bool, layers: Iterable[tuple[DeltaShape, int]] | None = None
) -> list[Case]:
    """For `layers` of some shapes and numbers of taps, or else for SHAPES."""
    shapes = {label: (shape, _TAPS) for label, shape in SHAPES.items()}
    if layers is not None:
        shapes = {f"{k} x {v}": (DeltaShape(1, 2, k, v), taps) for (_, _, k, v), taps in layers}
    problems: dict[str, Callable[..., Tensor]] = {"delta_inputs": _inputs, "delta_rule": _scan}
    for name in ("convolve", "delta_inputs", "delta_rule") * training:
        problems[f"{name}_gradient"] = partial(_gradient, name)
    return [
        Case(name, label, partial(problem, *sizes))
        for name, problem in problems.items()
        for label, sizes in shapes.items()
    ]


def _records(shape: DeltaShape, given: CaseInputs) -> Tensor:
    values = given.random.standard_normal((_TOKENS, 2, shape.record), np.float32)
    values /= shape.key_dim**0.5
    values[..., -2:] = given.random.random((_TOKENS, 2, 2)) * [-0.5, 1]
    return given.put(values).view(torch.float32).view(_TOKENS, -1)


def _passes(shape: DeltaShape, given: CaseInputs) -> list[tuple[int, slice, States]]:
    """One with no state, and then a sequence's steps. Each has the number of its result."""
    tokens = [(at + n, first) for first, end, _, at in _RUNS.records() for n in range(end - first)]
    positions, starts = np.array(tokens, np.int32).T.copy()
    passes = [(0, slice(None), States(_RUNS, Places.of(positions, starts, None, given.table)))]
    # Large pages and small ones compile to other code.
    for result, page_floats, offset in (
        (1, 2 * max(shape.key_dim * shape.value_dim, 99), 6),
        (2, 500, 7),
    ):
        count = ceil_div(offset + shape.state_floats, page_floats)
        pages = given.normal(2 * count, page_floats).data_ptr()
        for step, (rows, start, taken, firm) in enumerate(_STEPS):
            own = [2 * page + side for page in range(count) for side in (step > 0, step > 1)]
            table = np.array([*own, firm, taken], np.int32)
            positions = np.arange(start, start + rows.stop - rows.start, dtype=np.int32)
            places = Places.of(positions, 0 * positions + len(table), table, given.table)
            segments = Segments([0, len(positions)], [start])
            passes.append((result, rows, States(segments, places, pages, page_floats, offset)))
    return passes


def _inputs(shape: DeltaShape, width: int, kernels: Kernels, given: CaseInputs) -> Tensor:
    inputs = [given.normal(_TOKENS, n) for n in (shape.columns, 2, 2)]
    outs = [given.normal(3, _TOKENS, n) for n in (shape.columns, 2 * shape.record)]
    vectors = [given.normal(n).data_ptr() for n in (shape.columns * width, 2, 2)]
    for result, rows, states in _passes(shape, given):
        buffers = [x[rows] for x in inputs] + [x[result, rows] for x in outs]
        kernels.delta_inputs(buffers, shape, vectors, width, states)
    return _joined(given, outs)


def _scan(shape: DeltaShape, width: int, kernels: Kernels, given: CaseInputs) -> Tensor:
    records, out = _records(shape, given), given.normal(3, _TOKENS, 2 * shape.value_dim)
    for result, rows, states in _passes(shape, given):
        kernels.delta_rule(records[rows], shape, states, out[result, rows])
    return _joined(given, [out])


def _gradient(
    name: str, shape: DeltaShape, width: int, kernels: Kernels, given: CaseInputs
) -> Tensor:
    size, columns = 2 * shape.record, shape.columns
    taps = given.normal(columns, width).data_ptr()
    if name == "convolve":
        buffers = [given.normal(_TOKENS, columns) for _ in range(3)]
        outs = [buffers[2], given.normal(columns, width)]
        kernels.convolve_gradient(buffers, taps, width, _RUNS, outs[1].data_ptr())
    elif name == "delta_inputs":
        buffers = [given.normal(3, n) for n in (columns, 2, 2, size, columns, 2, 2, 2)]
        kernels.delta_inputs_gradient(buffers, shape, taps, taps + 8)
        outs = buffers[4:]
    else:
        buffers = [given.normal(_TOKENS, n) for n in (2 * shape.value_dim, size, columns)]
        kernels.delta_rule_gradient([_records(shape, given), *buffers], shape, _RUNS)
        outs = buffers[1:2]
    return _joined(given, outs)


def _joined(given: CaseInputs, outs: list[Tensor]) -> Tensor:
    given.finish()
    return torch.cat([x.flatten() for x in outs])
