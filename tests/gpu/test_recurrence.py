"""A recurrent layer's bits on a GPU, however its tokens are cut into steps."""

import numpy as np
import pytest
import torch
from support.marks import thorough

from outsize.gpu import cuda
from outsize.kernels.types import ConvolutionShape, DeltaShape, Places, Rule, Segments, States

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
PLACE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, TAPS, PAGES, PAGE_FLOATS = 23, 4, 5, 2048


def put(values):
    return torch.from_numpy(values).to(PLACE)


@pytest.fixture
def kernels():
    if PLACE == "cuda":
        return cuda.open_device().kernels()
    from outsize.gpu.triton.launch_gradients import TritonKernels
    from outsize.gpu.triton.tuning import Card

    return TritonKernels(put, "bf16", Card())


# With an odd offset, a step with a state takes other code than one without.
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dims", "offset", "dilation"),
    [
        ((4, 34), 0, 1),
        thorough((32, 64), 0, 1),
        thorough((32, 64), 1, 1),
        thorough((32, 32, Rule.KIMI), 0, 3),
        thorough((32, 32, Rule.KIMI), 1, 1),
        thorough((32, 32, Rule.MAMBA2), 0, 1),
    ],
)
def test_steps_give_the_bits_of_one_pass(kernels, dims, offset, dilation):
    shape, random = DeltaShape(1, 1, *dims), torch.Generator(PLACE).manual_seed(0)
    convolution = ConvolutionShape(shape.columns, TAPS, dilation, silu=True)
    sizes = (TOKENS, shape.columns), (TOKENS, shape.decays), (TOKENS, 1), (3, shape.columns * TAPS)
    x, a, b, (taps, rates, biases) = (torch.randn(n, generator=random, device=PLACE) for n in sizes)
    taps, *gates = [each.data_ptr() for each in (taps, rates.sub_(3), biases)]
    pages = torch.full((2 * PAGES, PAGE_FLOATS), torch.nan, device=PLACE)

    def step(start, end, table=None):
        positions = np.arange(start, end, dtype=np.int32)
        starts = 0 * positions + (0 if table is None else len(table))
        where = Segments([0, end - start], [start]), Places.of(positions, starts, table, put)
        states = States(*where, 0 if table is None else pages.data_ptr(), PAGE_FLOATS, offset)
        widths = shape.columns, shape.record, shape.value_dim
        convolved, records, out = (pages.new_empty(end - start, n) for n in widths)
        rows, skips = slice(start, end), gates[1] * (shape.rule is Rule.MAMBA2)
        kernels.convolve([x[rows], x[rows, :0], convolved], convolution, [taps, 0], states)
        kernels.delta_inputs([convolved, a[rows], b[rows], records], shape, gates)
        kernels.delta_rule(records, shape, skips, states._replace(offset=offset + 2500), out)
        return out

    whole = step(0, TOKENS)
    assert whole.isfinite().all()
    # The second step overwrites slots of both rings that it also reads. The third takes tokens
    # back and moves the state, and the last is a decoding step.
    steps = (0, 3, 0, 0, 0, 0), (3, 21, 0, 16, 0, 0), (18, 22, 16, 17, 0, 1), (22, 23, 17, 23, 1, 1)
    for start, end, taken, firm, source, target in steps:
        own = [2 * page + side for page in range(PAGES) for side in (target, source)]
        table = np.array([*own, firm, taken], np.int32)
        assert torch.equal(step(start, end, table), whole[start:end])
