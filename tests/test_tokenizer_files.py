"""Tokenizers and templates in the less usual files, against `tiktoken`."""

import json
from base64 import b64encode

import pytest
import tiktoken
from support import tiny
from support.driving import edit_json, greedy

from outsize import LLM, OutsizeError
from outsize.checkpoint.source import Source
from outsize.text.tokenizer import Tokenizer

WORDS = ["he", "ll", "llo", "hello", " w", "oW", "12", "34", "23", "a中", "中", "文", "中文", "'s"]
PIECES = [bytes([n]) for n in range(256)] + [b"\xe4\xb8", b"\xe6\x96"] + [w.encode() for w in WORDS]
RANKS = {piece: rank for rank, piece in enumerate(PIECES)}
TEXT = "hello helloWorld a中文 it's 12345\n\n  é 🙂"
# What each cuts that text into.
BY_LETTERS = [
    "hello",
    " helloWorld",
    " a中文",
    " it",
    "'s",
    " ",
    "123",
    "45",
    "\n\n",
    " ",
    " é",
    " 🙂",
]
BY_CASE = ["hello", " hello", "World", " a", "中文", " it's", *BY_LETTERS[5:]]
KIMI = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
}


def expected(words, first=0):
    whole = tiktoken.Encoding("", pat_str=r"(?s).+", mergeable_ranks=RANKS, special_tokens={})
    return [first + token for word in words for token in whole.encode(word)]


def opened(folder):
    return Tokenizer(folder, Source("", folder).side_files())


@pytest.fixture
def folder(save):
    """Without a tokenizer."""
    folder = save(tiny.random_model(vocab_size=300))
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        (folder / name).unlink()
    return folder


def write_tiktoken(folder, settings):
    lines = [f"{b64encode(piece).decode()} {rank}\r\n" for piece, rank in RANKS.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {280: {"content": "[EOS]", "special": True}, 283: {"content": "<c>", "special": False}}
    settings = settings | {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("settings", "words"), [({}, BY_LETTERS), (KIMI, BY_CASE)], ids=["", "Kimi"]
)
def test_tiktoken(folder, settings, words):
    write_tiktoken(folder, settings)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('It was run.')")
    tokenizer = opened(folder)
    assert expected(BY_LETTERS) != expected(BY_CASE)
    assert tokenizer.encode(f"{TEXT}<c>[EOS]") == [*expected(words), 283, 280]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert (tokenizer.eos_token_id, tokenizer.is_special(283)) == (280, False)


def test_tiktoken_whose_words_only_unknown_code_defines_is_refused(folder):
    write_tiktoken(folder, {"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    with pytest.raises(OutsizeError, match=r"never run.*tokenizer\.json"):
        LLM(folder)
    (folder / "tiktoken.model").write_text("not ranks at all")
    with pytest.raises(OutsizeError, match="Cannot load the tokenizer"):
        LLM(folder)


@pytest.mark.parametrize("listed", [True, False])
def test_tekken(folder, listed):
    sizes = {"default_num_special_tokens": 24, "default_vocab_size": 24 + len(RANKS)}
    padded = enumerate([*PIECES, b" hello"])
    stored = {
        "config": sizes | {"pattern": r" ?\S+|\s"},
        "vocab": [{"rank": rank, "token_bytes": b64encode(x).decode()} for rank, x in padded],
    }
    if listed:
        names = enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        stored["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in names]
    (folder / "tekken.json").write_text(json.dumps(stored))
    with LLM(folder) as llm:
        (result,) = llm.generate("[INST]hello hello 1234", greedy(1))
    assert result.prompt_token_ids == [1, 3, *expected(["hello", " hello", " 1234"], 24)]
    assert opened(folder).eos_token_id == 2


def test_a_template_in_chat_template_json_is_used_if_there_is_no_other(save):
    folder, turns = save(tiny.random_model()), [{"role": "user", "content": "Hi"}]
    (path := folder / "chat_template.json").write_text(json.dumps({"chat_template": "Other"}))
    assert opened(folder).backend.chat_template == tiny.TEMPLATE
    (folder / "chat_template.jinja").unlink()
    edit_json(path, chat_template=tiny.TEMPLATE)
    with LLM(folder) as llm:
        assert llm.chat(turns, greedy(1))[0].prompt == "<s>user: Hi<|end|>\nassistant: "
    edit_json(path, chat_template=None)
    with pytest.raises(OutsizeError, match=r"chat_template\.json must hold"):
        LLM(folder)


def test_files_that_were_edited_by_hand(save):
    folder = save(tiny.random_model())
    edit_json(path := folder / "tokenizer_config.json", model_max_length="n/a")
    assert opened(folder).encode("a")[0] == tiny.BOS
    path.write_text('{"eos_token": "</s>",}')
    with pytest.raises(OutsizeError, match=r"tokenizer_config\.json"):
        LLM(folder)
    path.rename(path.with_suffix(".JSON"))
    with pytest.raises(OutsizeError, match=r"Rename it to tokenizer_config\.json"):
        LLM(folder)
