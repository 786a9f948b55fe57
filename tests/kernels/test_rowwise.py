import pytest
import torch
from support.bench import Bench

from outsize.ops.batch import Batch, Segment
from outsize.ops.layers import Norm, Rotary


@pytest.fixture(params=[(1, 1), (3, 15), (2, 17), (5, 576), (9, 4099)], ids=str)
def x(request):
    torch.manual_seed(0)
    return 4 * torch.randn(request.param)


@pytest.mark.parametrize("heads", [1, 3])
def test_rms_norm(x, heads):
    bench = Bench()
    norm = Norm(bench.gain(torch.randn(x.shape[1])), 0.01)
    rows = torch.cat([x * (head + 1) for head in range(heads)], dim=1)
    bench.check(lambda ops: ops.rms_norm(rows, norm), 1e-6)


def test_swiglu(x):
    Bench().check(lambda ops: ops.swiglu(x, x.flip(1)), 1e-6)


def test_swiglu_far_from_zero():
    gate = torch.tensor([[-1e4, -200, -88.5, -86, 0, 86, 88.5, 200, 1e4]])
    Bench().check(lambda ops: ops.swiglu(gate, torch.ones_like(gate)), 1e-10)


def test_add_and_scale(x):
    Bench().check(lambda ops: ops.add(x, x.flip(1), 0.22), 0)
    Bench().check(lambda ops: ops.scale(x, 12.0), 0)


@pytest.mark.parametrize("spread", [1, 100])
def test_log_softmax(x, spread):
    Bench().check(lambda ops: ops.log_softmax(x * spread), 1e-6)


@pytest.mark.parametrize("start", [0, 131_000])
@pytest.mark.parametrize("head_dim", [2, 12, 34, 128])
def test_rope(head_dim, start):
    torch.manual_seed(0)
    rotary = Rotary(tuple(1e4 ** (-i / head_dim) for i in range(0, head_dim, 2)), 1.2)
    batch, x = Batch([Segment([0] * 7, start, range(9000))]), torch.randn(7, 3 * head_dim)
    Bench().check(lambda ops: ops.rope(x, rotary, batch), 1e-6)
