"""A model that fits, in `q8`, against llama.cpp's Q8_0: speed, and distance from the original."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks import ours, setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.parity import divergence
from outsize.engine.engine import Engine
from outsize.runtime.options import Options

WINDOWS, WINDOW = 16, 512
Rate = Callable[[], float]


def compare_speed(engine: Engine, peer: LlamaCpp, gguf: Path, rounds: int) -> None:
    prefill = 3.5 if engine.runner.model.mixtures else 2.5
    lines: dict[str, tuple[Rate, Rate, float]] = {
        "Prefill of 512": (
            lambda: ours.prefill(engine, 512),
            lambda: peer.prefill(gguf, 512),
            prefill,
        ),
        "Decode": (lambda: ours.decode(engine, 1, 1, 64), lambda: peer.decode(gguf, 64), 1.3),
        "Decode of 16": (
            lambda: ours.decode(engine, 16, 128, 32),
            lambda: peer.batched_decode(gguf, 16, 128, 32),
            2.5,
        ),
    }
    ours.prefill(engine, 512)  # The peer's tools warm up too.
    for name, (our_rate, peer_rate, target) in lines.items():
        # In turns, so that a machine whose speed drifts treats both alike.
        rates = [(our_rate(), peer_rate()) for _ in range(rounds)]
        own, other = map(median, zip(*rates, strict=True))
        ratios = [a / b for a, b in rates]
        print(
            f"{name}: {own:.1f} tokens/s against {other:.1f}, {own / other:.2f}x "
            f"(rounds {min(ratios):.2f} to {max(ratios):.2f}); "
            f"target {target}x: {setting.verdict(own >= target * other)}",
            flush=True,
        )


@torch.no_grad()
def compare_quality(engine: Engine, peer: LlamaCpp, gguf: Path, model: str, text: Path) -> None:
    """One reference for both: the checkpoint's own weights, in `transformers` and fp32."""
    windows, peer_logprobs = peer.logprobs(gguf, text, WINDOWS, WINDOW)
    oracle = AutoModelForCausalLM.from_pretrained(setting.checkpoint(model), dtype=torch.float32)
    positions, own, other = range(WINDOW // 2, WINDOW - 1), 0.0, 0.0
    for tokens, peer_rows in zip(windows, peer_logprobs, strict=True):
        expected = oracle(tokens[None], logits_to_keep=torch.tensor(positions)).logits[0]
        rows = ours.logprobs(engine, tokens.tolist(), positions)
        # The peer's file reaches only this far below each row's best, so cut all three there.
        expected, rows = (x.maximum(x.amax(-1, True) - 16) for x in (expected, rows))
        own += float(divergence(expected, rows).mean()) / len(windows)
        other += float(divergence(expected, peer_rows).mean()) / len(windows)
    print(
        f"Mean KL on {len(windows)} windows: {own:.5f} against {other:.5f}, {own / other:.2f}x; "
        f"target at most 1.1x: {setting.verdict(own <= 1.1 * other)}"
    )


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's test split, to measure KL on")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures KL alone")
    arguments = parser.parse_args()
    if arguments.text and not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    setting.print_machine()
    peer = LlamaCpp(arguments.work)
    gguf = peer.gguf(arguments.model, "Q8_0")
    with closing(
        Engine.open(arguments.model, Options.parse(weights="q8", speculation="off"))
    ) as engine:
        if arguments.rounds:
            compare_speed(engine, peer, gguf, arguments.rounds)
        if arguments.text:
            compare_quality(engine, peer, gguf, arguments.model, arguments.text)


if __name__ == "__main__":
    main()
