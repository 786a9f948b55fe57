"""The kernels of 8-bit AdamW and GaLore, against PyTorch."""

import pytest
import torch
from support.galore import GaLore, leading_vectors

from outsize import _native
from outsize.options.training import Settings
from outsize.training.trainer import adam_rule

CPU = _native.Cpu(_native.supported_isas()[0], 1)
UNCLIPPED = Settings(max_grad_norm=0, weight_decay=0.1)
NO_DECAY = Settings(max_grad_norm=0)


def slab(x):
    """In panels of 16 interleaved rows, padded to 32 columns."""
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % 32, 0, -x.shape[0] % 16))
    return x.view(-1, 16, x.shape[1]).transpose(1, 2).contiguous()


class Matrix:
    """Weights that `update` trains in a slab."""

    def __init__(self, start, cpu, settings):
        self.shape, self.slab, self.cpu, self.settings = start.shape, slab(start), cpu, settings
        self.updates = 0

    @property
    def values(self):
        rows, columns = self.shape
        return self.slab.transpose(1, 2).flatten(0, 1)[:rows, :columns].clone()

    def step(self, gradient, lr=1e-2):
        self.updates += 1
        gradient = slab(gradient)
        return self.update(adam_rule(self.settings, lr, self.updates, 1), gradient.data_ptr())

    def moved(self, gradient):
        """By one step from zero, at a rate of 1."""
        self.slab.zero_()
        self.step(gradient, 1)
        return self.values


class Adam8(Matrix):
    def __init__(self, start, cpu=CPU, settings=NO_DECAY):
        super().__init__(start, cpu, settings)
        self.state = [torch.zeros(_native.moment_bytes(*self.slab.shape[:2]), dtype=torch.uint8)]

    def update(self, rule, gradient):
        addresses = self.slab.data_ptr(), gradient, self.state[0].data_ptr()
        self.cpu.adamw8bit(rule, self.updates, *addresses, *self.slab.shape[:2])


