"""The backward kernels against PyTorch, at sizes that cross their blocks."""

import random

import pytest
import torch
from support.bench import ISAS, in_format, pack

from outsize import _native
from outsize.formats.layouts import F16, F32, FORMATS
from outsize.formats.unpack import unpack
from outsize.system.sizes import round_up


def same_everywhere(work, expected):
    results = [work(_native.Cpu(isa, threads)) for isa in ISAS for threads in (1, 5)]
    torch.testing.assert_close(results[0], expected, rtol=0, atol=2e-5 * expected.abs().max())
    assert all(torch.equal(result, results[0]) for result in results[1:])
    return results[0]


@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_a_linear_layer_s_three_products(seed):
    rng, format = random.Random(seed), list(FORMATS.values())[seed]
    torch.manual_seed(seed)
    tokens, rows, columns = (rng.choice([rng.randint(2, 50), rng.randint(280, 620)]) for _ in "abc")
    x, gradient, bias = torch.randn(tokens, columns), torch.randn(tokens, rows), torch.randn(rows)
    packed = in_format(torch.randn(rows, columns), format)
    weight, slab = unpack(packed, format, rows, columns), packed.data_ptr()

    def forward(cpu, blocked=True):
        out = torch.full([tokens, rows], torch.nan)
        target = (
            format.code,
            format.activations,
            [slab],
            round_up(rows, 16),
            rows,
            bias.data_ptr(),
            out.data_ptr(),
            rows,
            None,
        )
        if blocked:
            cpu.linear(x.data_ptr(), tokens, columns, target)
        else:
            inputs = torch.empty(format.prepared_bytes(tokens, columns), dtype=torch.uint8)
            cpu.prepare(format.activations, x.data_ptr(), tokens, columns, inputs.data_ptr())
            cpu.matmul(inputs.data_ptr(), tokens, columns, [target])
        return out

    def to_input(cpu):
        out = torch.full([tokens, columns], torch.nan)
        cpu.linear_input_gradient(
            format.code,
            slab,
            rows,
            columns,
            tokens,
            gradient.data_ptr(),
            rows,
            out.data_ptr(),
            True,
        )
        return out

    def to_weight(cpu):
        """In two calls, cut anywhere."""
        out, cut = (
            torch.full([F32.matrix_bytes(rows, columns)], 255).byte(),
            rng.randrange(1, tokens),
        )
        for part in slice(0, cut), slice(cut, None):
            cpu.linear_weight_gradient(
                out.data_ptr(), rows, columns, len(x[part]),
                gradient[part].data_ptr(), rows, x[part].data_ptr(), part.start == 0,
            )  # fmt: skip
        return out.view(torch.float32)

    if not format.rotated:
        result = same_everywhere(forward, x @ weight.T + bias)
        assert torch.equal(result, forward(_native.Cpu(ISAS[0], 2), blocked=False))
    same_everywhere(to_input, gradient @ weight)
    same_everywhere(to_weight, pack(gradient.T @ x, F32, F32).view(torch.float32))


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths, window = [1, rng.randint(2, 96), rng.randint(97, 300)], rng.choice([0, 0, 7, 110])
    kv_heads, group, dim = rng.randint(1, 2), rng.randint(1, 3), rng.choice([6, 40, 64])
    starts = [0, 0, 0]
    if seed % 2:  # The last has two branches.
        lengths, starts = [*lengths, rng.randint(1, 120), 3], starts + lengths[-1:] * 2
    tokens, heads = sum(lengths), kv_heads * group
    q, k, v = (torch.randn(tokens, n, dim, requires_grad=True) for n in (heads, kv_heads, kv_heads))
    # The cache's rounding passes gradients straight through.
    keys, values = ((x + (x.half() - x).detach()).repeat_interleave(group, 1) for x in (k, v))
    positions = torch.cat(
        [start + torch.arange(n) for start, n in zip(starts, lengths, strict=True)]
    )
    seen = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    seen[sum(lengths[:3]) :, sum(lengths[:2]) : sum(lengths[:3])] = True
    distance = positions[:, None] - positions
    last_seen, extent = positions.int(), [0, 0, 5, 130][seed % 4] * (seed >= 6)
    if seed >= 8:  # A bidirectional span, across two blocks of keys.
        last_seen[sum(lengths[:2]) + 20 : sum(lengths[:3])] = lengths[2] - 1
    seen &= (last_seen[:, None] >= positions) & (distance < (window or tokens))
    biases = [torch.randn(tokens, heads, n, requires_grad=True) for n in (1, extent)]
    column = distance.where((distance >= 0) & (distance < extent), extent)[:, None]
    scores = torch.nn.functional.pad(biases[1], (0, 1)).gather(2, column.expand(-1, heads, -1))
    scores = scores + torch.einsum("qhd,khd->qhk", q, keys) * 0.3
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    scores, biases = (torch.cat([scores, biases[0]], 2), biases) if extent else (scores, [])
    out = torch.einsum("qhk,khd->qhd", scores.softmax(-1)[..., :tokens], values).contiguous()
    largest = scores.amax(-1)
    softmax = torch.stack([largest, (scores - largest[..., None]).exp().sum(-1)], -1).contiguous()
    out.backward(gradient := torch.randn(out.shape))

    def backward(cpu):
        results = [torch.full(x.shape, torch.nan) for x in (q, k, v, *biases)]
        buffers = [x.data_ptr() for x in (q, k, v, out, softmax, gradient, *results[:3])]
        pairs = [[*([x.data_ptr() for x in p] or [0, 0]), extent] for p in (biases, results[3:])]
        bounds = [0, *torch.tensor(lengths).cumsum(0).tolist()]
        shape = _native.AttentionShape(heads, kv_heads, dim, dim, F16.code, window, 0.3)
        cpu.attention_gradient(
            shape, buffers, bounds, starts, 0, 0, last_seen.data_ptr() * (seed >= 8), *pairs
        )
        return torch.cat([x.flatten(1) for x in results], 1)

    same_everywhere(backward, torch.cat([x.grad.flatten(1) for x in (q, k, v, *biases)], 1))
