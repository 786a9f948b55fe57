"""The short convolution's kernels, against PyTorch's own convolution and its autograd."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from outsize import _native
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.types import ConvolutionShape, Places, Segments, States

TOKENS, COLUMNS = 21, 300  # A head of 100 columns crosses the kernel's blocks.


def oracle(x, token_taps, taps, bias, shape):
    padded = functional.pad(x, (0, 0, shape.reach, 0))
    if shape.heads:
        own = token_taps.view(TOKENS, shape.heads, -1).repeat_interleave(COLUMNS // shape.heads, 1)
        lags = enumerate(taps.view(-1, COLUMNS))
        return bias + sum((t + own[..., n]) * padded[shape.reach - n :][:TOKENS] for n, t in lags)
    weight = taps.view(COLUMNS, 1, -1)
    out = functional.conv1d(padded.T, weight, bias, dilation=shape.dilation, groups=COLUMNS).T
    return functional.silu(out) if shape.silu else out


@pytest.mark.parametrize(
    "options",
    [{"width": 1}, {"width": 4, "dilation": 3, "silu": True}, {"width": 4, "heads": 3}],
    ids=str,
)
def test_results_and_gradients(options):
    torch.manual_seed(0)
    shape, kernels = ConvolutionShape(COLUMNS, **options), CpuKernels(_native.Cpu("portable", 2))
    sizes = (TOKENS, COLUMNS), (TOKENS, shape.heads * shape.width), COLUMNS * shape.width, COLUMNS
    x, token_taps, taps, bias = inputs = [torch.randn(size, requires_grad=True) for size in sizes]
    expected, gradient = oracle(*inputs, shape), torch.randn(TOKENS, COLUMNS)
    slopes = torch.autograd.grad(expected, inputs, gradient, materialize_grads=True)

    positions, runs = np.arange(TOKENS, dtype=np.int32), Segments([0, TOKENS], [0])
    states = States(runs, Places.of(positions, 0 * positions, None, torch.from_numpy))
    out, to_sums, to_x, to_token_taps, to_taps = map(torch.zeros_like, [x, x, *inputs[:3]])
    vectors = [each.data_ptr() for each in (taps, bias, to_taps)]
    kernels.convolve([x, token_taps, out], shape, vectors[:2], states)
    buffers = [x, token_taps, gradient, to_x, to_token_taps, to_sums]
    kernels.convolve_gradient(buffers, shape, vectors, runs)
    found = out, to_x, to_token_taps, to_taps, to_sums.sum(0)
    torch.testing.assert_close(found, (expected, *slopes), rtol=1e-5, atol=1e-4)