class Projected(Matrix):
    def __init__(self, start, cpu=CPU, settings=NO_DECAY, rank=5, update_steps=3):
        super().__init__(start, cpu, settings)
        self.rank, self.update_steps = rank, update_steps
        self.projection = _native.Projection(*start.shape, rank)
        sizes = self.projection.moment_bytes, self.projection.projector_bytes
        self.state = [torch.zeros(size, dtype=torch.uint8) for size in sizes]

    @property
    def basis(self):
        return self.state[1][64:].view(torch.float32).view(self.rank, -1).clone()

    def update(self, rule, gradient):
        workspace = torch.full([self.slab.numel() // 4], torch.nan)
        state = [each.data_ptr() for each in (*self.state, workspace)]
        steps = self.updates, self.update_steps
        return self.cpu.galore(
            rule, self.projection, *steps, self.slab.data_ptr(), gradient, *state
        )


class Reference:
    def __init__(self, start, kind=torch.optim.AdamW, weight_decay=0, **options):
        self.values = start.clone()
        self.optimiser = kind([self.values], 1e-2, weight_decay=weight_decay, **options)

    def step(self, gradient, lr=1e-2):
        self.values.grad, self.optimiser.param_groups[0]["lr"] = gradient, lr
        self.optimiser.step()

    def moved(self, gradient):
        self.values.zero_()
        self.step(gradient, 1)
        return self.values.clone()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


def with_spectrum(rows, columns, values):
    left, right = (torch.linalg.qr(torch.randn(n, len(values))).Q for n in (rows, columns))
    return left * torch.as_tensor(values) @ right.T


@pytest.mark.parametrize("shape", [(16, 32), (37, 290), (5, 600)])
def test_8_bit_moments_follow_adamw(shape):
    start, trend = torch.randn(shape), torch.randn(shape)
    ours, theirs = Adam8(start, settings=UNCLIPPED), Reference(start, weight_decay=0.1)
    for step in range(100):
        gradient = 0.3 * trend + torch.randn(shape)
        ours.step(gradient), theirs.step(gradient)
        if step == 0:  # Nothing has been rounded yet.
            torch.testing.assert_close(ours.values, theirs.values)
    assert gap(ours.values - start, theirs.values - start) < 0.1
    assert torch.equal(ours.slab, slab(ours.values))  # The padding is still zero.


def test_rows_of_any_size_learn_alike_and_no_step_is_too_long():
    """Rows differ by up to 1e12 and columns by 1e8, as do their second moments' roots."""
    sizes = torch.logspace(-6, 6, 32)[torch.randperm(32), None] * torch.logspace(0, -8, 256)
    ours, theirs = Adam8(torch.zeros(32, 256)), Reference(torch.zeros(32, 256))
    for _ in range(100):
        gradient = sizes * torch.randn(32, 256)
        found, expected = ours.moved(gradient), theirs.moved(gradient)
        assert (found.abs() < 1.6 * expected.abs() + 0.1).all()
    within_range = slice(0, 120)  # A 6,000th of the row's largest, or more.
    assert max(map(gap, found[:, within_range], expected[:, within_range])) < 0.2


def test_sparse_gradients():
    """A row that has none stays still, as do the others' columns that have none."""
    ours, theirs = Adam8(torch.zeros(32, 64)), Reference(torch.zeros(32, 64))
    for _ in range(300):
        gradient = torch.randn(32, 64) * (torch.rand(32, 1) < 0.02)
        gradient[3], gradient[:, 7] = 0, 0
        ours.step(gradient), theirs.step(gradient)
    assert not ours.values[3].any()
    assert not ours.values[:, 7].any()
    assert gap(ours.values, theirs.values) < 0.05


@pytest.mark.parametrize("later", [0, 0.1, 2])
def test_slow_change_in_a_second_moment_is_not_rounded_away(later):
    """It changes by 0.1% a step, and its codes are 3% to 6% apart. One column holds the scale."""
    ours, theirs = Adam8(torch.zeros(16, 256)), Reference(torch.zeros(16, 256))
    sizes = 1 + torch.rand(16, 256)
    for step in range(2000):
        gradient = sizes * (1 if step < 500 else later)
        gradient[:, 0] = 10
        ours.step(gradient), theirs.step(gradient)
    ratios = ours.moved(sizes) / theirs.moved(sizes)
    assert float(ratios.mean()) == pytest.approx(1, abs=0.02)
    assert float(ratios.std()) < 0.15


@pytest.mark.parametrize("size", [1e-30, 1e-18, 1e18])
@pytest.mark.parametrize("kind", [Adam8, Projected])
def test_extreme_gradients_leave_short_steps(kind, size):
    ours = kind(torch.zeros(24, 40))
    for scale in size, size, 0, 1e-3, size, 1:
        assert ours.moved(scale * torch.randn(24, 40)).square().mean() < 1.1


@pytest.mark.parametrize("shape", [(40, 75), (75, 40), (48, 48), (21, 333)])
def test_the_projector_is_the_leading_singular_vectors(shape):
    gradient = 1e-4 * with_spectrum(*shape, 0.4 ** torch.arange(20))
    ours = Projected(torch.zeros(shape))
    assert ours.step(gradient)
    overlap = ours.basis @ leading_vectors(gradient, 5).T
    torch.testing.assert_close(overlap.abs(), torch.eye(5), atol=0.05, rtol=0)
    torch.testing.assert_close(ours.basis @ ours.basis.T, torch.eye(5))


@pytest.mark.parametrize("shape", [(40, 75), (75, 40)])
def test_galore_follows_the_paper(shape):
    """Through three refreshes, each of which finds another subspace."""
    start = torch.randn(shape)
    ours = Projected(start, settings=UNCLIPPED)
    theirs = Reference(start, GaLore, 0.1, rank=5, update_steps=3)
    gradient = with_spectrum(*shape, 0.2 ** torch.arange(8))
    for step in range(10):
        gradient = gradient + 1e-3 * with_spectrum(*shape, [1, 0.1])
        assert ours.step(gradient) == (step % 3 == 0)
        theirs.step(gradient)
        assert gap(ours.values - start, theirs.values - start) < 0.06


def test_a_projector_waits_for_a_gradient_and_has_full_rank_whatever_that_is():
    ours, nothing = Projected(torch.ones(40, 64), update_steps=2), torch.zeros(40, 64)
    assert not ours.step(nothing)
    assert torch.equal(ours.values, torch.ones(40, 64))
    one_value = nothing.clone()
    one_value[3, 5] = 1
    for gradient in with_spectrum(40, 64, [1]), one_value:
        assert ours.step(gradient)
        basis = ours.basis
        torch.testing.assert_close(basis @ basis.T, torch.eye(5))
        assert gap(basis.T @ basis @ gradient, gradient) < 1e-5
        assert not any(ours.step(nothing) for _ in range(3))
        assert torch.equal(ours.basis, basis)


@pytest.mark.parametrize("kind", [Adam8, Projected])
@pytest.mark.parametrize("shape", [(70, 601), (601, 70)])
def test_the_same_bits_on_any_threads_and_instruction_set(kind, shape, isa):
    start = torch.randn(shape)
    plain, ours = (
        kind(start, _native.Cpu(*each), UNCLIPPED) for each in (("portable", 1), (isa, 3))
    )
    for _ in range(4):
        gradient = torch.randn(shape) * 10 ** (-24 * torch.rand(shape[0], 1))
        plain.step(gradient), ours.step(gradient)
    assert all(map(torch.equal, [plain.slab, *plain.state], [ours.slab, *ours.state]))
