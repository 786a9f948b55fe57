"""Tokenizers that go into a GGUF file's keys, and come back with the same tokens."""

import random
from itertools import combinations

import pytest
from tokenizers import (
    AddedToken,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from outsize import OutsizeError
from outsize.checkpoint.gguf.vocabulary import PATTERNS, pre_tokenizer, tokenizer_files
from outsize.exporting.vocabulary import _SAMPLE, vocabulary_keys
from outsize.text.tokenizer import Tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
SIZE = 420
_PIECES = [
    "the",
    "an",
    "12",
    "345",
    "It's",
    "THE",
    "\n",
    "\t",
    ".",
    "?!",
    "é",
    "語",
    "🙂",
    "camelCase",
    "/",
] + [" "] * 9


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(_PIECES, k=rng.randint(1, 20))) for _ in range(count)]


def byte_level(cutter, whole_words=False):
    backend = Backend(models.BPE(ignore_merges=whole_words))
    backend.pre_tokenizer, backend.decoder = cutter, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts(200, 0), trainer)
    return backend


def by_pieces(prefixed):
    """As `transformers` makes of a SentencePiece model: any two pieces merge into a third."""
    words = [
        "▁t",
        "th",
        "he",
        "the",
        "▁the",
        "an",
        "▁a",
        "▁an",
        "12",
        "▁▁",
        "▁▁▁▁",
        "ca",
        "el",
        "me",
        "Ca",
        "se",
        "as",
        "ase",
        "TH",
    ]
    random.Random(0).shuffle(words)
    letters = sorted(set("".join(words)))
    pieces = [*SPECIAL, *(f"<0x{n:02X}>" for n in range(256)), *letters, *words]
    cuts = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    ids = {piece: number for number, piece in enumerate(pieces)}
    backend = Backend(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return backend


def keys_for(backend, folder, architecture="llama"):
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    keys = vocabulary_keys(Tokenizer(folder, list(folder.iterdir())), SIZE, architecture)
    return keys | {"general.architecture": architecture}


def assert_same_tokens(backend, keys):
    again = Backend.from_str(tokenizer_files(keys)["tokenizer.json"])
    for text in [*texts(100, 1), "a<think>the</s>"]:
        assert again.encode(text).ids == backend.encode(text).ids


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_SMOLLM = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2])


@pytest.mark.parametrize(
    ("cutter", "whole_words", "architecture", "name"),
    [
        (_GPT2, False, "llama", "gpt-2"),
        (_SMOLLM, False, "llama", "smollm"),
        (_SMOLLM, False, "granite", "refact"),
        (pre_tokenizer("llama3"), True, "llama", "llama-bpe"),
        (pre_tokenizer("llama3"), False, "phi3", "dbrx"),
        (pre_tokenizer("tekken"), True, "llama", "tekken"),
        (pre_tokenizer("qwen2"), False, "qwen3", "qwen2"),
        (pre_tokenizer("qwen35"), False, "qwen35", "qwen35"),
    ],
)
def test_byte_level(cutter, whole_words, architecture, name, tmp_path):
    keys = keys_for(backend := byte_level(cutter, whole_words), tmp_path, architecture)
    assert keys["tokenizer.ggml.pre"] == name
    assert len(keys["tokenizer.ggml.tokens"]) == SIZE
    assert_same_tokens(backend, keys)


def test_the_sample_tells_all_patterns_apart():
    cuts = {name: pre_tokenizer(name).pre_tokenize_str(_SAMPLE) for name in PATTERNS}
    for first, second in combinations(PATTERNS, 2):
        assert (cuts[first] == cuts[second]) == (PATTERNS[first] == PATTERNS[second])


@pytest.mark.parametrize(
    ("prefixed", "architecture", "kind"),
    [(True, "llama", "llama"), (False, "gemma3", "llama"), (False, "gemma4", "gemma4")],
)
def test_sentence_pieces(prefixed, architecture, kind, tmp_path):
    keys = keys_for(backend := by_pieces(prefixed), tmp_path, architecture)
    types = keys["tokenizer.ggml.token_type"]
    assert keys["tokenizer.ggml.model"] == kind
    assert (types[:4], types[backend.token_to_id("<think>")], types[-1]) == ([2, 3, 3, 6], 4, 5)
    assert_same_tokens(backend, keys)


def test_others_are_left_to_the_converter(tmp_path):
    unigram = Backend(models.Unigram([(x, -1.0) for x in [*SPECIAL, "a"]], 0))
    for backend in byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), unigram:
        with pytest.raises(OutsizeError, match=r"convert_hf_to_gguf\.py"):
            keys_for(backend, tmp_path)
