"""A model's tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from outsize.errors import ContextError, InputError
from outsize.text.tokenizer_files import load_tokenizer
from outsize.text.windows import WINDOW, Offsets, TokenWindow, in_windows

_KEPT_SPELLINGS = 8192
_SURROGATE = re.compile("[\ud800-\udfff]")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def likely_bytes(vocab_size: int) -> int:
    """The memory that a tokenizer is likely to take."""
    return 1536 * vocab_size


def check_unicode(text: str) -> None:
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise InputError(f"The prompt is not valid UTF-8 at character {surrogate.start()}.")


class Tokenizer:
    """A model's tokenizer, which also gives each token's bytes, and bounds a long text's memory."""

    def __init__(self, folder: Path, files: Sequence[Path], cache: Path | None = None) -> None:
        self.backend = load_tokenizer(folder, files, cache)
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._letter_of: dict[int, str] = bytes_to_unicode()  # In a byte-level vocabulary.
        self._byte_of = {letter: byte for byte, letter in self._letter_of.items()}
        self._byte_level = "ByteLevel" in repr(self.backend.backend_tokenizer.decoder)
        self._is_bpe = type(self.backend.backend_tokenizer.model).__name__ == "BPE"
        self._added = self.backend.added_tokens_decoder
        # Each added token's text, and whether it is special.
        self.added = {added.content: added.special for added in self._added.values()}
        self._special = {token for token, added in self._added.items() if added.special}
        self._spellings: dict[int, bytes] = {}
        self._anchor = self.backend.encode("a", add_special_tokens=False)
        self.eos_token_id: int | None = self.backend.eos_token_id
        self.limit: int | None = None  # With it, memory is bounded, and far longer texts refused.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text's tokens. It never adds a second BOS."""
        ids = [token for part in self._windows(text, add_special_tokens) for token in part.ids]
        return ids[add_special_tokens and self._doubles_bos(ids) :]

    def encode_with_offsets(self, text: str, add_special_tokens: bool) -> tuple[list[int], Offsets]:
        """A text's tokens, and the characters that each covers."""
        ids, offsets = [], []
        for part in self._windows(text, add_special_tokens):
            ids += part.ids
            offsets += part.text_offsets()
        first = add_special_tokens and self._doubles_bos(ids)
        return ids[first:], offsets[first:]

    def encode_continuation(self, text: str) -> list[int]:
        """A text's tokens, without the space that some tokenizers put before a whole text."""
        for lead in "", "\x02":
            ids = self._with_offsets(lead + text)[0][len(self._with_offsets(lead)[0]) :]
            if b"".join(map(self.token_bytes, ids)) == text.encode():
                break
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def ids_of(self, texts: Iterable[str]) -> frozenset[int]:
        """The ids of those texts that are added tokens."""
        wanted = set(texts)
        return frozenset(token for token, added in self._added.items() if added.content in wanted)

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both, but for added tokens."""
        own, theirs = self.backend.backend_tokenizer, other.backend.backend_tokenizer
        size, added = own.get_vocab_size(False), self._added.keys() | other._added.keys()
        return all(
            own.id_to_token(i) == theirs.id_to_token(i) for i in range(size) if i not in added
        )

    def is_special(self, token: int) -> bool:
        return token in self._special

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Nothing, for an id that the vocabulary lacks."""
        if (known := self._spellings.get(token)) is None:
            if len(self._spellings) >= _KEPT_SPELLINGS:
                self._spellings.clear()
            known = self._spellings[token] = self._spell(token)
        return known

    def tokens_spelling(self, data: bytes) -> set[int]:
        """The tokens whose `token_bytes` are just these."""
        text = data.decode(errors="replace")
        pieces = {text, text.replace(" ", "▁"), data.decode("latin-1").translate(self._letter_of)}
        pieces |= {f"<0x{data[0]:02X}>"} if len(data) == 1 else set()
        found = map(self.backend.backend_tokenizer.token_to_id, pieces)
        return {token for token in found if token is not None and self.token_bytes(token) == data}

    def _spell(self, token: int) -> bytes:
        if token in self._added and (self._byte_level or token in self._special):
            return str(self._added[token].content).encode()
        piece = self.backend.backend_tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level and all(letter in self._byte_of for letter in piece):
            return bytes(self._byte_of[letter] for letter in piece)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        # Decoders drop the space before a text's first token, so decode it as the second.
        decode = self.backend.backend_tokenizer.decode
        return str(decode([*self._anchor, token])[len(decode(self._anchor)) :]).encode()

    def _doubles_bos(self, ids: Sequence[int]) -> bool:
        bos = self.backend.bos_token_id
        return ids[:2] == [bos, bos] and self.backend.encode("")[:1] == [bos]

    def _windows(self, text: str, add_special_tokens: bool) -> Iterator[TokenWindow]:
        """A text's tokens in parts, of which a short text has just one."""
        check_unicode(text)
        if self.limit is None or len(text) <= WINDOW:
            yield TokenWindow(0, *self._with_offsets(text, add_special_tokens))
            return
        # What the tokenizer puts round any text covers none of it.
        (frame, offsets), count = self._with_offsets("a", add_special_tokens), 0
        own = [place for place, (_, end) in enumerate(offsets) if end]
        yield TokenWindow(0, frame[: own[0]], offsets[: own[0]])
        starts = range(0, len(text), WINDOW)
        rough = (TokenWindow(at, *self._with_offsets(text[at : at + WINDOW])) for at in starts)
        for part in in_windows(text, self._with_offsets) if self._is_bpe else rough:
            if (count := count + len(part.ids)) > 2 * self.limit:
                estimate = count * len(text) // (part.start + part.offsets[-1][1])
                raise ContextError(
                    f"The prompt has about {estimate} tokens, but the context holds "
                    f"{self.limit}. Shorten the prompt.",
                    *(estimate, self.limit),
                )
            if self._is_bpe:
                yield part
        if not self._is_bpe:  # Unigram's best path depends on all of a word, however long.
            yield TokenWindow(0, *self._with_offsets(text))
        yield TokenWindow(0, frame[own[-1] + 1 :], offsets[own[-1] + 1 :])

    def _with_offsets(self, text: str, add_special: bool = False) -> tuple[list[int], Offsets]:
        encoded = self.backend(
            text, add_special_tokens=add_special, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]
