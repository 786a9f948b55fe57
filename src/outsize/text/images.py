"""An image as its caller gave it. Its header is read at once, and its pixels only when needed."""

from __future__ import annotations

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from outsize.errors import InputError, brief
from outsize.system.sizes import MIB, format_size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 32 * MIB
MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 15
# Pillow knows many more, of which some start other programs.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
# At the peak of decoding, a pixel is in two images of 4 bytes, and in the decoder's own buffers.
_PIXEL_BYTES = {"JPEG": 12, "MPO": 12, "PNG": 10, "GIF": 10, "BMP": 10}
_MOST_PIXEL_BYTES = 20
_ORIENTATION = 0x0112
# For each EXIF orientation, the number of Pillow's `Transpose` that undoes it.
_UNDO = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_SAVE = "Save it as PNG or JPEG."


@dataclass(frozen=True, eq=False)
class InputImage:
    """An image whose header has passed the limits. `size` is its width and height, upright."""

    name: str  # For messages.
    source: bytes | Path | Image
    digest: bytes  # Of its content.
    size: tuple[int, int]
    orientation: int
    decoding_bytes: int  # The memory that `decode` takes,
    checking_bytes: int  # and `check`.

    @classmethod
    def of_bytes(cls, data: bytes, name: str) -> InputImage:
        check_bytes(len(data), name)
        with _opened(data, name) as image:
            _check_header(image, name)
            pixels, kind = image.width * image.height, str(image.format)
            decoding = checking = len(data) + decoding_bytes(image.size, kind)
            if kind == "PNG":
                checking = len(data)
                image.info.setdefault("exif", _png_exif(data))
            elif kind in ("JPEG", "MPO"):  # A progressive one keeps all its coefficients.
                checking = pixels // 16 + 2 * pixels * len(image.mode) * (
                    "progressive" in image.info
                )
            turn = _orientation(image)
            digest = hashlib.sha256(data).digest()
            return cls(name, data, digest, _upright(image.size, turn), turn, decoding, checking)

    @classmethod
    def of_file(cls, path: Path) -> InputImage:
        """A regular file is read again when it is decoded, so that many images take no memory."""
        image = cls.of_bytes(_read(path), str(path))
        return replace(image, source=path.absolute()) if path.is_file() else image

    @classmethod
    def of_pillow(cls, image: Image, name: str) -> InputImage:
        _check_header(image, name)
        with _explained(name):
            image.load()
            turn = _orientation(image)
            facts = image.mode, image.size, turn, image.getpalette(None)
            digest = hashlib.sha256(repr([facts, image.info.get("transparency")]).encode())
            digest.update(image.tobytes())
        decoding = decoding_bytes(image.size, "PNG")
        return cls(name, image, digest.digest(), _upright(image.size, turn), turn, decoding, 0)

    @property
    def held_bytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else 0

    def within(self, side: int) -> InputImage:
        """The same, scaled down if need be so that neither side is longer."""
        if (longest := max(self.size)) <= side:
            return self
        width, height = (max(1, round(each * side / longest)) for each in self.size)
        return replace(self, size=(width, height), digest=self.digest + side.to_bytes(4))

    def as_bytes(self) -> InputImage:
        """The same, with a file's bytes for its source."""
        if isinstance(self.source, bytes | Path):
            return replace(self, source=self._data(self.source))
        self.decode().save(file := io.BytesIO(), "PNG", compress_level=1)
        return replace(self, source=file.getvalue(), orientation=1)

    def check(self) -> None:
        """Refuses a file that is cut short or damaged. JPEG and PNG show that in little memory."""
        if not isinstance(self.source, bytes | Path):
            return
        with _opened(self._data(self.source), self.name) as image:
            if image.format == "PNG":
                image.verify()
            else:
                image.draft(None, (1, 1))
                image.load()

    def decode(self) -> Image:
        """Its first frame in RGB, upright, and over white where it is transparent."""
        from PIL import Image as pillow  # noqa: N813

        with _explained(self.name):
            if isinstance(self.source, bytes | Path):
                with _opened(self._data(self.source), self.name) as image:
                    image.load()
            else:
                image = self.source
            image = _in_rgb(image)
            if self.orientation in _UNDO:
                image = image.transpose(pillow.Transpose(_UNDO[self.orientation]))
            if image.size != self.size:
                image = image.resize(self.size, pillow.Resampling.BICUBIC)
            return image

    def _data(self, source: bytes | Path) -> bytes:
        data = source if isinstance(source, bytes) else _read(source)
        if data is not source and not self.digest.startswith(hashlib.sha256(data).digest()):
            raise InputError(f"{self.name} has changed since it was given. Give it again.")
        return data


def decoding_bytes(size: tuple[int, int], kind: str) -> int:
    return size[0] * size[1] * _PIXEL_BYTES.get(kind, _MOST_PIXEL_BYTES)


def check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is over the limit of {format_size(MAX_BYTES)}. Scale it down, or save it as "
            "JPEG."
        )


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {str(path)[:200]}: {cause}.") from error


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image]:
    from PIL import Image as pillow  # noqa: N813
    from PIL import UnidentifiedImageError

    pillow.init()
    with _explained(name):
        try:
            image = pillow.open(io.BytesIO(data), formats=[x for x in FORMATS if x in pillow.OPEN])
        except pillow.DecompressionBombError:
            raise _too_large(name, "far too many pixels") from None
        except UnidentifiedImageError:
            if data[4:11] in (b"ftyphei", b"ftypmif"):
                raise InputError(f"{name} is in HEIC, which cannot be read. {_SAVE}") from None
            kinds = ", ".join(FORMATS)
            raise InputError(f"{name} is damaged, or is not one of {kinds}. {_SAVE}") from None
        yield image


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Its decoders raise many unrelated types.
        message = f"{name} is cut short or damaged: {brief(error)}. Save or send it again."
        raise InputError(message) from error


def _check_header(image: Image, name: str) -> None:
    width, height = image.size
    if not width * height:
        raise InputError(f"{name} has no pixels.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(name, f"{width:,} x {height:,} pixels")
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit or signed values, whose range is unknown. {_SAVE}")


def _too_large(name: str, size: str) -> InputError:
    return InputError(
        f"{name} has {size}, and the limit is {MAX_PIXELS:,} in all and {MAX_SIDE:,} a side. "
        "Scale it down."
    )


def _png_exif(data: bytes) -> bytes | None:
    """Some programs write it after the pixels, which Pillow would decode to get there."""
    if (at := data.rfind(b"eXIf")) < 12 or data[at + 4 : at + 6] not in (b"II", b"MM"):
        return None
    return data[at + 4 : at + 4 + struct.unpack_from(">I", data, at - 4)[0]]


def _orientation(image: Image) -> int:
    """Pillow turns a TIFF itself. Like any viewer, this passes over EXIF that is damaged."""
    from PIL.Image import Image as Base

    try:
        found = None if image.format == "TIFF" else Base.getexif(image).get(_ORIENTATION)
    except Exception:
        return 1
    return found if isinstance(found, int) else 1


def _upright(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if 5 <= orientation <= 8 else size


def _in_rgb(image: Image) -> Image:
    from PIL import Image as pillow  # noqa: N813

    if image.mode.startswith("I;16"):  # Pillow would clip the values, which is nearly all white.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[values == clear] = 255
        image = pillow.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    (white := pillow.new("RGB", image.size, "white")).paste(image, mask=image)
    return white
