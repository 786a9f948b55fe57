"""Sparse attention and its indexer on the CPU, at sizes and values that the small cases lack."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support.bench import ISAS

from outsize import _native
from outsize.formats.layouts import F16
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.sparse_types import Ranking, Selection, SparseQueries
from outsize.kernels.types import Pages, Places
from outsize.memory.kv import EntryCache


def kernels_for(turn):
    return CpuKernels(_native.Cpu(ISAS[turn % len(ISAS)], 1 + turn))


def runs(cache, rows, positions, cuts):
    """One sequence's pages in reverse order, cut at some positions."""
    count, stride = -(-len(rows) // 16), cache.page_bytes(F16)
    held, table = torch.zeros(count, stride, dtype=torch.uint8), np.arange(count, 0, -1, "i") - 1

    def places(own):
        return Places.of(np.array(own, "i"), np.zeros(len(own), "i"), table, torch.from_numpy)

    whole = Pages(cache, F16, held.data_ptr(), stride, 0, 16 * count)
    kernels_for(0).write_entries(rows, whole, places(range(len(rows))))
    for start, until in pairwise([0, *cuts, whole.until]):
        own = slice(int(np.searchsorted(positions, start)), None)
        yield own, whole._replace(start=start, until=until), places(positions[own])


@pytest.mark.parametrize("spread", [0.05, 3], ids=["mild", "scores that keep rising"])
@pytest.mark.parametrize(
    ("cache", "heads"),
    [(EntryCache(1, 576, None, 512), 70), (EntryCache(2, 250, own_values=True), 14)],
    ids=["latent", "grouped"],
)
def test_attention_is_right_and_the_same_however_it_is_cut(cache, heads, spread):
    torch.manual_seed(0)
    positions, rows = [0, 299, 598], torch.randn(600, cache.kv_heads * cache.row_floats)
    rows *= torch.linspace(0.1, 1, 600)[:, None]
    q, sinks = torch.randn(3, heads * cache.head_dim), torch.randn(heads)
    chosen, expected = torch.full((3, 70), -1.0), []
    cached = rows.half().double().view(600, cache.kv_heads, -1)
    cached = cached.repeat_interleave(heads // cache.kv_heads, 1)
    for token, position in enumerate(positions):
        pairs = torch.randperm(position // 2 + 1)[:70].sort().values
        chosen[token, : len(pairs)] = pairs
        seen = cached[[n for n in range(position + 1) if n // 2 in pairs]]
        keys, values = seen[..., : cache.head_dim], seen[..., cache.own_values * cache.head_dim :]
        scores = torch.einsum("hd,khd->hk", q[token].double().view(heads, -1), keys) * spread
        weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
        expected.append(torch.einsum("hk,khd->hd", weights, values[..., : cache.value_dim]))

    def attend(turn, cuts):
        out, kernels = torch.empty(3, heads * cache.value_dim), kernels_for(turn)
        queries = SparseQueries(q, out, torch.empty(3, 2 * heads), spread, sinks.data_ptr())
        for own, pages, places in runs(cache, rows, positions, cuts):
            part = queries.of(own)._replace(fresh=pages.start == 0)
            kernels.attend_to_entries(part, Selection(chosen[own], 2), pages, places)
        return out

    out = attend(0, [])
    torch.testing.assert_close(out, torch.stack(expected).flatten(1).float(), rtol=0, atol=3e-4)
    for turn, cuts in enumerate([[], [256], [16, 32, 304, 592], []], 1):
        assert torch.equal(attend(turn, cuts), out)


@pytest.mark.parametrize(("ratio", "top_k"), [(1, 300), (2, 17000)])
def test_the_best_of_a_long_context_are_chosen_and_ties_go_to_the_earlier(ratio, top_k):
    """Scores are small whole numbers, and there are more than the kernel takes at a time."""
    torch.manual_seed(0)
    positions, keys = [5, 299, 300, 20001, 39999], torch.randint(-2, 3, (40000, 8)).float()
    q, weights = torch.randint(-2, 3, (5, 3, 8)).float(), torch.randint(-2, 3, (5, 3)).float()
    expected = torch.full((5, top_k + 1), -1.0)
    for token, position in enumerate(positions):
        entries = keys[ratio - 1 : position + 1 : ratio]
        scores = weights[token] @ (q[token] @ entries.T).relu()
        best = sorted(scores.argsort(descending=True, stable=True)[:top_k].tolist())
        expected[token, : len(best) + 1] = torch.tensor([*best, len(entries)])
    for turn, cuts in enumerate([[], [256, 512, 20480]]):
        chosen, kernels = torch.empty_like(expected), kernels_for(turn)
        ranking = Ranking(q.flatten(1), weights, chosen, torch.empty(5, top_k), top_k)
        for own, pages, places in runs(EntryCache(1, 8, ratio=ratio), keys, positions, cuts):
            kernels.choose_entries(ranking.of(own), pages, places)
        assert torch.equal(chosen, expected)
