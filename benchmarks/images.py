"""Replies about ten photographs, against those of `transformers`: their tokens and their times.

The photographs are those that scikit-image ships. Each side is timed from a decoded picture to the
end of its greedy reply, and the two take turns. The peer has a process of its own, and is timed at
whichever of its settings is fastest on the first. The replies to match are those that it gives in
fp32. Then a second question is asked about each picture, which must not be encoded again.
"""

import io
import multiprocessing
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from benchmarks import setting
from outsize import LLM, SamplingParams
from outsize.system.processor import Processor

MODEL, RELEASE = "HuggingFaceTB/SmolVLM-256M-Instruct", "0.26.0"
FIRST, SECOND = "Describe this image.", "What is the main colour in it?"
PICTURES = (
    "text.png", "page.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png",
    "coins.png", "hubble_deep_field.jpg", "astronaut.png", "camera.png",
)  # fmt: skip

# The peer's process keeps its freed memory, or it would fault in every large tensor anew.
KEPT_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


class Settings(NamedTuple):
    """The peer's."""

    dtype: str
    attention: str

    def __str__(self) -> str:
        return f"{self.dtype} with {self.attention}"


class Reply(NamedTuple):
    """One side's, with its prompt's tokens."""

    prompt: list[int]
    tokens: list[int]
    seconds: float


def pictures(work: Path) -> list[Image.Image]:
    folder, pattern = work / "pictures", f"scikit_image-{RELEASE}-*.whl"
    if not any(folder.glob(pattern)):
        only_it = "--no-deps", "--only-binary", ":all:", "--dest", str(folder)
        command = [sys.executable, "-m", "pip", "download", *only_it, f"scikit-image=={RELEASE}"]
        subprocess.run(command, check=True)
    with zipfile.ZipFile(next(folder.glob(pattern))) as wheel:
        files = [io.BytesIO(wheel.read(f"skimage/data/{name}")) for name in PICTURES]
    return [Image.open(file).convert("RGB") for file in files]


def asking(picture: Image.Image, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def peer_settings() -> list[Settings]:
    """Without instructions for it, bf16 is several times slower, so it is not tried."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    types = ["float32"] + ["bfloat16"] * bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})
    return [Settings(dtype, attention) for dtype in types for attention in ("sdpa", "eager")]


@lru_cache(2)
def _peer(folder: Path, settings: Settings) -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText, AutoProcessor, logging

    logging.disable_progress_bar()
    torch.set_num_threads(Processor.detect().threads)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=settings.dtype, attn_implementation=settings.attention
    )
    return model, AutoProcessor.from_pretrained(folder)


def theirs(folder: Path, settings: Settings, picture: Image.Image, tokens: int) -> Reply:
    model, processor = _peer(folder, settings)
    started = time.perf_counter()
    text = processor.apply_chat_template(asking(picture, FIRST), add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    with torch.inference_mode():
        (out,) = model.generate(**inputs, max_new_tokens=tokens, do_sample=False).tolist()
    length = inputs["input_ids"].shape[1]
    return Reply(out[:length], out[length:], time.perf_counter() - started)


def ours(llm: LLM, messages: list[dict[str, Any]], tokens: int) -> Reply:
    started = time.perf_counter()
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)
    seconds = time.perf_counter() - started
    return Reply(list(result.prompt_token_ids), list(result.outputs[0].token_ids), seconds)


def comparison(own: Reply, expected: Reply) -> str:
    if own.prompt != expected.prompt:
        return "ANOTHER PROMPT"
    if own.tokens == expected.tokens:
        return f"the same {len(own.tokens)} tokens"
    pairs = enumerate(zip(own.tokens, expected.tokens, strict=False))
    return f"DIFFERENT from token {next((n for n, (a, b) in pairs if a != b), 'the last')}"


def main() -> None:
    parser = setting.parser(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--count", type=int, default=len(PICTURES), help="of the pictures")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    parser.add_argument("--kv-cache", default="f32", help="ours (default: the peer's, f32)")
    arguments = parser.parse_args()
    setting.print_machine()
    folder, every = setting.checkpoint(arguments.model), pictures(arguments.work)
    os.environ.update(KEPT_HEAP)
    same, again, totals = 0, 0, [0.0, 0.0]
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
        LLM(arguments.model, device="cpu", kv_cache=arguments.kv_cache) as llm,
    ):
        trials = {
            each: peer.submit(theirs, folder, each, every[0], arguments.tokens).result().seconds
            for each in reversed(peer_settings())  # The likeliest comes last, when all is warm.
        }
        print("The peer's trial:", ", ".join(f"{x} {took:.1f} s" for x, took in trials.items()))
        best, encoder = min(trials, key=trials.__getitem__), llm._engine.images
        assert encoder
        for name, picture in zip(PICTURES[: arguments.count], every, strict=False):
            timed = expected = peer.submit(theirs, folder, best, picture, arguments.tokens).result()
            if best != (exact := best._replace(dtype="float32")):
                expected = peer.submit(theirs, folder, exact, picture, arguments.tokens).result()
            own, encoded = ours(llm, asking(picture, FIRST), arguments.tokens), encoder.encoded
            second = ours(llm, asking(picture, SECOND), 1)
            same += own[:2] == expected[:2]
            again += encoder.encoded - encoded
            totals = [totals[0] + own.seconds, totals[1] + timed.seconds]
            print(
                f"{name}, a prompt of {len(own.prompt):,}: {comparison(own, expected)}, in "
                f"{own.seconds:.1f} s against {timed.seconds:.1f}. A second question's first token "
                f"takes {second.seconds:.2f} s.",
                flush=True,
            )
    count = len(PICTURES[: arguments.count])
    print(f"The same replies, {same} of {count}: {setting.verdict(same == count)}")
    print(
        f"{totals[0]:.0f} s against {totals[1]:.0f} s for transformers in {best}, which is "
        f"{totals[1] / totals[0]:.2f} times as fast: {setting.verdict(totals[0] < totals[1])}"
    )
    print(f"Pictures encoded again for a second question, {again}: {setting.verdict(not again)}")


if __name__ == "__main__":
    main()
