"""Tokenizers that are shipped as ranked strings of bytes: `tekken.json` and `tiktoken.model`.

`transformers` converts these too, but drops Tekken's BOS, needs other packages, and cuts Kimi's
text into other words than Kimi does.
"""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from outsize.errors import ModelError
from outsize.system.files import read_json, read_text

MAX_SPECIAL_TOKENS = 1 << 16

# How a text is cut into words is not in a tiktoken file.
_SHORT, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_USUAL_WORDS = rf"{_SHORT}|{_LEAD}\p{{L}}+|{_REST}"
_KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SHORT}?|{_LEAD}{_UPPER}+{_LOWER}*{_SHORT}?|{_REST}"
)
# Early Tekken files do not list theirs.
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)

Settings = dict[str, Any]  # Those of a tokenizer_config.json.


def from_tekken(path: Path, settings: Settings) -> tuple[Tokenizer, Settings]:
    """Reads Mistral's `tekken.json`, whose special tokens come first."""
    stored = read_json(path)
    config, listed = stored["config"], stored.get("special_tokens")
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    names = {each["rank"]: each["token_str"] for each in listed or ()}
    names = names or dict(enumerate(_TEKKEN_SPECIALS))
    added = {i: _special(names.get(i, f"<SPECIAL_{i}>")) for i in _special_ids(0, first)}
    kept = stored.pop("vocab")[: size - first]
    ranks = {b64decode(each["token_bytes"]): first + each["rank"] for each in kept}
    del kept
    tokenizer = _tokenizer(ranks, config["pattern"], added)
    bos = "<s>", tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [bos])
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>"} | settings


def from_tiktoken(path: Path, settings: Settings) -> tuple[Tokenizer, Settings]:
    """Reads a `tiktoken.model`. Its special tokens come last, and only `settings` name them."""
    lines = (line.split() for line in read_text(path).splitlines() if line.strip())
    ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    named = {
        int(i): AddedToken(each["content"], special=each.get("special", True), normalized=False)
        for i, each in (settings.get("added_tokens_decoder") or {}).items()
    }
    ids = _special_ids(len(ranks), max(named, default=0) + 1)
    added = {i: named.get(i) or _special(f"<|reserved_token_{i}|>") for i in ids}
    is_kimi = settings.get("tokenizer_class") == "TikTokenTokenizer"
    if "auto_map" in settings and not is_kimi:
        raise ModelError(
            f"Only the model's own code, which is never run, says how {path} cuts a text into "
            "words. Put a tokenizer.json beside it."
        )
    return _tokenizer(ranks, _KIMI_WORDS if is_kimi else _USUAL_WORDS, added), settings


def _special_ids(first: int, end: int) -> range:
    if end - first > MAX_SPECIAL_TOKENS:
        raise ValueError(f"it has over {MAX_SPECIAL_TOKENS:,} special tokens")
    return range(first, end)


def _special(text: str) -> AddedToken:
    return AddedToken(text, special=True, normalized=False)


def _tokenizer(
    ranks: Mapping[bytes, int], words: str, added: Mapping[int, AddedToken]
) -> Tokenizer:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    ids = {token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()}
    spelt = {token: token for token in ids}  # So that the merges share their strings.
    merges = [
        (spelt[token[:cut]], spelt[token[cut:]])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    ids |= {token.content: i for i, token in added.items()}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(words), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added.values()))
    return tokenizer
