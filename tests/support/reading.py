"""A fixture that reads training data, and shows what is trained."""

from itertools import groupby

import pytest

from outsize.text.tokenizer import Tokenizer
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.shapes import parse_columns
from support import tiny


@pytest.fixture(name="read")
def read_fixture(tiny_folder, tmp_path):
    """Gives each sequence, with what is trained in brackets."""
    tokenizer = Tokenizer(tiny_folder, list(tiny_folder.iterdir()))

    def marked(example):
        runs = groupby(zip(example.tokens.tolist(), example.trained, strict=True), lambda p: p[1])
        texts = ((on, tokenizer.decode([token for token, _ in run])) for on, run in runs)
        return "".join(f"[{text}]" if on else text for on, text in texts)

    def read(data, columns=None, template=tiny.TEMPLATE, max_length=300, **options):
        tokenizer.backend.chat_template = template
        with TokenizedDataset(tmp_path) as read.dataset:
            row_tokenizer = RowTokenizer(tokenizer, max_length)
            read.dataset.read(
                data, parse_columns(columns), row_tokenizer, tiny.VOCAB_SIZE, **options
            )
            return [marked(each) for each in read.dataset.examples(range(read.dataset.rows))]

    read.tokenizer = tokenizer
    return read
