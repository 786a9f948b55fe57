"""Embeddings and scores, against `sentence-transformers`."""

import codecs
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import embedders, tiny
from support.driving import edit_json, greedy, ids, smallest_budget
from support.embedders import TEXTS, save_plain, save_with_modules, vectors

import outsize
from outsize import LLM, OutsizeError

PAIRS = [(query, text) for query in (TEXTS[0], TEXTS[-1][:999]) for text in TEXTS]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_with_modules(tmp_path_factory.mktemp("bert"))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=0)


def scores(llm, pairs=PAIRS, **options):
    return [each.outputs.score for each in llm.score(*zip(*pairs, strict=True), **options)]


@pytest.mark.parametrize(
    ("family", "mode"),
    [("bert", "mean_tokens"), ("xlm-roberta", "cls_token"), ("qwen3", "lasttoken")],
)
def test_published_layouts(family, mode, tmp_path):
    folder = save_with_modules(tmp_path / "model", family, mode)
    if family == "qwen3":  # As Qwen3-Embedding has it, though its tensors are the bare model's.
        edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    theirs = SentenceTransformer(str(folder), device="cpu")
    with LLM(folder, kv_cache="f32") as llm:
        assert_close(vectors(llm), theirs.encode(TEXTS))
        assert_close(vectors(llm, prompt_name="query"), theirs.encode_query(TEXTS))
        shortened = theirs.encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
        assert_close(vectors(llm, dimensions=9), shortened)
        cosines = theirs.encode_document(TEXTS) @ theirs.encode_query(TEXTS[0])
        assert_close(scores(llm, PAIRS[: len(TEXTS)]), cosines)
        with pytest.raises(OutsizeError, match="does not generate text"):
            llm.generate("Hello")


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_every_mode_and_module_as_it_is_saved_now(family, tmp_path):
    body = modules.Transformer(str(save_plain(tmp_path / "plain", family)), max_seq_length=90)
    pooling = modules.Pooling(72, modules.Pooling.POOLING_MODES[::-1], include_prompt=False)
    layers = modules.Normalize(), modules.Dense(6 * 72, 30), modules.Dense(30, 20, False, None)
    prompts = {"prompts": {"own": "so, "}, "default_prompt_name": "own", "truncate_dim": 15}
    theirs = SentenceTransformer(modules=[body, pooling, *layers], device="cpu", **prompts)
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    texts = list(filter(None, TEXTS))
    with LLM(tmp_path / "model", kv_cache="f32") as llm:
        assert_close(vectors(llm, texts), theirs.encode(texts))
        assert_close(vectors(llm, texts, prompt=""), theirs.encode(texts, prompt=""))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_rerankers(family, tmp_path):
    folder = save_plain(tmp_path / "model", family, scores=True)
    if family == "bert":
        identity = "torch.nn.modules.linear.Identity"
        edit_json(folder / "config.json", sbert_ce_default_activation_function=identity)
    with LLM(folder, kv_cache="f32") as llm:
        assert_close(scores(llm), CrossEncoder(str(folder), device="cpu").predict(PAIRS))
        with pytest.raises(OutsizeError, match="makes no embeddings"):
            llm.embed("a")


def test_a_reranker_that_answers_yes_or_no(tmp_path):
    folder = tiny.save(tiny.random_model("qwen3"), tmp_path / "plain")
    (tokenizer := tiny.tokenizer()).add_tokens(["yes", "no"])
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    (theirs := CrossEncoder(str(folder), device="cpu")).save(str(tmp_path / "model"))
    with LLM(tmp_path / "model", kv_cache="f32") as llm:
        assert_close(scores(llm, PAIRS[:5]), theirs.predict(PAIRS[:5]))
        with pytest.raises(OutsizeError, match="Shorten"):
            scores(llm, PAIRS[-1:])


