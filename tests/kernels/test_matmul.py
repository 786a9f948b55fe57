import pytest
import torch
from support import bench as bench_module
from support.bench import EVERY_FORMAT, ISAS, Bench, pack

from outsize.formats.layouts import (
    BF16,
    COMPRESSED,
    F16,
    F32,
    FORMATS,
    FP8,
    IQ2_XS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_K,
    Q4Z,
    Q5_0,
    Q5_K,
    Q6_K,
    Q8,
    Q8_0,
)
from outsize.formats.pack import interleave
from outsize.formats.unpack import hadamard, unpack
from outsize.ops.batch import Batch, Segment
from outsize.ops.layers import Linear, PerHead

every_format = pytest.mark.parametrize("format", EVERY_FORMAT, ids=str)
# One for each way to the arithmetic. Beyond those, formats differ only in how they are unpacked.
SHARED = [F32, F16, BF16, COMPRESSED, FP8, Q8, Q4Z, Q4_K]
SHARED += [each.with_int8 for each in (Q4_K, Q5_K, Q2_K, Q4_0, Q6_K, Q8_0, IQ2_XS)]
every_kernel = pytest.mark.parametrize("format", SHARED, ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@every_kernel
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [
        (1, 1, 1),
        (1, 257, 1031),
        (2, 15, 31),
        (3, 17, 33),
        (5, 64, 64),
        (7, 100, 97),
        (16, 211, 290),
        (33, 130, 576),
        (263, 70, 161),
    ],
)
def test_linear(format, tokens, rows, columns):
    bench, x = Bench(), torch.randn(tokens, columns)
    layer = Linear(bench.matrix(torch.randn(rows, columns), format), bench.gain(torch.randn(rows)))
    bench.check(lambda ops: ops.linear(x, layer)[0])


@every_format
def test_every_format_is_unpacked_alike_for_one_token_and_for_several(format):
    bench, x = Bench(), torch.randn(19, 530)
    layer = Linear(bench.matrix(torch.randn(70, 530), format))
    together = bench.check(lambda ops: ops.linear(x, layer)[0])
    assert torch.equal(bench.check(lambda ops: ops.linear(x[:1], layer)[0]), together[:1])


@every_kernel
@pytest.mark.parametrize("tokens", [1, 7, 70])
def test_epilogues_give_the_bits_of_separate_operations(format, tokens, isa):
    bench, x, residual = Bench(), torch.randn(tokens, 300), torch.randn(tokens, 107)
    gate, up = (
        Linear(bench.matrix(torch.randn(107, 300) / 9, format), bench.gain(torch.randn(107)))
        for _ in range(2)
    )
    ops = bench.native(isa, 2)
    gates, ups = ops.linear(x, gate, up)
    assert torch.equal(ops.gated_linear(x, gate, up), ops.swiglu(gates, ups))
    assert torch.equal(ops.add_linear(residual, x, up, 0.3), ops.add(residual, ups, 0.3))


@every_kernel
def test_a_tokens_result_does_not_depend_on_the_others(format, isa):
    bench, x = Bench(), torch.randn(270, 200)
    layer = Linear(bench.matrix(torch.randn(150, 200), format, slab_rows=160))
    ops = bench.native(isa, 2)
    (together,) = ops.linear(x, layer)
    for size in (*range(1, 10), 16, 40):
        apart = torch.cat([ops.linear(part, layer)[0] for part in x.split(size)])
        assert torch.equal(apart, together)


@pytest.mark.parametrize("format", [Q8, Q4Z], ids=["q8", "q4"])
def test_extreme_codes_do_not_saturate(format):
    """Without VNNI, bytes are multiplied and summed in 16 bits."""
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 8).repeat(1, 4)[::7]
    weights = torch.ones(2, 32)
    weights[1, 0] = -1.004  # The other codes then lie at the far end of the range.
    bench, x = Bench(), hadamard(signs * (1 + 0.02 * torch.rand_like(signs)))
    layer = Linear(bench.matrix(hadamard(weights), format))
    bench.check(lambda ops: ops.linear(x, layer)[0])


