"""GGUF files, against the `gguf` library and `transformers`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import gguf_files, tiny, tuning
from support.driving import greedy, prompt_logprobs, signature
from tokenizers import Tokenizer

import outsize
from outsize import LLM, OutsizeError
from outsize.checkpoint.gguf.vocabulary import tokenizer_files
from outsize.formats.layouts import FORMATS
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

TOKENS = torch.randint(tiny.VOCAB_SIZE, [70], generator=torch.Generator().manual_seed(0))
KINDS = [format.name.upper() for format in FORMATS.values() if format.gguf and format.scales]


def small(family="llama", **config):
    return tiny.random_model(family, **gguf_files.SHAPE | {"num_hidden_layers": 2} | config)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"moe_intermediate_size": 256, "norm_topk_prob": True}),
    ],
)
def test_logprobs_are_those_of_the_rounded_model(family, config, path):
    model = small(family, **config)
    gguf_files.write(model, path, ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1", "F16", "MXFP4"])
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0, :-1].log_softmax(-1)
    with LLM(path, kv_cache="f32", activations="fp32") as llm:
        found = prompt_logprobs(llm, TOKENS.tolist(), tiny.VOCAB_SIZE)
        (reply,) = llm.chat([{"role": "user", "content": "STORY"}], greedy(1))
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-3)
    assert reply.prompt_token_ids.count(tiny.BOS) == 1
    assert reply.prompt_token_ids[7:10] == tiny.word_ids("ST", "OR", "Y")


def test_blocks_stay_as_they_are_unless_asked(path, tmp_path):
    gguf_files.write(small(num_hidden_layers=4), path, [*KINDS, "F32"])
    files = ModelFiles(str(path), Options.parse())
    foreseen = {weight.name: weight.format.name for weight in files.model.weights}
    assert {name: tensor.format for name, tensor in files.packed().tensors.items()} == foreseen
    assert set(foreseen.values()) == {"f32", *map(str.lower, KINDS)}
    assert signature(loading.pack(files, tmp_path / "packed")) == signature(path)
    rounded = ModelFiles(str(path), Options.parse(weights="q8")).packed()
    assert {tensor.format for tensor in rounded.tensors.values()} == {"f32", "q8"}


def test_sampling_defaults_are_the_files(path, call):
    sampling = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "penalty_repeat": 1.05}
    with LLM(gguf_files.write(small(), path, sampling=sampling)) as llm:
        assert llm.get_default_sampling_params() == outsize.SamplingParams(
            temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05
        )
    replies = {call("run", path, "STORY", "--max-tokens", 8, "--seed", n).out for n in (0, 1)}
    assert len(replies) == 2


def test_the_cache_finds_it_by_a_link(path, call, monkeypatch):
    """The Hub's client keeps its files behind links."""
    path.with_name("link.gguf").symlink_to(gguf_files.write(small(), path))
    monkeypatch.chdir(path.parent)
    folder = call("pack", "link.gguf").out.strip()
    assert call("cache", "remove", "link.gguf").code == 0
    assert not Path(folder).exists()


def test_a_split_model_opens_from_any_part(path):
    expected = signature(gguf_files.write(small(), path))
    gguf_files.write(small(), path.with_name("parts.gguf"), split_max_tensors=8)
    first, second, third = sorted(path.parent.glob("parts-*"))
    assert signature(second) == signature(first) == expected
    third.unlink()
    with pytest.raises(OutsizeError, match=third.name):
        LLM(first)


def test_an_adapter_trains_over_it_and_merges(path, tmp_path, call, fixed_rates):
    gguf_files.write(small(), path, ["Q4_0"])
    out = outsize.train(path, tuning.chats(4), tmp_path / "out", lora_rank=4, max_steps=2, lr=0.01)
    assert call("merge", path, out, "--out", tmp_path / "merged").code == 0
    tokens, logprob = signature(out, kv_cache="f32")
    assert signature(tmp_path / "merged", kv_cache="f32") == (
        tokens,
        pytest.approx(logprob, abs=0.01),
    )
    assert logprob != signature(path, kv_cache="f32")[1]


def test_its_small_files_are_made_again_if_they_or_it_change(path, cache_dir):
    expected = signature(gguf_files.write(small(), path))
    next(cache_dir.glob("gguf/*/config.json")).write_text("{}")
    assert signature(path) == expected
    assert signature(gguf_files.write(small(rms_norm_eps=0.5), path)) != expected


def test_what_cannot_run_is_named(path):
    with pytest.raises(OutsizeError, match="There is no file"):
        LLM(path)
    gguf_files.write(small(), path, extra={"blk.1.novelty.weight": np.ones(4, np.float32)})
    with pytest.raises(OutsizeError, match="novelty"):
        LLM(path)
    data = gguf_files.write(small(), path).read_bytes()
    for spoilt, message in [
        (data[:-100], "cut short, before the end of"),
        (data[:300], "damaged or cut short"),
        (b"version https://git-lfs", "git lfs pull"),
        (data.replace(b"llama", b"mamba"), "'mamba' is not supported"),
        (data.replace(b"llama-bpe", b"other-bpe"), "'other-bpe' is not supported"),
        (data.replace(b"block_count", b"block_caunt"), "lacks 'llama.block_count'"),
    ]:
        path.write_bytes(spoilt)
        with pytest.raises(OutsizeError, match=message):
            LLM(path)
    with pytest.raises(OutsizeError, match="is type 34, which is not supported"):
        LLM(gguf_files.write(small(), path, ["TQ1_0"]))


def test_sentence_pieces_merge_by_score_and_fall_back_to_bytes():
    pieces = {"<s>": 0, "▁": -9, "a": -9, "b": -9, "ab": -2, "▁a": -1, "<0xC3>": 0, "<0xA9>": 0}
    keys = {
        "model": "llama",
        "tokens": list(pieces),
        "scores": list(pieces.values()),
        "token_type": [3, 1, 1, 1, 1, 1, 6, 6],
        "bos_token_id": 0,
    }
    files = tokenizer_files(
        {"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )
    tokenizer = Tokenizer.from_str(files["tokenizer.json"])
    encoded = tokenizer.encode("ababé")
    assert encoded.tokens == ["<s>", "▁a", "b", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.ids) == "ababé"
    assert json.loads(files["tokenizer_config.json"])["bos_token"] == "<s>"
