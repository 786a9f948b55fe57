"""The keys that stand for a tokenizer, its chat template, and a model's defaults for generating."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from outsize.checkpoint.gguf import vocabulary
from outsize.checkpoint.gguf.keys import Values
from outsize.checkpoint.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from outsize.exporting.refusals import unwritable
from outsize.reporting.progress import log
from outsize.text.tokenizer import Tokenizer

TEMPLATE, _OWN = "tokenizer.chat_template", "tokenizer.ggml."
END_KEYS = [f"{_OWN}{x}_token_id" for x in ("eos", "eot", "eom")]
_NAMED = {"bos": "bos", "unknown": "unk", "padding": "pad"}
# Of the names for one way to cut text, llama.cpp's converter gives these to these architectures.
_USUAL_PRE = {
    **dict.fromkeys(["granite", "granitemoe"], "refact"),
    **dict.fromkeys(["glm4moe", "glm-dsa"], "glm4"),
    **{"glm5-next": "glm5", "gpt-oss": "gpt-4o", "minimax-m2": "minimax-m2", "olmoe": "olmo"},
}
# Each two of the known patterns that differ at all cut it differently.
_SAMPLE = (
    "It's HE'LL go,don't x1234567 8 9.5 camelCase HTTPServer e\u0301t\u00e9 \u0928\u092e\u0938"
    "\u094d\u0924\u0947 a\u4e2d\u6587b\u304b\u306a!?\n/a/b.c (x)\r\n\n  \tend  \U0001f642 \n "
)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp leaves control tokens out of a reply's text, and it parses replies by these.
_SHOWN_BY_GEMMA4 = re.compile(r'<\|?(channel|tool_call|tool_response)\|?>|<\|"\|>')
_NEVER_MERGED = -1e9


def vocabulary_keys(tokenizer: Tokenizer, size: int, architecture: str) -> Values:
    """A file has a token for each of the embedding's rows, and `size` is how many those are."""
    backend = tokenizer.backend.backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        raise unwritable(f"its tokenizer is {model['type']}, and only BPE is written")
    merges = [x.split(" ") if isinstance(x, str) else x for x in model.pop("merges")]
    added = {n: each.content for n, each in backend.get_added_tokens_decoder().items()}
    tokens = [added.get(number) or backend.id_to_token(number) for number in range(size)]
    own: Values
    if not model.get("byte_fallback"):
        # With no merges, every byte is a token however words are cut.
        whole_words = bool(model.get("ignore_merges"))
        pre = _pre(backend, whole_words, architecture) if merges or whole_words else "gpt-2"
        own = {"model": "gpt2", "pre": pre}
    else:
        prefixed = backend.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
        kind = "gemma4" if architecture == "gemma4" else "llama"
        own = {"model": kind, "pre": "default", "add_space_prefix": prefixed}
        own["scores"] = _scores(tokens, merges)
    if own["model"] != "llama":
        own["merges"] = [" ".join(pair) for pair in merges]
    own["tokens"] = [f"[PAD{n}]" if x is None else x for n, x in enumerate(tokens)]
    own["token_type"] = _types(tokens, tokenizer, own["model"])
    for key, name in _NAMED.items():
        if (number := getattr(tokenizer.backend, f"{name}_token_id")) in range(size):
            own[f"{key}_token_id"] = number
    plain, framed = (tokenizer.encode("a", special) for special in (False, True))
    own["add_bos_token"] = framed[0] != plain[0] and framed[0] == own.get("bos_token_id")
    own["add_eos_token"] = framed[-1] != plain[-1] and framed[-1] == tokenizer.eos_token_id
    return {_OWN + key: value for key, value in own.items()}


def template_keys(tokenizer: Tokenizer) -> Values:
    stated = tokenizer.backend.chat_template or {}
    named = dict(stated) if isinstance(stated, dict) else {"default": stated}
    keys = {TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"{TEMPLATE}.{name}": template for name, template in named.items()}
    return keys | ({f"{TEMPLATE}s": list(named)} if named else {})


def end_keys(tokenizer: Tokenizer, ends: Collection[int], size: int) -> Values:
    """A file can name three. Readers know the usual ends of turns by their text."""
    found = dict.fromkeys(x for x in (tokenizer.eos_token_id, *ends) if x in range(size))
    known = tokenizer.ids_of(vocabulary.ENDS)
    named = [x for place, x in enumerate(found) if not place or x not in known]
    if lost := named[len(END_KEYS) :]:
        log.warning("A GGUF file names only three end tokens, so replies will run past %s.", lost)
    return dict(zip(END_KEYS, named, strict=False))


def sampling_keys(generation: Mapping[str, Any]) -> Values:
    """From `generation_config.json`. Without `do_sample`, only its penalty counts."""
    return {
        f"general.sampling.{key}": max(0, int(value)) if key == "top_k" else float(value)
        for key, name in vocabulary.SAMPLING.items()
        if type(value := generation.get(name)) in (int, float) and value is not None
        if generation.get("do_sample") or name == "repetition_penalty"
    }


def _pre(backend: Any, whole_words: bool, architecture: str) -> str:
    """The name of a pre-tokenizer that cuts text as this one does."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_SAMPLE)]

    own = backend.pre_tokenizer and words(backend.pre_tokenizer)
    names = [x for x in vocabulary.PATTERNS if words(vocabulary.pre_tokenizer(x)) == own]
    if not names:
        raise unwritable("its tokenizer cuts text into words in a way that has no name here")
    usual = _USUAL_PRE.get(architecture, "llama-bpe" if whole_words else None)
    alike = [x for x in names if vocabulary.keeps_whole_words(x) == whole_words]
    return usual if usual in names else (alike or names)[0]


def _scores(tokens: list[str | None], merges: list[list[str]]) -> list[float]:
    """SentencePiece merges into the piece of the highest score, so that is minus its rank."""
    made = dict.fromkeys(first + second for first, second in merges)
    scores: dict[str | None, float] = {piece: -float(rank) for rank, piece in enumerate(made)}
    return [scores.get(token, _NEVER_MERGED) for token in tokens]


def _types(tokens: list[str | None], tokenizer: Tokenizer, model: str) -> list[int]:
    by_pieces, unknown = model != "gpt2", tokenizer.backend.unk_token

    def type_of(token: str | None) -> int:
        if token is None:
            return UNUSED
        if by_pieces and _BYTE.fullmatch(token):
            return BYTE
        if by_pieces and token == unknown:
            return UNKNOWN
        if model == "gemma4" and _SHOWN_BY_GEMMA4.fullmatch(token):
            return USER_DEFINED
        if tokenizer.added.get(token):
            return CONTROL
        # llama.cpp would write out the mark that stands for a space.
        return USER_DEFINED if token in tokenizer.added and "▁" not in token else NORMAL

    return list(map(type_of, tokens))
