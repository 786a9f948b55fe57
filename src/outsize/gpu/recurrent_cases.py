"""A small problem for each kernel of a recurrent layer."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
from outsize.kernels.types import ConvolutionShape, DeltaShape, Places, Rule, Segments, States
from outsize.system.sizes import ceil_div

Shape = ConvolutionShape | DeltaShape
# Sizes that fill no strip, and those of real models' heads, which compile to other code.
SHAPES: list[tuple[str, Shape]] = [
    ("", ConvolutionShape(150, 4, silu=True)),
    ("dilated", ConvolutionShape(40, 4, dilation=3)),
    ("dynamic", ConvolutionShape(60, 3, heads=3)),
    ("", DeltaShape(1, 2, 12, 36)),
    ("aligned", DeltaShape(1, 2, 128, 128)),
    ("kimi", DeltaShape(2, 2, 20, 20, Rule.KIMI)),
    ("kimi, bounded and aligned", DeltaShape(1, 1, 32, 32, Rule.KIMI, lower_bound=-5)),
    ("mamba2", DeltaShape(1, 2, 20, 12, Rule.MAMBA2, least=0.3, most=1.5)),
]

_TOKENS = 17
_RUNS = Segments([0, 2, 11, 15, _TOKENS], [0, 0, 9, 9])  # A sequence, and a trunk's two branches.
# Their rows, their first position, and the tokens that the state has taken in and is to have.
# The second takes a token back, and moves the state to other pages.
_STEPS = (slice(0, 11), 0, 0, 7), (slice(11, 15), 10, 7, 9), (slice(15, 17), 14, 9, 16)


def recurrent_cases(training: bool, layers: Iterable[Shape] | None = None) -> list[Case]:
    """For the code that `layers` of some shapes compile to, or else for SHAPES."""
    shapes = SHAPES if layers is None else [(_label(x), x) for x in sorted({*map(_few, layers)})]
    problems: dict[str, Callable[..., Tensor]] = {
        "convolve": _convolve,
        "delta_inputs": _inputs,
        "delta_rule": _scan,
    }
    if training:
        problems["convolve_gradient"] = _convolve_gradient
        problems["delta_inputs_gradient"] = _inputs_gradient
        problems["delta_rule_gradient"] = _scan_gradient
    return [
        Case(name, label, partial(problem, shape))
        for name, problem in problems.items()
        for label, shape in shapes
        if name.startswith("convolve") == isinstance(shape, ConvolutionShape)
    ]


def _few(shape: Shape) -> Shape:
    """The same with few columns or heads."""
    if isinstance(shape, ConvolutionShape):
        return shape._replace(columns=150, heads=3 if shape.heads else 0)
    return shape._replace(key_heads=1, value_heads=2)


def _label(shape: Shape) -> str:
    if isinstance(shape, ConvolutionShape):
        options = [", dynamic"] * bool(shape.heads) + [", silu"] * shape.silu
        return f"{shape.width} taps, {shape.dilation} apart{''.join(options)}"
    return f"{shape.rule.name.lower()}, {shape.key_dim} x {shape.value_dim}"


def _records(shape: DeltaShape, given: CaseInputs) -> Tensor:
    values = given.random.standard_normal((_TOKENS, shape.value_heads, shape.record), np.float32)
    values /= shape.key_dim**0.5
    gates = values[..., 2 * shape.key_dim + shape.value_dim :]
    gates[:] = given.random.random(gates.shape)
    gates[..., 0] *= 0 if shape.rule is Rule.KIMI else -0.5
    return given.put(values).view(torch.float32).view(_TOKENS, -1)


def _passes(shape: Shape, given: CaseInputs) -> list[tuple[int, slice, States]]:
    """One with no state, and then a sequence's steps. Each has the number of its result."""
    tokens = [(at + n, first) for first, end, _, at in _RUNS.records() for n in range(end - first)]
    positions, starts = np.array(tokens, np.int32).T.copy()
    passes = [(0, slice(None), States(_RUNS, Places.of(positions, starts, None, given.table)))]
    # Large pages and small ones compile to other code.
    matrix = shape.key_dim * shape.value_dim if isinstance(shape, DeltaShape) else 0
    for result, page_floats, offset in (1, 2 * max(matrix, 250), 6), (2, 500, 7):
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


def _matrices(given: CaseInputs, *widths: int, rows: int = _TOKENS) -> list[Tensor]:
    return [given.normal(rows, max(width, 1))[:, :width] for width in widths]


def _convolve(shape: ConvolutionShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    inputs = _matrices(given, shape.columns, shape.heads * shape.width)
    out, taps = given.normal(3, _TOKENS, shape.columns), given.vector(shape.columns * shape.width)
    for result, rows, states in _passes(shape, given):
        vectors = taps.address, taps.address * (result != 1)  # One pass has no bias.
        kernels.convolve([*(x[rows] for x in inputs), out[result, rows]], shape, vectors, states)
    return _joined(given, [out])


def _convolve_gradient(shape: ConvolutionShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    widths = shape.columns, shape.heads * shape.width, shape.columns
    inputs, outs = _matrices(given, *widths), _matrices(given, *widths)
    taps, bias, to_taps = given.normal(3, shape.columns * shape.width)
    vectors = [x.data_ptr() for x in (taps, bias, to_taps)]
    kernels.convolve_gradient([*inputs, *outs], shape, vectors, _RUNS)
    return _joined(given, [*outs, to_taps])


def _inputs_and_gates(shape: DeltaShape, given: CaseInputs) -> tuple[list[Tensor], list[int]]:
    heads, decays = shape.value_heads, shape.value_heads * shape.decays
    widths = shape.columns, decays, heads * (shape.rule is not Rule.MAMBA2)
    return _matrices(given, *widths, rows=5), [given.vector(n).address for n in (heads, decays)]


def _inputs(shape: DeltaShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    inputs, gates = _inputs_and_gates(shape, given)
    out = given.normal(len(inputs[0]), shape.value_heads * shape.record)
    kernels.delta_inputs([*inputs, out], shape, gates)
    return _joined(given, [out])


def _inputs_gradient(shape: DeltaShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    (inputs, gates), heads = _inputs_and_gates(shape, given), shape.value_heads
    widths = heads * shape.record, *(x.shape[1] for x in inputs), heads
    gradient, *outs = _matrices(given, *widths, rows=len(inputs[0]))
    kernels.delta_inputs_gradient([*inputs, gradient, *outs], shape, gates)
    return _joined(given, outs)


def _skips(shape: DeltaShape, given: CaseInputs) -> int:
    return given.vector(shape.value_heads).address if shape.rule is Rule.MAMBA2 else 0


def _scan(shape: DeltaShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    records, skips = _records(shape, given), _skips(shape, given)
    out = given.normal(3, _TOKENS, shape.value_heads * shape.value_dim)
    for result, rows, states in _passes(shape, given):
        kernels.delta_rule(records[rows], shape, skips, states, out[result, rows])
    return _joined(given, [out])


def _scan_gradient(shape: DeltaShape, kernels: Kernels, given: CaseInputs) -> Tensor:
    widths = (shape.value_heads * n for n in (shape.value_dim, shape.record, 1, shape.value_dim))
    buffers = [_records(shape, given), *_matrices(given, *widths)]
    kernels.delta_rule_gradient(buffers, shape, _skips(shape, given), _RUNS)
    return _joined(given, buffers[2:4])


def _joined(given: CaseInputs, outs: list[Tensor]) -> Tensor:
    given.finish()
    return torch.cat([x.flatten() for x in outs])
