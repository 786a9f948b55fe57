"""The tokenizer's files, and the defaults for generating, that a GGUF file's keys stand for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from outsize.errors import ModelError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # The types of tokens.
ENDS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|eot|>",
    "<turn|>",
    "<|tool_response>",
    "<|observation|>",
    "<end_of_utterance>",
    "[e~[",
}
_LONGEST_PIECE = 256
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

# The file only names how a text is cut into words. These are the models' own patterns.
_SHORT, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(letters: str, digits: str) -> list[str]:
    return [rf"{_SHORT}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"]


def _by_case(ending: str, digits: str) -> list[str]:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


_WHOLE_WORDS = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "glm4",
    "glm5",
)  # No merges for a known word.
_TEKKEN, _LIKE_GPT_4O = ("tekken", "pixtral"), ("gpt-4o", "llama4", "minimax-m2", "inkling2")
_CAPITAL, _SMALL = (rf"{letters[:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))  # Kimi's.
PATTERNS = {
    **dict.fromkeys([*_WHOLE_WORDS, "dbrx", "smaug-bpe"], _by_letters(r"\p{L}", r"\p{N}{1,3}")),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _by_letters(r"\p{L}", r"\p{N}")),
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact", "starcoder")},
    **{name: [_GPT2] for name in ("gpt-2", "olmo")},
    "qwen35": _by_letters(r"\p{L}\p{M}", r"\p{N}"),
    **dict.fromkeys(_LIKE_GPT_4O, _by_case(f"{_SHORT}?", r"\p{N}{1,3}")),
    **dict.fromkeys(_TEKKEN, _by_case("", r"\p{N}")),
    "kimi-k2": [
        rf"\p{{Han}}+|{_LEAD}{_CAPITAL}*{_SMALL}+{_SHORT}?|{_LEAD}{_CAPITAL}+{_SMALL}*{_SHORT}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
}


def tokenizer_files(values: Mapping[str, Any]) -> dict[str, str]:
    """Raises KeyError, TypeError, IndexError or ValueError for keys that make no sense."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in values.items()}
    tokens, kind = own["tokens"], own["model"]
    if kind not in _MODELS:
        raise ModelError(f"The GGUF tokenizer {kind!r} is not supported. Use the model's folder.")
    ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
    tokenizer = _MODELS[kind](own, ids)
    # Phi-3's markers take the white space that follows them.
    strips = kind == "llama" and values["general.architecture"] == "phi3"
    added = [
        AddedToken(
            token,
            special=type != USER_DEFINED,
            normalized=False,
            rstrip=strips and token[:2] == "<|" and token != "<|endoftext|>",
        )
        for token, type in zip(tokens, own["token_type"], strict=True)
        if type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    named = {
        f"{x}_token": tokens[own[key]] for x in ("bos", "eos") if (key := f"{x}_token_id") in own
    }
    usual = kind != "gpt2" or own.get("pre") in (*_WHOLE_WORDS[:4], *_TEKKEN)
    if own.get("add_bos_token", usual) and (bos := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(
            ["first", "$A"], None, [{"id": "first", "ids": [ids[bos]], "tokens": [bos]}]
        )
    markers = ENDS & {token.content for token in added}
    if "<|return|>" in markers:  # In the harmony format, <|end|> closes a message, but not a reply.
        markers.discard("<|end|>")
    ends = {ids[token] for token in markers}
    ends |= {own[key] for x in ("eos", "eot", "eom") if (key := f"{x}_token_id") in own}
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": values.get("tokenizer.chat_template"),
    }
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings | named),
        "generation_config.json": json.dumps({"eos_token_id": sorted(ends)} | _sampling(values)),
    }


def _sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """The file's floats are fp32, so rounding gives back what its checkpoint said."""
    given = {
        name: round(value, 6)
        for key, name in SAMPLING.items()
        if (value := values.get(f"general.sampling.{key}")) is not None
    }
    return given | {"do_sample": bool(given.keys() - {"repetition_penalty"})}


def _byte_level(own: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    if (name := own.get("pre")) not in PATTERNS:
        raise ModelError(
            f"The GGUF pre-tokenizer {name!r} is not supported. These are: {', '.join(PATTERNS)}."
        )
    merges = _listed_merges(own, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=keeps_whole_words(name)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(name), decoders.ByteLevel()
    return tokenizer


def keeps_whole_words(name: str) -> bool:
    return name in (*_WHOLE_WORDS, *_TEKKEN, "inkling2")


def pre_tokenizer(name: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, as_bytes])


def _sentence_piece(own: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    """Gemma 4's lists its merges, in place of the pieces' scores."""
    merges = _listed_merges(own, ids) if own["model"] == "gemma4" else _merges(ids, own["scores"])
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefixed = bool(own.get("add_space_prefix", True))
    spaces = [*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer


def _listed_merges(own: Mapping[str, Any], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in own["merges"])
    return [(a, b) for a, _, b in pairs if a in ids and b in ids and a + b in ids]


def _merges(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Any two pieces merge into a third, the best scored first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


_MODELS = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _sentence_piece}
