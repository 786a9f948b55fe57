"""Checkpoints as people have them, sound and not."""

import codecs
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.driving import edit_json, signature

from outsize import LLM, OutsizeError


@pytest.fixture
def folder(save):
    return save(tiny.random_model())


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")


def test_shards_give_the_same_model(save, folder):
    sharded = save(tiny.random_model(), max_shard_size="100KB")
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert signature(sharded) == signature(folder)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(save):
    folder = save(tiny.random_model(tie_word_embeddings=True))
    expected, table = signature(folder), "model.embed_tokens.weight"
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t[table]}))
    assert signature(folder) == expected
    edit_tensors(folder, lambda t: t.pop(table))
    assert signature(folder) == expected
    edit_tensors(folder, lambda t: t.update({table: t["lm_head.weight"] + 1}))
    for weights in "original", "q8":
        with pytest.raises(OutsizeError, match="two different"):
            LLM(folder, weights=weights)


def test_tensors_keep_their_own_type_whatever_the_config_says(folder):
    expected = signature(folder)
    edit_json(folder / "config.json", dtype="bfloat16")
    edit_tensors(folder, lambda t: t.update({"rotary_emb.inv_freq": torch.arange(3)}))
    assert signature(folder) == expected


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}"),
        (lambda t: t.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda t: t.update({UP: t[UP][1:]}), f"{UP} .* has shape"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} .* is I8"),
    ],
    ids=["missing", "no head", "shape", "type"],
)
def test_a_wrong_tensor_is_refused_by_name_before_packing(folder, cache_dir, edit, complaint):
    edit_tensors(folder, edit)
    for weights in "original", "q8":
        with pytest.raises(OutsizeError, match=complaint):
            LLM(folder, weights=weights)
    assert not list(cache_dir.rglob("weights.outsize"))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda data: data[:-1], "cut short, before the end of model.norm.weight"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:8] + b"[" + data[9:], "header is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["one byte", "in the header", "empty", "header", "pointer"],
)
def test_a_spoilt_file_is_refused_by_name(folder, spoil, complaint):
    path = folder / "model.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(OutsizeError, match=f"model.safetensors.*{complaint}"):
        LLM(folder)


def test_a_missing_shard_is_named(save):
    folder = save(tiny.random_model(), max_shard_size="100KB")
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(OutsizeError, match=f"lacks {shard.name}"):
        LLM(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "elsewhere")
    index = {"weight_map": {UP: "../elsewhere"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(OutsizeError, match="its own folder"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model.safetensors", "no safetensors weights"),
        ("config.json", "no config.json"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_a_missing_file_is_named(folder, name, complaint):
    (folder / name).unlink()
    with pytest.raises(OutsizeError, match=complaint):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
        ({"architectures": ["LlamaForTokenClassification"]}, "does not generate"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
    ids=str,
)
def test_a_config_that_cannot_run_is_explained(folder, changes, complaint):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(OutsizeError, match=complaint):
        LLM(folder)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF"],
)
def test_files_as_editors_save_them(folder, resave):
    def chat():
        with LLM(folder) as llm:
            (result,) = llm.chat([{"role": "user", "content": "Hi"}])
        return result.prompt_token_ids, signature(folder)

    expected = chat()
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(resave(path.read_text()))
    assert chat() == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ram": "12"}, "--ram must be a size with a unit"),
        ({"weights": "q5"}, "original, q8, q4"),
        ({"kv_cache": "q4"}, "f16, f32"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"vram": "1GiB", "device": "cpu"}, "cannot go with --device cpu"),
        ({"max_model_len": 641}, "641.*640"),
        ({"disk": "100KB", "weights": "q8"}, "--disk is 98 KiB"),
    ],
    ids=str,
)
def test_a_bad_option_is_explained(tiny_folder, options, complaint):
    with pytest.raises(OutsizeError, match=complaint):
        LLM(tiny_folder, **options)


def test_a_second_start_recalls_what_transformers_said_unless_that_is_damaged(save, cache_dir):
    cache_dir.mkdir()
    expected = signature(folder := save(tiny.random_model()))
    with (
        mock.patch("transformers.AutoConfig.for_model", side_effect=AssertionError),
        mock.patch("transformers.AutoTokenizer.from_pretrained", side_effect=AssertionError),
    ):
        assert signature(folder) == expected
    answers = list(cache_dir.glob("answers/*"))
    assert len(answers) == 2
    for path in answers:
        path.write_text(path.read_text().replace("e-06", "e-01").replace("Backend", "Bookend"))
    assert signature(folder) == expected
