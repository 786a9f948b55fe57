"""Long prompts are tokenized in windows, and must get the tokens that they would get whole."""

import random
from pathlib import Path

import pytest
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from outsize.errors import InputError
from outsize.text import tokenizer as module
from outsize.text import windows

SOURCE = Path(random.__file__).read_text()
RUNS = ["-", " ", "\n", " \n ", "7", "123", "語", "😀", "ab", "<s>"]
WORDS = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+")


@pytest.fixture(params=["bytes", "one word", pytest.param("unigram", marks=pytest.mark.thorough)])
def tokenizer(request, tmp_path, monkeypatch):
    """Trained, so that it has merges to get wrong. The windows are a sixteenth of their size."""
    options = {"vocab_size": 700, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    if request.param == "unigram":
        backend = Backend(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="</s>", **options)
    else:
        backend = Backend(models.BPE())
        trainer = trainers.BpeTrainer(max_token_length=16, **options)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=request.param == "unigram")
    if request.param == "bytes":
        level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(WORDS, "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, level])
        backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator([*SOURCE.splitlines(), *(run * 40 for run in RUNS * 9)], trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", None, [("<s>", 0), ("</s>", 1)]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    for name in "WINDOW", "MARGIN", "WIDEST":
        monkeypatch.setattr(windows, name, getattr(windows, name) // 16)
    monkeypatch.setattr(module, "WINDOW", windows.WINDOW)
    result = module.Tokenizer(tmp_path, list(tmp_path.glob("*.json")))
    result.limit = 100_000
    return result


def test_windows_give_the_tokens_of_the_whole_text(tokenizer):
    for seed in range(3):
        draw = random.Random(seed)
        parts = [
            SOURCE[(at := draw.randrange(len(SOURCE))) : at + 300] + run * draw.randrange(900)
            for run in draw.sample(RUNS * 2, 20)
        ]
        text, special = "".join(parts), bool(seed)
        whole = tokenizer.backend(text, add_special_tokens=special, return_offsets_mapping=True)
        assert tokenizer.encode(text, special) == whole["input_ids"]
        assert tokenizer.encode_with_offsets(text, special)[1] == whole["offset_mapping"]
    tokenizer.limit = 100
    with pytest.raises(InputError, match="context holds 100"):
        tokenizer.encode(SOURCE)


@pytest.mark.parametrize("tokenizer", ["bytes"], indirect=True)
def test_a_run_that_cannot_be_cut_is_refused(tokenizer):
    with pytest.raises(InputError, match="a run of some"):
        tokenizer.encode("a" + " " * 20_000)
