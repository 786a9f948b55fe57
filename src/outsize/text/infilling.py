"""Fill-in-the-middle (Bavarian et al., 2022): prompts for what lies between two texts."""

from functools import cached_property
from typing import Self

from outsize.text import escaping
from outsize.text.tokenizer import Tokenizer

_PREFIX, _SUFFIX = "{prefix}", "{suffix}"
# Each family's prompt, in parts. All but those two are tokens.
_FORMS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma.
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite.
    ("<fim-prefix>", _PREFIX, "<fim-suffix>", _SUFFIX, "<fim-middle>"),  # SantaCoder.
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM.
    (
        "<\uff5cfim▁begin\uff5c>",
        _PREFIX,
        "<\uff5cfim▁hole\uff5c>",
        _SUFFIX,
        "<\uff5cfim▁end\uff5c>",
    ),
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama. The last was DeepSeek's.
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral.
)
# A middle may end with one of these, though the model's config names only the end of a turn.
_ENDS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|file_separator|>", "▁<EOT>"


class Infilling:
    """A model's form of such a prompt, which its added tokens tell."""

    def __init__(self, tokenizer: Tokenizer, form: tuple[str, ...]) -> None:
        self._tokenizer, self._form = tokenizer, form
        self._markers = [part for part in form if part not in (_PREFIX, _SUFFIX)]
        self.end_token_ids = sorted(tokenizer.ids_of([*_ENDS, *self._markers]))

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> Self | None:
        known = {*tokenizer.added, _PREFIX, _SUFFIX}
        return next((cls(tokenizer, form) for form in _FORMS if known.issuperset(form)), None)

    def prompt(self, prefix: str, suffix: str, add_special_tokens: bool) -> list[int]:
        """The two texts stay text, whatever tokens they spell."""
        tokenizer, texts = self._tokenizer, {_PREFIX: prefix, _SUFFIX: suffix}
        first = tokenizer.encode("a", add_special_tokens)[:1]
        tokens = [token for token in first if token == tokenizer.backend.bos_token_id]
        for part in self._form:
            if part in texts:
                tokens += escaping.encode(tokenizer, self._escaper.escape(texts[part]))
            else:
                tokens += tokenizer.ids_of([part])
        return tokens

    @cached_property
    def _escaper(self) -> escaping.Escaper:
        special = (token for token, is_special in self._tokenizer.added.items() if is_special)
        return escaping.Escaper({*special, *self._markers, *_ENDS})
