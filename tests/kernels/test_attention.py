import random
from functools import partial

import pytest
import torch
from support.bench import ISAS, Bench

from outsize.formats.layouts import F16, F32, Q8
from outsize.memory.kv import KVCache
from outsize.ops.batch import Batch, InputEmbeddings, Segment
from outsize.ops.layers import Heads


def attend(ops, cache, sequences, chunk, sinks=None):
    """Feeds every sequence `chunk` tokens at a time, on scattered pages."""
    pages = random.Random(0).sample(range(256), 256)
    tables = [pages[number :: len(sequences)] for number in range(len(sequences))]
    outs = [[] for _ in sequences]
    for start in range(0, max(len(q) for q, _, _ in sequences), chunk):
        parts = {
            number: [x[start : start + chunk] for x in qkv]
            for number, qkv in enumerate(sequences)
            if start < len(qkv[0])
        }
        lengths = [len(q) for q, _, _ in parts.values()]
        batch = Batch([Segment([0] * len(q), start, tables[n]) for n, (q, _, _) in parts.items()])
        q, k, v = map(torch.cat, zip(*parts.values(), strict=True))
        out = ops.attention(q, k, v, Heads(cache, 0.3, sinks), batch)
        for number, part in zip(parts, out.split(lengths), strict=True):
            outs[number].append(part)
    return torch.cat([part for parts in outs for part in parts])


def random_sequences(cache, group, *lengths):
    torch.manual_seed(0)
    widths = group * cache.head_dim, cache.head_dim, cache.value_dim
    return [[torch.randn(n, cache.kv_heads * width) for width in widths] for n in lengths]


@pytest.mark.parametrize(
    ("kv_format", "kv_heads", "group", "head_dim", "window"),
    [
        (F32, 1, 1, 2, None),
        (F16, 3, 3, 64, None),
        (F16, 2, 1, 18, 1),
        (Q8, 2, 1, 18, 1),
        (F32, 2, 7, 40, 17),
        (Q8, 2, 7, 40, 17),
        (F16, 1, 2, 128, 260),
        (Q8, 1, 2, 128, 260),
        (F16, 1, 4, 512, 5),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_attention(kv_format, kv_heads, group, head_dim, window):
    cache = KVCache(kv_heads, head_dim, window)
    sequences = random_sequences(cache, group, 290, 1, 33)
    Bench([KVCache(1, 6), cache], kv_format).check(lambda ops: attend(ops, cache, sequences, 101))


@pytest.mark.parametrize("cache", [KVCache(2, 24, 30), KVCache(1, 576, narrower_values=512)])
def test_sinks_and_latents(cache):
    bench, sequences = Bench([cache]), random_sequences(cache, 14, 45, 1)
    sinks = bench.gain(5 * torch.randn(14 * cache.kv_heads))
    bench.check(lambda ops: attend(ops, cache, sequences, 44, sinks), 1e-4)


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize("group", [1, 3])
def test_chunks_do_not_change_a_bit(isa, group, window):
    cache = KVCache(2, 24, window)
    bench, sequences = Bench([cache]), random_sequences(cache, group, 530, 17)
    whole = attend(bench.native(isa, 2), cache, sequences, 530)
    for chunk in 1, 2, 5, 16, 255:
        assert torch.equal(attend(bench.native(isa, 2), cache, sequences, chunk), whole)


def test_the_cache_saturates():
    cache = KVCache(1, 16)
    sequences = random_sequences(cache, 1, 20)
    sequences[0][2][7, 3] = 1e9
    out = Bench([cache]).check(lambda ops: attend(ops, cache, sequences, 20))
    assert out.abs().max() <= 65504


def test_what_a_page_held_before_does_not_matter(isa):
    cache = KVCache(1, 24)
    bench, sequences = Bench([cache]), random_sequences(cache, 2, 21)
    fresh = attend(bench.native(isa, 1), cache, sequences, 4)
    ops = bench.native(isa, 1)
    attend(ops, cache, [[torch.full((64, n), torch.nan) for n in (48, 24, 24)]], 64)
    assert torch.equal(attend(ops, cache, sequences, 4), fresh)


def attend_around_an_image(ops, layer, buffers, cuts):
    """Positions 200 to 280 see one another. A step may begin among them, but not end there."""
    image = [InputEmbeddings(200, torch.empty(80, 1), b"", bidirectional=True)]
    outs = []
    for start, end in cuts:
        batch = Batch([Segment([0] * (end - start), start, range(20), embeddings=image)])
        q, k, v, *biases = (x[start:end] for x in buffers)
        outs.append(ops.attention(q, k, v, layer, batch, *biases))
    return outs


@pytest.mark.parametrize(
    ("window", "causal", "extent"),
    [(None, False, 0), (30, False, 0), (None, True, 0), (None, True, 270), (30, False, 7)],
)
def test_bidirectional_spans_and_biases(window, causal, extent):
    cache = KVCache(2, 24, window)
    bench, (buffers,) = Bench([cache]), random_sequences(cache, 2, 290)
    buffers += [torch.randn(290, 4), torch.randn(290, 4 * extent)] * bool(extent)
    run = partial(attend_around_an_image, layer=Heads(cache, 0.3, causal=causal), buffers=buffers)
    whole = bench.check(lambda ops: run(ops, cuts=[(0, 290)])[0])
    cuts = [(0, 199), (199, 280), (250, 281), (279, 280), (281, 282), (282, 290)]
    for (start, end), out in zip(cuts, run(bench.native(ISAS[0], 3), cuts=cuts), strict=True):
        assert torch.equal(out, whole[start:end])


@pytest.mark.parametrize(("head_dim", "group", "bounds"), [(72, 1, ()), (8, 2, (0, 1, 530, 560))])
def test_an_encoder_sees_all_of_each_sequence(head_dim, group, bounds):
    ((q, k, v),) = random_sequences(KVCache(2, head_dim), group, bounds[-1] if bounds else 45)
    Bench().check(lambda ops: ops.encoder_attention(q, k, v, head_dim, 0.3, bounds))
