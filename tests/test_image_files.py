"""Images as people save and send them: the right pixels, or an error that says what to do."""

import base64
import io
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, features
from support.images import data_url, saved

from outsize.errors import InputError
from outsize.text import image_parts
from outsize.text.image_parts import MessageImages
from outsize.text.images import MAX_BYTES, InputImage

# Flat blocks, which lossy formats keep, and no two of which are alike.
COLOURS = np.array([[[250, 0, 0], [0, 200, 0], [0, 0, 255]], [[0, 0, 0], [240, 220, 0], [90] * 3]])
PIXELS = COLOURS.repeat(16, 0).repeat(16, 1).astype(np.uint8)
PICTURE = Image.fromarray(PIXELS)
GREY = np.asarray(PICTURE.convert("L"))


def decoded(data):
    image = InputImage.of_bytes(data, "It")
    image.check()
    result = image.decode()
    assert (result.size, result.mode) == (image.size, "RGB")
    return np.asarray(result).astype(int)


def assert_shows(data, expected):
    found, expected = decoded(data), np.asarray(expected)
    assert found.shape[:2] == expected.shape[:2]
    assert np.abs(found - expected.reshape(*found.shape[:2], -1))[8::16, 8::16].max() <= 6


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [PICTURE.rotate(180)]}),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("WEBP", "RGB", {"quality": 95}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("GIF", "RGB", {"save_all": True, "append_images": [PICTURE.rotate(180)]}),
        ("BMP", "RGB", {}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        *[("AVIF", "RGB", {"quality": 95})] * bool(features.check("avif")),
    ],
)
def test_formats_and_modes(kind, mode, options):
    image = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    assert_shows(saved(image, kind, **options), PIXELS)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_grey_of_any_depth(kind):
    for values in GREY, GREY.astype(np.uint16) * 257, (GREY.astype(np.uint16) * 257).astype(">u2"):
        assert_shows(saved(Image.fromarray(values), kind), GREY)
    assert_shows(saved(Image.fromarray(GREY > 100), kind), 255 * (GREY > 100))


def test_what_is_transparent_is_white():
    expected = np.where(GREY[..., None] == 0, 255, PIXELS)
    with_alpha = Image.fromarray(np.dstack([PIXELS, 255 * (GREY > 0).astype(np.uint8)]))
    assert_shows(saved(with_alpha), expected)
    assert_shows(saved(with_alpha, "WEBP", lossless=True), expected)
    assert_shows(saved(with_alpha.convert("LA")), np.where(GREY == 0, 255, GREY))
    assert_shows(saved(PICTURE, transparency=(0, 0, 0)), expected)
    for kind in "PNG", "GIF":
        assert_shows(
            saved(p := PICTURE.quantize(), kind, transparency=p.getpixel((0, 16))), expected
        )
    with_alpha.putalpha(51)
    assert_shows(saved(with_alpha), 204 + PIXELS / 5)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_undone(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(PICTURE, kind, exif=exif, **{} if kind == "TIFF" else {"quality": 95})
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((32, 48) if orientation > 4 else (48, 32))
        assert_shows(data, expected)
        given = InputImage.of_pillow(Image.open(io.BytesIO(data)), "It")
        assert np.array_equal(given.as_bytes().decode(), expected)


def test_exif_after_the_pixels_and_exif_that_is_damaged():
    (exif := Image.Exif())[0x0112] = 6
    data = saved(PICTURE)
    late = data[:-12] + chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + data[-12:]
    assert_shows(late, np.rot90(PIXELS, -1))
    assert_shows(saved(PICTURE, "JPEG", exif=b"Exif\0\0nonsense"), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short(kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    data = saved(noise, kind)
    for kept in 0, 9, len(data) // 2, len(data) - 200:
        with pytest.raises(InputError, match=r"It is (cut short or )?damaged"):
            InputImage.of_bytes(data[:kept], "It").check()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 8192), (40_000, 1), (10_000, 10_000), (1 << 20, 1 << 20)])
def test_too_many_pixels_are_refused_from_the_header(size):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    data = saved(PICTURE)
    with (
        mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError),
        pytest.raises(InputError, match=r"pixels, and the limit.*Scale it down"),
    ):
        InputImage.of_bytes(data[:8] + header + data[33:], "It")


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not one of JPEG"),
        (saved(PICTURE, "EPS"), "not one of JPEG"),
        (saved(PICTURE.convert("F"), "TIFF"), "range is unknown"),
        (None, "over the limit of 32"),
    ],
    ids=range(5),
)
def test_other_refusals(data, complaint):
    with pytest.raises(InputError, match=complaint):
        InputImage.of_bytes(data or bytes(MAX_BYTES + 1), "It")


def test_every_form_of_a_part(tmp_path, monkeypatch):
    data, url = saved(PICTURE), data_url(PICTURE)
    (path := tmp_path / "a b.png").write_bytes(data)
    text = base64.b64encode(data).decode()
    inline = [
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": url.rstrip("=")},
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"image_url": "data:image/jpeg;base64," + base64.encodebytes(data).decode()},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"type": "image", "base64": base64.urlsafe_b64encode(data).decode()},
    ]
    local = [
        {"type": "image_pil", "image_pil": PICTURE},
        {"type": "image", "image": data},
        {"type": "image", "image": {"bytes": None, "path": str(path)}},
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image_url", "image_url": {"url": path.as_uri()}},
    ]
    for part in inline + local:
        images = MessageImages(local=part in local)
        before, image, after = images.pieces(images.marked(["a", "b", part, {"text": "c"}]))
        assert (before, after) == ("a\nb", "c")
        assert np.array_equal(image.decode(), PIXELS)
    monkeypatch.setattr(InputImage, "of_file", None)
    for part in local[2:]:
        with pytest.raises(InputError, match="no address or path is opened"):
            MessageImages().mark(part)


def test_a_file_that_changes_or_is_missing(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(PICTURE))
    image = InputImage.of_file(path)
    path.write_bytes(saved(PICTURE.rotate(180)))
    with pytest.raises(InputError, match="has changed"):
        image.decode()
    with pytest.raises(InputError, match=r"b\.png: No such file"):
        InputImage.of_file(tmp_path / "b.png")


def test_limits_of_a_conversation(monkeypatch):
    monkeypatch.setattr(image_parts, "MAX_IMAGES", 2)
    images, url = MessageImages(), data_url(PICTURE.resize((1024, 300)))
    whole, low = (images[images.add(url, detail)] for detail in ("high", "low"))
    assert (whole.decode().size, low.decode().size) == ((1024, 300), (512, 150))
    assert whole.digest != low.digest
    with pytest.raises(InputError, match="up to 2 images"):
        images.add(url)
    with pytest.raises(InputError, match="not valid base64"):
        MessageImages().add("data:image/png;base64,é!")
