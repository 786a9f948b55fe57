"""Embeddings and scores against `sentence-transformers`: how close, and how fast."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import setting
from outsize import LLM

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH_SIZES, GAP, SPEEDUP = (4, 8, 16, 32, 64), 1e-4, 1.3
QUERY = "Which roles did the actor play in the theatre?"


def passages(path: Path, count: int) -> list[str]:
    """From 3 to 200 words, with as many short ones as long."""
    words, rng = path.read_text().split(), random.Random(0)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[at : at + int(3 * (200 / 3) ** rng.random())]) for at in starts]


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(
    ours: Callable[[], object], theirs: Callable[[int], np.ndarray], count: int, rounds: int
) -> None:
    gap = np.abs(np.array(ours()) - theirs(32)).max()
    size = min(BATCH_SIZES, key=lambda size: timed(lambda: theirs(size)))
    times = [(timed(ours), timed(lambda: theirs(size))) for _ in range(rounds)]
    own, other = (count / statistics.median(each) for each in zip(*times, strict=True))
    ratios = sorted(b / a for a, b in times)
    print(
        f"  The largest difference is {gap:.1e}; target {GAP}: {setting.verdict(gap <= GAP)}\n"
        f"  {own:.0f} texts/s against {other:.0f} in batches of {size}: "
        f"{(ratio := statistics.median(ratios)):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
        f"target {SPEEDUP}: {setting.verdict(ratio >= SPEEDUP)}",
        flush=True,
    )


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--text", type=Path, required=True, help="to cut the texts from")
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    setting.print_machine()
    texts = passages(given.text, given.texts)
    print(EMBEDDER)
    with LLM(EMBEDDER) as llm:
        embedder = SentenceTransformer(EMBEDDER, device="cpu")
        compare(
            lambda: [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)],
            lambda size: embedder.encode(texts, batch_size=size),
            *(len(texts), given.rounds),
        )
    print(RERANKER)
    with LLM(RERANKER) as llm:
        reranker = CrossEncoder(RERANKER, device="cpu")
        compare(
            lambda: [each.outputs.score for each in llm.score(QUERY, texts, use_tqdm=False)],
            lambda size: reranker.predict([(QUERY, text) for text in texts], batch_size=size),
            *(len(texts), given.rounds),
        )


if __name__ == "__main__":
    main()
