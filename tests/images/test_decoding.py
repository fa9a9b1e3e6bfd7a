import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from nemo_inference.errors import InvalidRequestError
from nemo_inference.images.decoding import decode, file_in
from tests.support.images import noise, saved

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
RED, GREY, WHITE = (200, 30, 40), (128, 128, 128), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (16, 8), colour)


def with_second_frame(format):
    return saved(flat("RGB", RED), format, save_all=True, append_images=[flat("RGB", "blue")])


def claiming(width, height):
    """A PNG whose header gives another size."""
    file = saved(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


SAVED = {
    **{format: (saved(flat("RGB", RED), format), RED) for format in FORMATS},
    **{f"several frames, {format}": (with_second_frame(format), RED) for format in ("PNG", "MPO", "WEBP", "GIF")},
    **{f"grey {format}": (saved(flat("L", 128), format), GREY) for format in FORMATS},
    **{f"clear {format}": (saved(flat("RGBA", (9, 9, 9, 0)), format), WHITE) for format in ("PNG", "WEBP", "GIF")},
    "progressive": (saved(flat("RGB", RED), "JPEG", progressive=True), RED),
    "a video after the end": (saved(flat("RGB", RED), "JPEG") + random.Random(0).randbytes(1 << 20), RED),
    "unreadable EXIF": (saved(flat("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
    "CMYK": (saved(flat("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "one bit": (saved(flat("1", 1)), WHITE),
    "16-bit grey": (saved(flat("I;16", 0x8080)), GREY),
    "16-bit grey with a clear level": (saved(flat("I;16", 0x8080), transparency=0x8080), WHITE),
    "half clear grey": (saved(flat("LA", (0, 127))), GREY),
    "a clear colour": (saved(flat("RGB", RED), transparency=RED), WHITE),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_colour_that_a_viewer_shows(name):
    file, colour = SAVED[name]
    np.testing.assert_allclose(np.array(decode("", file), int), np.full((8, 16, 3), colour), atol=3)


def test_a_large_transparent_image_is_what_transformers_makes_of_it():
    (image := noise(0, 700, 800)).putalpha(noise(1, 700, 800).convert("L"))
    assert np.array_equal(decode("", saved(image, compress_level=0)), convert_to_rgb(image, return_numpy=True))


@pytest.mark.parametrize("format", FORMATS[:3])
def test_every_exif_orientation_is_undone(format):
    for orientation in range(10):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        file = saved(noise(0), format, exif=exif)
        assert decode("", file).size == ((30, 50) if 5 <= orientation <= 8 else (50, 30))
        assert np.array_equal(decode("", file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


REFUSED = {
    "empty": (b"", "not a PNG, JPEG, WebP or GIF"),
    "TIFF": (saved(noise(0), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
    **{f"cut-off {format}": (saved(noise(0), format)[:-200], "broken") for format in FORMATS},
    "large": (claiming(10_000, 10_000), "10000 by 10000; the limit is 67108864 pixels"),
    "vast": (claiming(60_000, 60_000), "limit of 67108864 pixels"),
    "thin": (claiming(70_000, 1), "65535 on a side"),
    "scans": (saved(noise(0), "JPEG") + b"\xff\xda" * 1000, "1001 scans"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_the_cause(name):
    file, cause = REFUSED[name]
    with pytest.raises(InvalidRequestError, match=f"^field: .*{cause}"):
        decode("field", file)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_an_image_or_is_refused():
    rng, outcomes = random.Random(0), set()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for format in FORMATS * 100:
        file = bytearray(saved(noise(0, 9, 7), format, exif=exif))
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            outcomes.add(decode("", bytes(file)).mode)
        except InvalidRequestError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_base64_is_read_as_tools_write_it():
    for length in range(400_000, 400_003):
        file = random.Random(length).randbytes(length)
        wrapped = base64.encodebytes(file).replace(b"\n", b"\r\n")
        for digits in base64.b64encode(file), base64.urlsafe_b64encode(file).rstrip(b"="), wrapped:
            for head in "data:image/jpg;base64,", "DATA:;charset=utf-8;BASE64, ":
                assert file_in("", head + digits.decode()) == file


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("iVBORw0KGgo=", "only data: URLs"),
        ("data:image/png,abc", ";base64 before its comma"),
        ("data:image/png;base64,b'iVBORw0KGgo='", "not base64"),
        ("data:image/png;base64,iVBORw0K…", "not base64"),
    ],
)
def test_a_bad_url_is_refused_with_the_cause(url, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        file_in("", url)
