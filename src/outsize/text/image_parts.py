"""Takes the images out of messages, in every form that clients write, and leaves marks for them.

Content is plain text all the way to the template, so an image travels in it as a mark. A mark is
a run of Unicode's noncharacters that is drawn at random, so no caller's text can hold one.
"""

import base64
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from outsize.errors import InputError
from outsize.text.images import InputImage, check_bytes
from outsize.text.messages import Message, text_of

MAX_IMAGES = 256
LOW_DETAIL_SIDE = 512  # As OpenAI defines it.
_TYPES = "image", "image_url", "input_image", "image_pil"
_FIELDS = "image_url", "image_pil", "image", "url", "path", "bytes"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_DIGITS = str.maketrans("0123456789abcdef", "".join(map(chr, range(0xFDE0, 0xFDF0))))
_MARK = re.compile("\ufdd1[\ufde0-\ufdef]{16}")
_INLINE = "Send its bytes, in base64 or as a URL like data:image/png;base64,..."


class MessageImages:
    """The images of one conversation, each under its mark.

    Unless they are `local`, only inline data is taken. A relative path is sought in `folders`, and
    then in the current one. `on_image` is told of each image, and may refuse it.
    """

    def __init__(
        self,
        local: bool = False,
        folders: Sequence[Path] = (),
        on_image: Callable[[InputImage], None] = lambda image: None,
    ) -> None:
        self._local, self._folders, self._on_image = local, folders, on_image
        self._images: dict[str, InputImage] = {}
        self._marks: dict[bytes, str] = {}  # By digest.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, mark: str) -> InputImage:
        return self._images[mark]

    def add(self, given: object, detail: object = None) -> str:
        """Gives its mark. It is a URL with data, or else bytes, a path or an image of Pillow's."""
        if len(self) == MAX_IMAGES:
            raise InputError(f"There may be up to {MAX_IMAGES} images. Leave the earliest out.")
        if detail not in (None, "auto", "low", "high", "original"):
            raise InputError("An image's detail must be auto, low, high or original.")
        image = self._read(given, f"Image {len(self) + 1}")
        image = image.within(LOW_DETAIL_SIDE) if detail == "low" else image
        self._count += 1
        if image.digest not in self._marks:
            self._on_image(image)
            self._marks[image.digest] = mark = "\ufdd1" + secrets.token_hex(8).translate(_DIGITS)
            self._images[mark] = image
        return self._marks[image.digest]

    def mark(self, part: Mapping[str, Any]) -> str:
        """The same, for a part of a message."""
        given, detail = payload(part), part.get("detail")
        if isinstance(given, Mapping) and "url" in given:
            given, detail = given["url"], given.get("detail") or detail
        return self.add(given, detail)

    def marked(self, content: Any) -> Any:
        """Content with images becomes a text with their marks. Any other stays as it is."""
        if not isinstance(content, list) or not any(map(is_image, content)):
            return content
        return "".join(
            "".join(map(self.mark, run)) if are_images else text_of(list(run))
            for are_images, run in groupby(content, is_image)
        )

    def in_messages(self, messages: Iterable[Any]) -> list[Any]:
        """The messages, with their content `marked`."""
        return [
            {**each, "content": self.marked(each["content"])}
            if isinstance(each, Mapping) and "content" in each
            else each
            for each in messages
        ]

    def pieces(self, text: str) -> list[str | InputImage]:
        """The texts and images that a text is made of."""
        pieces, start = list[str | InputImage](), 0
        for found in _MARK.finditer(text):
            if image := self._images.get(found[0]):
                pieces += text[start : found.start()], image
                start = found.end()
        return [piece for piece in (*pieces, text[start:]) if piece]

    def found_in(self, messages: Sequence[Message]) -> list[InputImage]:
        """In order. Models are trained on images only from the user and from tools."""
        found: list[InputImage] = []
        for message in messages if self else ():
            if isinstance(message, Mapping) and isinstance(text := message.get("content"), str):
                own = [piece for piece in self.pieces(text) if isinstance(piece, InputImage)]
                if own and message.get("role") not in ("user", "tool"):
                    raise InputError(
                        f"{own[0].name} is in a message of the role {message.get('role')}. Put it "
                        "in a user's message, or in a tool's result."
                    )
                found += own
        return found

    def _read(self, given: Any, name: str) -> InputImage:
        if isinstance(given, Mapping):  # As `datasets` stores one.
            given = given.get("bytes") or given.get("path")
        if isinstance(given, str) and (head := _DATA_URL.match(given)):
            return InputImage.of_bytes(_from_base64(given[head.end() :], name), name)
        if not self._local:
            raise InputError(f"{name} is not inline, and no address or path is opened. {_INLINE}")
        if isinstance(given, bytes | bytearray | memoryview):
            return InputImage.of_bytes(bytes(given), name)
        if isinstance(given, str) and _ADDRESS.match(given):
            if not given.startswith("file://"):
                raise InputError(f"{name} is an address, which is not opened. Download it first.")
            given = unquote(urlsplit(given).path)
        if isinstance(given, str | os.PathLike):
            return InputImage.of_file(self._find(os.path.expanduser(given)))  # noqa: PTH111
        if hasattr(given, "getpalette"):
            return InputImage.of_pillow(given, name)
        raise InputError(f"{name} must be an image of Pillow's, a file's bytes, or its path.")

    def _find(self, name: str) -> Path:
        """A data set from Windows has backslashes."""
        names = name, name.replace("\\", "/")
        paths = [folder / each for folder in (*self._folders, Path()) for each in names]
        return next(filter(os.path.exists, paths), paths[0])


def is_image(part: object) -> bool:
    """vLLM lets a part leave out its type."""
    if not isinstance(part, Mapping):
        return False
    if (kind := part.get("type")) is None:
        return any(part.get(field) is not None for field in _FIELDS[:3])
    return kind in _TYPES


def payload(part: Mapping[str, Any]) -> Any:
    """What an image's part holds, in the form of OpenAI, Anthropic, vLLM or `transformers`."""
    source = part.get("source")
    data = source.get("data") if isinstance(source, Mapping) else part.get("base64")
    if isinstance(data, str):
        return data if _DATA_URL.match(data) else f"data:;base64,{data}"
    given = source if isinstance(source, Mapping) else part
    return next((given[field] for field in _FIELDS if given.get(field) is not None), None)


def _from_base64(text: str, name: str) -> bytes:
    """Clients wrap its lines, drop its padding, and use the alphabet for URLs."""
    check_bytes(len(text) * 5 // 7, name)  # Less than it holds, even with line ends.
    try:
        letters = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"{name} is not valid base64. {_INLINE}") from error
