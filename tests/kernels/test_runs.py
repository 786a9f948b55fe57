"""The operations on runs of columns, forwards and backwards, against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from support.bench import ISAS, Bench
from torch.nn import functional

from outsize import _native
from outsize.memory.workspace import Workspace
from outsize.ops.autograd import Backward, Tape
from outsize.ops.compute import Compute
from outsize.ops.eager import EagerOps
from outsize.ops.training_store import TrainingStore


def balanced(x):
    x = x.exp().view(-1, 4, 4)
    for axis in 1, 2, 1, 2, 1:
        x = x / (x.sum(axis, keepdim=True) + 0.01)
    return x.flatten(1)


# Each has the input's width, the operations, and the same in PyTorch.
CASES = {
    "repeat": (6, lambda ops, x: ops.repeat(x, 2, 3), lambda x: x.view(3, 2, 3).repeat(1, 1, 2)),
    "broadcast": (3, lambda ops, x: ops.repeat(x, 37, 1), lambda x: x.repeat_interleave(37, 1)),
    "sum": (114, lambda ops, x: ops.sum_runs(x, 3, 19), lambda x: x.view(3, 2, 3, 19).sum(2)),
    "long sum": (74, lambda ops, x: ops.sum_runs(x, 37, 1), lambda x: x.view(3, 2, 37).sum(2)),
    "softmax": (15, lambda ops, x: ops.softmax(x, 5), lambda x: x.view(3, 3, 5).softmax(2)),
    "normalise": (
        42,
        lambda ops, x: ops.normalise(x, 21, 0.1),
        lambda x: functional.rms_norm(x.view(3, 2, 21), [21], eps=0.1),
    ),
    "mix": (
        63,
        lambda ops, x: ops.mix_runs(*ops.split(x, 6, 57), 19),
        lambda x: x[:, :6].view(3, 3, 2).mT @ x[:, 6:].view(3, 3, 19),
    ),
    "sinkhorn": (16, lambda ops, x: ops.sinkhorn(ops.exp(x), 4, 3, 0.01), balanced),
    "unread": (9, lambda ops, x: ops.split(x, 4, 5)[1], lambda x: x[:, 4:]),
    "detach": (
        9,
        lambda ops, x: ops.multiply(ops.columns(x, 1, 4), ops.detach(ops.columns(x, 5, 4))),
        lambda x: x[:, 1:5] * x[:, 5:].detach(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_the_trainer_s_bits(name):
    width, ours, theirs = CASES[name]
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    expected = theirs(leaf := x.clone().requires_grad_()).flatten(1)
    expected.backward(gradient := torch.randn(expected.shape))
    weights = dict.fromkeys(["experts", "lease", "lease_out_of_turn", "visit", "factors"])
    weights = SimpleNamespace(**weights, vector=None, trains=None, gradients=None)
    (workspace := Workspace(1 << 22)).resize(1 << 22)
    ops = EagerOps(Compute(_native.Cpu(ISAS[0], 2)), TrainingStore(weights, workspace, None))
    tape = Tape(Backward(ops, [0, 3], [0]), lambda x: lambda: x)
    found = tape.end(ours(tape, tape.begin(x, wanted=True)))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(tape.backward(gradient), leaf.grad)
    assert all(torch.equal(ours(Bench().native(isa, 2), x), found) for isa in ISAS)
