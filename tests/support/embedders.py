"""Tiny models that make embeddings or scores, as other tools save them."""

import json
import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

from support import tiny

ENCODER = {
    "vocab_size": 100,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 200,
}
TEXTS = [
    "Why is the sky blue?",
    "",
    "a",
    "Zürich, 東京 <pad> [SEP] 🙂 ",
    "so it goes on, " * 9,
    "x y " * 900,
]
_LETTERS = string.ascii_lowercase + "?,"


def tokenizer(family):
    if family == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *_LETTERS]
        words += [f"##{letter}" for letter in _LETTERS]
        return BertTokenizer({word: number for number, word in enumerate(words)})
    if "roberta" not in family:
        (own := tiny.tokenizer()).pad_token, own.chat_template = "</s>", None
        return own
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", *_LETTERS]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=198, **special)


def save_plain(folder, family="bert", scores=False, **config):
    """With no files of `sentence-transformers`."""
    torch.manual_seed(0)
    own = ENCODER if "bert" in family else tiny.SHAPE | {"pad_token_id": tiny.EOS}
    config = AutoConfig.for_model(family, **own | {"num_labels": 1} | config)
    model = (AutoModelForSequenceClassification if scores else AutoModel).from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm" in name.lower() and name.endswith("weight"), 0.15)
    model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return folder


def save_with_modules(folder, family="bert", mode="mean_tokens", normalised=True, **config):
    """In the older form of those files, which most published models have."""
    save_plain(folder, family, **config)
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalised]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n)}
        | {"type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": False}
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling | {f"pooling_mode_{mode}": True},
        "sentence_bert_config.json": {"max_seq_length": 150, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "ask, ", "document": "say, "}},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def vectors(llm, texts=TEXTS, **options):
    return [each.outputs.embedding for each in llm.embed(texts, **options)]
