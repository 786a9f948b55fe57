"""A model's tokenizer and chat template."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from outsize.errors import InputError, ModelError
from outsize.files import has_byte_order_mark, read_text

Message = Mapping[str, Any]

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell visible bytes as themselves, and the rest from U+0100 upwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Tokenizer:
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {path.name for path in files}:
            raise ModelError(
                f"{folder} has no tokenizer. Copy the model's tokenizer files into it."
            )
        with _as_plain_utf8(folder, files) as clean:
            try:
                self.backend: Any = AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
                decoder = self.backend.backend_tokenizer.decoder
            except Exception as error:  # Its loaders raise many unrelated types.
                raise ModelError(
                    f"Cannot load the tokenizer in {folder}: {_brief(error)}."
                ) from error
        self._byte_level = "ByteLevel" in repr(decoder)
        self._added = self.backend.added_tokens_decoder
        self._special = {token for token, added in self._added.items() if added.special}
        self._anchor = self.backend.encode("a", add_special_tokens=False)
        self.eos_token_id: int | None = self.backend.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def encode(self, text: str) -> list[int]:
        """Adds the tokenizer's special tokens, but no second BOS."""
        ids = self._encode(text, add_special_tokens=True)
        bos = self.backend.bos_token_id
        if ids[:2] == [bos, bos] and self._encode("", add_special_tokens=True)[:1] == [bos]:
            return ids[1:]
        return ids

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> tuple[str, list[int]]:
        """The template alone supplies special tokens. `options` go to it."""
        if not (self.has_chat_template or options.get("chat_template")):
            raise InputError(
                "This model has no chat template. Use an instruct model, or plain text."
            )
        if not messages:
            raise InputError("A conversation needs at least one message.")
        plain = [_with_text_content(message) for message in messages]
        try:
            text = self.backend.apply_chat_template(plain, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"The chat template refused the messages: {_brief(error)}.") from error
        return text, self._encode(text, add_special_tokens=False)

    def is_special(self, token: int) -> bool:
        return token in self._special

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Nothing, for an id that the vocabulary lacks."""
        if token in self._added and (self._byte_level or token in self._special):
            return str(self._added[token].content).encode()
        piece = self.backend.backend_tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        # Decoders drop the space before a text's first token, so decode it as the second.
        decode = self.backend.backend_tokenizer.decode
        return str(decode([*self._anchor, token])[len(decode(self._anchor)) :]).encode()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt is not valid UTF-8 at character {error.start}."
            ) from error
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _with_text_content(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('Each message must be like {"role": "user", "content": "Hello"}.')
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise InputError("A message has a part that is not text. Only text is supported.")
        content = "\n".join(map(str, texts))
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError("A message's content must be a string, or a list of text parts.")
    return {**message, "content": content}


@contextmanager
def _as_plain_utf8(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """`transformers` rejects a byte order mark in JSON, and renders one in a template."""
    marked = {path for path in files if has_byte_order_mark(path)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in files:
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_bytes(read_text(path).encode())
            else:
                copy.symlink_to(path)
        yield Path(scratch)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