def test_old_tensor_names_a_bare_vocabulary_and_byte_order_marks(bert, tmp_path):
    folder = save_with_modules(tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    old = {"bert." + name.replace("Norm.weight", "Norm.gamma"): x for name, x in tensors.items()}
    save_file(old | {"bert.embeddings.position_ids": torch.arange(9)}, path)
    words = embedders.tokenizer("bert").get_vocab()
    (folder / "vocab.txt").write_text("\n".join(sorted(words, key=words.get)))
    (folder / "tokenizer.json").unlink()
    for name in "modules.json", "1_Pooling/config.json", "sentence_bert_config.json":
        (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())
    with LLM(bert) as clean, LLM(folder) as llm:
        assert vectors(llm) == vectors(clean)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_the_bits_are_the_same_whatever_the_batch_budget_or_threads(family, tmp_path):
    folder, rng = save_with_modules(tmp_path / "model", family), random.Random(0)
    texts = ["the start, " * 4 + "a b " * rng.randrange(40) for _ in range(30)]
    with LLM(folder) as llm:
        alone = [vectors(llm, text)[0] for text in texts]
        assert vectors(llm, texts) == alone
    ram = smallest_budget(lambda ram: LLM(folder, ram=ram, max_model_len=160))
    with LLM(folder, ram=ram, max_model_len=160, threads=2) as llm:
        assert vectors(llm, texts) == alone
        assert llm._engine.runner.store.weights.streamed_bytes


def test_a_packed_copy_keeps_its_pooling(bert, tmp_path, call):
    assert call("pack", bert, "--weights=q8", "--out", tmp_path / "packed").code == 0
    with LLM(tmp_path / "packed") as packed, LLM(bert) as llm:
        np.testing.assert_allclose(vectors(packed), vectors(llm), atol=0.03)


@pytest.mark.parametrize(("family", "is_reranker"), [("bert", True), ("qwen3", False)])
def test_the_head_is_that_of_a_model_which_is_packed_as_it_opens(family, is_reranker, tmp_path):
    folder = save_plain(tmp_path / "model", family, is_reranker)
    with LLM(folder, weights="q8") as packed, LLM(folder) as llm:
        np.testing.assert_allclose(scores(packed), scores(llm), atol=0.05)


def test_a_tied_model_embeds_and_generates_in_the_same_steps(tmp_path):
    folder = save_with_modules(tmp_path / "model", "qwen3", "lasttoken", tie_word_embeddings=True)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    with LLM(folder) as llm:
        alone, reply = vectors(llm), llm.generate("Hi", greedy(ignore_eos=True))[0].outputs[0]
        first = next(stream := llm.stream("Hi", greedy(ignore_eos=True)))
        assert vectors(llm) == alone
        assert [token for each in (first, *stream) for token in each.token_ids] == reply.token_ids


def test_truncation_and_token_ids(bert):
    with LLM(bert) as llm:
        (whole,), (short,) = llm.embed(TEXTS[-1]), llm.embed(TEXTS[-1], truncate=7)
        assert (len(whole.prompt_token_ids), len(short.prompt_token_ids)) == (150, 7)
        assert llm.embed(ids(whole.prompt_token_ids))[0].outputs == whole.outputs
        assert llm.embed(TEXTS[-1] * 10_000)[0].outputs == whole.outputs
        for options, complaint in [
            ({"truncate": False}, "over 150 tokens"),
            ({"truncate": 2}, "no room"),
            ({"dimensions": 73}, "from 1 to 72"),
            ({"prompt_name": "x"}, "query, document"),
            ({"prompt": "\ud800"}, "not valid UTF-8"),
        ]:
            with pytest.raises(OutsizeError, match=complaint):
                llm.embed(TEXTS[-1], **options)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("modules.json", [{"type": "x.LSTM", "path": "1_LSTM"}], "LSTM module"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "folder beside it"),
        ("modules.json", {"type": 1}, "must list modules"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode must be"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not among"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(name, content, complaint, tmp_path):
    (save_with_modules(tmp_path / "model") / name).write_text(json.dumps(content))
    with pytest.raises(OutsizeError, match=complaint):
        LLM(tmp_path / "model")


def test_the_wrong_kind_of_model_is_named(bert, tiny_folder, tmp_path, call):
    with LLM(tiny_folder) as llm, pytest.raises(OutsizeError, match="only generates text"):
        llm.embed("a")
    with pytest.raises(OutsizeError, match="does not generate"):
        outsize.train(bert, [{"text": "a b"}], tmp_path / "out")
    for words in ["run", bert, "Hi"], ["export", bert, "--out", tmp_path / "x.gguf"]:
        assert "does not generate" in call(*words).err
    with pytest.raises(OutsizeError, match="3 labels"):
        LLM(save_plain(tmp_path / "classifier", scores=True, num_labels=3))


@pytest.mark.hub
@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_real_models(name):
    with LLM(name) as llm:
        if name.startswith("cross"):
            ours, theirs = scores(llm), CrossEncoder(name, device="cpu").predict(PAIRS)
        else:
            ours, theirs = vectors(llm), SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
