"""A quantised model's size, and its distance from the original, beside llama.cpp's."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import ours, setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.parity import divergence
from outsize.engine.engine import Engine

WINDOW = 512
POSITIONS = range(WINDOW // 2, WINDOW - 1)


@cache
@torch.no_grad()
def reference(model: str, windows: Sequence[Sequence[int]]) -> list[Tensor]:
    """One for both: the checkpoint's own weights, in `transformers` and fp32."""
    oracle = AutoModelForCausalLM.from_pretrained(setting.checkpoint(model), dtype=torch.float32)
    kept = torch.tensor(POSITIONS)
    return [oracle(torch.tensor([tokens]), logits_to_keep=kept).logits[0] for tokens in windows]


def divergences(
    engine: Engine, peer: LlamaCpp, gguf: Path, model: str, text: Path, count: int
) -> tuple[float, float]:
    """The mean KL of each from the checkpoint, on the second halves of `count` windows."""
    tokens, peer_logprobs = peer.logprobs(gguf, text, count, WINDOW)
    windows, own, other = tuple(map(tuple, tokens.tolist())), 0.0, 0.0
    for window, expected, peer_rows in zip(
        windows, reference(model, windows), peer_logprobs, strict=True
    ):
        rows = ours.logprobs(engine, window, POSITIONS)
        # The peer's file reaches only this far below each row's best, so cut all three there.
        expected, rows = (x.maximum(x.amax(-1, True) - 16) for x in (expected, rows))
        own += float(divergence(expected, rows).mean()) / len(windows)
        other += float(divergence(expected, peer_rows).mean()) / len(windows)
    return own, other


def compare(engine: Engine, peer: LlamaCpp, gguf: Path, model: str, text: Path, count: int) -> None:
    own, other = divergences(engine, peer, gguf, model, text, count)
    size, peer_size = engine.runner.plan.weights, gguf.stat().st_size
    most = 1.1 if "Q8" in gguf.name else 1
    met, kind = own <= most * other and (most > 1 or size <= peer_size), gguf.stem.split("-")[-1]
    print(
        f"  Mean KL on {count} windows: {own:.5f} in {size / 1e9:.4f} GB, against "
        f"{other:.5f} in {peer_size / 1e9:.4f} for {kind}: {own / other:.2f}x; "
        f"target at most {most}x: {setting.verdict(met)}",
        flush=True,
    )
