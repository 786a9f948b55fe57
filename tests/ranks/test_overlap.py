"""Experts run while rows travel, with the bits of one process."""

import re

import pytest
from support import ranked, tiny
from support.driving import greedy
from support.jumbling import alone
from support.marks import thorough

pytestmark = pytest.mark.usefixtures("miniature")


@pytest.mark.parametrize(
    ("mode", "device", "shared_gpu"),
    [
        ("expert", "cpu", ""),
        ("expert", "cuda", ""),
        thorough("expert", "cuda", "one"),
        ("tensor", "cpu", ""),
        thorough("tensor", "cuda", ""),
    ],
)
def test_a_rank_runs_its_experts_while_rows_travel(mode, device, shared_gpu, save, tmp_path):
    """With all of a layer's experts chosen, every rank has rows in every layer."""
    folder = save(tiny.random_model("mixtral", num_local_experts=6, num_experts_per_tok=6))
    params, options = greedy(1, prompt_logprobs=1), {"parallel": mode, "device": device}
    each = [(tmp_path, ranked.complete, folder, options, [None], params)] * 2

    (found, first), (_, second) = ranked.all_succeed(
        ranked.holding_back, *each, SIMULATED_GPU=shared_gpu
    )

    assert found == [alone(folder, {}, [3] * 20, params)]
    if mode == "expert":
        assert re.fullmatch("(layer send run( wait)+ ?)+", first)
    # Each chunk of results leaves before the next is computed, and none is waited for meanwhile.
    for events in [second] if mode == "expert" else [first, second]:
        layers = events.split("layer")[1:]
        assert layers
        assert all("run send run send run send wait" in layer for layer in layers), events
