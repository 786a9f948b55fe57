"""GGUF files, against the `gguf` library and `transformers`."""

import json
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from support import gguf_files, tiny, tuning
from support.driving import greedy, prompt_logprobs, signature
from support.gguf_files import small_model as small
from support.marks import thorough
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
KINDS = [kind for kind in KINDS if kind in GGMLQuantizationType.__members__]
FIRST_KINDS = ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1", "F16", "MXFP4"]
LOW_BIT_KINDS = [kind for kind in KINDS if kind.startswith(("Q1", "Q2", "Q3", "TQ", "IQ"))]
MIXTURE = {"moe_intermediate_size": 256, "norm_topk_prob": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def logprobs(model, **options):
    with LLM(model, kv_cache="f32", **options) as llm:
        return prompt_logprobs(llm, TOKENS.tolist(), tiny.VOCAB_SIZE)


def each_of(kinds, model):
    """For `write`, so that no kind's turn falls to a vector alone."""
    turns = cycle(kinds)
    return [next(turns) if each.dim() > 1 else "F32" for each in model.parameters()]


def steadied(model):
    """Random blocks are large, and would make attention turn on the last bit."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data *= 0.1
    return model


@pytest.mark.parametrize(
    ("family", "config", "kinds"),
    [
        ("llama", {"tie_word_embeddings": True}, FIRST_KINDS),
        ("qwen3_moe", MIXTURE, FIRST_KINDS),
        ("llama", {"num_hidden_layers": 3}, LOW_BIT_KINDS),
        *(thorough("qwen3_moe", MIXTURE, [kind]) for kind in LOW_BIT_KINDS),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_logprobs_are_those_of_the_rounded_model(family, config, kinds, path):
    model = steadied(small(family, **config))
    gguf_files.write(model, path, each_of(kinds, model) if family == "llama" else kinds)
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(logprobs(path, activations="fp32"), expected, rtol=0, atol=1e-4)
    # The median, since rounding may turn a router's choice.
    error = (logprobs(path) - expected).abs().median() / expected.std()
    assert 1e-4 < error < 0.02


def test_the_tokenizer_and_the_template_are_the_files(path):
    with LLM(gguf_files.write(small(), path)) as llm:
        (reply,) = llm.chat([{"role": "user", "content": "STORY"}], greedy(1))
    assert reply.prompt_token_ids.count(tiny.BOS) == 1
    assert reply.prompt_token_ids[7:10] == tiny.word_ids("ST", "OR", "Y")


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("qwen2", {}), ("qwen3_moe", MIXTURE)], ids=str
)
def test_fused_tensors_change_no_bit(family, config, path):
    apart = gguf_files.write(small(family, **config), path.with_name("apart.gguf"))
    gguf_files.write(small(family, **config), path, fuse=True)
    assert b"attn_qkv" in (data := path.read_bytes())
    assert (b"ffn_gate_up_exps" in data, b"attn_qkv.bias" in data) == (
        family == "qwen3_moe",
        family == "qwen2",
    )
    assert signature(path) == signature(apart)


def test_a_fused_tensor_that_does_not_suit_the_keys_is_refused(path):
    gguf_files.write(small(), path, extra={"blk.0.attn_qkv.weight": np.ones((8, 256), np.float32)})
    with pytest.raises(OutsizeError, match=r"attn_qkv\.weight does not suit"):
        LLM(path)


def test_lora_learns_over_low_bit_types_as_in_transformers(path, tmp_path, fixed_rates):
    gguf_files.write(model := steadied(small()), path, each_of(LOW_BIT_KINDS, model))
    rows, options = tuning.chats(2), {"batch_size": 2, "max_steps": 3, "lr": 0.01}
    with LLM(path) as llm:
        tokenizer = llm.get_tokenizer()
    expected, *_ = tuning.reference_run(
        tuning.with_adapter(model, 4, 8), tokenizer, rows, **options
    )
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.05
    for activations, tolerance in ("fp32", 1e-3), ("auto", 0.03):
        out = tmp_path / activations
        outsize.train(
            path, rows, out, lora_rank=4, lora_alpha=8, activations=activations, **options
        )
        for found, wanted in zip(tuning.metrics(out), expected, strict=True):
            for key in "loss", "grad_norm":
                assert found[key] == pytest.approx(wanted[key], rel=tolerance)


def test_our_own_formats_refuse_fp32_activations(path):
    with pytest.raises(OutsizeError, match="Leave out --activations fp32"):
        LLM(gguf_files.write(small(), path), weights="q8", activations="fp32")


def test_blocks_stay_as_they_are_unless_asked(path, tmp_path):
    gguf_files.write(model := small(num_hidden_layers=4), path, each_of(KINDS, model))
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
    exact = {"kv_cache": "f32", "activations": "fp32"}  # As the merged checkpoint has.
    tokens, logprob = signature(out, **exact)
    assert signature(tmp_path / "merged", kv_cache="f32") == (
        tokens,
        pytest.approx(logprob, abs=0.01),
    )
    assert logprob != signature(path, **exact)[1]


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
    with pytest.raises(OutsizeError, match="is of type 26"):
        LLM(gguf_files.write(small(), path, extra={"counts": np.ones(4, np.int32)}))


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