@pytest.mark.parametrize("format", [Q8_0, Q6_K, Q5_K, Q5_0, Q4_K, Q3_K], ids=str)
@pytest.mark.parametrize("byte", [0, 0x7F, 0xFF])
def test_the_largest_codes_times_the_largest_inputs_do_not_saturate(format, byte, monkeypatch):
    scales = torch.ones(3, 256 // format.group_columns * format.scales).half().view(torch.uint8)
    codes = torch.full([3, 256 // format.group_columns * format.code_bytes], byte).byte()
    packed = torch.from_numpy(interleave(format, scales.numpy(), codes.numpy()))
    monkeypatch.setattr(bench_module, "in_format", lambda *_: packed)
    bench, x = Bench(), torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    layer = Linear(bench.matrix(torch.empty(3, 256), format.with_int8))
    bench.check(lambda ops: ops.linear(x, layer)[0])
    bench.check(lambda ops: ops.linear(x[:1], layer)[0])


def test_outliers_in_the_input_are_spread_over_their_group():
    x, matrix, bench = torch.randn(50, 32), torch.randn(50, 32), Bench()
    x[range(50), torch.randint(32, [50])] = 100
    (out,) = bench.native(ISAS[0], 1).linear(x, Linear(bench.matrix(matrix, Q8)))
    matrix = unpack(pack(matrix, F32, Q8), Q8, 50, 32)
    plain = (x * 1.27).round() / 1.27
    assert (out - x @ matrix.T).std() < 0.7 * ((plain - x) @ matrix.T).std()


@every_kernel
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_token_only(format, poison, isa):
    bench, x = Bench(), torch.randn(3, 70)
    x[1, 40] = poison
    (out,) = bench.native(isa, 1).linear(x, Linear(bench.matrix(torch.randn(20, 70), format)))
    assert out.isfinite().sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("format", [BF16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_for_each_head_across_slabs(format, transposed):
    bench, x = Bench(), torch.randn(7, 5 * (32 if transposed else 137))
    layer = PerHead(bench.matrix(torch.randn(5 * 32, 137), format), 5)
    bench.check(lambda ops: ops.per_head(x, layer, transposed))
    ops = bench.native(ISAS[0], 2)  # Many tokens take another kernel.
    among_many = ops.per_head(x.repeat(5, 1), layer, transposed)[:7]
    assert torch.equal(ops.per_head(x, layer, transposed), among_many)


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_embed(format):
    bench = Bench()
    table = bench.matrix(torch.randn(101, 75), format)
    batch = Batch([Segment([100, 0, 47, 48, 0, 15, 16], 0, [0])])
    bench.check(lambda ops: ops.embed(table, batch), tolerance=1e-6)


@pytest.mark.parametrize("format", [F32, F16, BF16], ids=["f32", "f16", "bf16"])
def test_float_formats_keep_every_bit(format, isa):
    matrix = (torch.randn(37, 45) * torch.logspace(-42, 4, 45)).to(format.dtype).float()
    assert torch.equal(unpack(pack(matrix, format, format, isa), format, 37, 45), matrix)


@pytest.mark.parametrize(("format", "levels"), [(Q8, 254), (Q4Z, 15)], ids=["q8", "q4"])
@pytest.mark.parametrize("source", [F32, F16, BF16], ids=["f32", "f16", "bf16"])
def test_quantising_beats_plain_rounding_and_is_the_same_everywhere(source, format, levels):
    matrix = torch.randn(70, 160).to(source.dtype).float()
    packed = [pack(matrix, source, format, isa) for isa in ISAS]
    assert all(torch.equal(other, packed[0]) for other in packed)

    groups = matrix.view(-1, 32)
    low = groups.amin(1, True) if format is Q4Z else -groups.abs().amax(1, True)
    step = ((groups.amax(1, True) if format is Q4Z else -low) - low) / levels
    plain = ((groups - low) / step).round() * step + low
    error = (unpack(packed[0], format, 70, 160) - matrix).square().sum()
    assert error < 0.92 * (plain - groups).square().sum()


@pytest.mark.parametrize("format", [Q8, Q4Z], ids=["q8", "q4"])
def test_quantising_zeros_and_refusing_outliers(format, isa):
    matrix = torch.zeros(3, 40)
    assert torch.equal(unpack(pack(matrix, F32, format, isa), format, 3, 40), matrix)
    for outlier in torch.nan, -torch.inf, 1e5:
        matrix[2, 39] = outlier
        assert pack(matrix, F32, format, isa) is None
