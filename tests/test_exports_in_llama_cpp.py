"""llama.cpp itself runs what is exported, if a benchmark has built it: `benchmarks/export.py`."""

import os
import random
from pathlib import Path

import pytest
from support import exporting, tiny
from support.exporting import logprobs, random_adapter

import outsize
from benchmarks.llama_cpp import LlamaCpp
from outsize.checkpoint.gguf.names import locate
from outsize.exporting.layout import EMBEDDING
from outsize.exporting.lora import is_ignored

WORK, WINDOW = Path(os.environ.get("OUTSIZE_BENCHMARKS", "build/benchmarks")).absolute(), 96
pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not LlamaCpp.is_built(WORK, "llama-perplexity"), reason="No llama.cpp"),
]


def architecture_of(path):
    return exporting.values_of(path)["general.architecture"]


def assert_it_gives(model, path, *options):
    """What Outsize makes of `model`, from the same tokens."""
    text = "".join(random.Random(0).choices("abcdefgh é.\n", k=3 * WINDOW))
    (sample := path.with_suffix(".txt")).write_text(text)
    exact = "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"
    (tokens,), (theirs,) = LlamaCpp(WORK).logprobs(path, sample, 1, WINDOW, *exact, *options)
    assert tokens.tolist() == tiny.tokenizer().encode(text)[:WINDOW]
    ours = logprobs(model, tokens.tolist(), max_model_len=640)[WINDOW // 2 :]
    # Its file reaches only this far below each row's best.
    ours = ours.maximum(ours.amax(-1, True) - 16)
    # Its GELU is a table of F16, whose errors may send a few tokens to other experts.
    assert (ours - theirs).abs().mean(-1).median() < (
        1e-2 if "gemma" in architecture_of(path) else 2e-3
    )


@pytest.mark.parametrize("case", exporting.CASES)
def test_a_model(case, save, tmp_path):
    folder = save(exporting.model_of(case))
    assert_it_gives(folder, outsize.export(folder, tmp_path / "model.gguf"))


@pytest.mark.parametrize("case", exporting.CASES)
def test_a_lora(case, save, tmp_path):
    folder = save(exporting.model_of(case))
    path = outsize.export(folder, tmp_path / "model.gguf")
    architecture = architecture_of(path)

    def needs_merging(name):
        return (tensor := locate(name, ())[0]) == EMBEDDING or is_ignored(architecture, tensor)

    adapter = random_adapter(folder, tmp_path / "adapter", leave_out=needs_merging)
    assert_it_gives(adapter, path, "--lora", outsize.export(adapter, tmp_path / "lora.gguf"))


def test_a_qwen3_5_file_with_its_key_heads_repeated(save, tmp_path):
    path = outsize.export(save(exporting.model_of("qwen3_5")), tmp_path / "model.gguf")
    adapter = random_adapter(path, tmp_path / "adapter", ["attention"])
    assert_it_gives(adapter, outsize.export(adapter, tmp_path / "merged.gguf", merge=True))
