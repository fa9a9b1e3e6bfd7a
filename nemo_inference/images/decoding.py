"""A `data:` URL as the upright RGB image that a viewer shows. No other kind of URL is ever opened."""

import base64
import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

from nemo_inference.errors import InvalidRequestError

MOST_PIXELS = 1 << 26
LONGEST_SIDE = 65_535  # resizing needs memory for each pixel of a side
MOST_SCANS = 1000  # each takes a pass over the whole JPEG, and may be a few bytes; encoders write about ten

_SLICE = 1 << 18  # digits or pixels for one call that holds the GIL
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_HEAD = re.compile(r"\s{0,16}data:([^,]{0,256}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.")  # they are about a caller's file, which is used or refused


def file_in(field: str, url: str) -> bytes:
    """The file itself says what format it has, so the media type is not read."""
    if not (head := _HEAD.match(url)):
        problem = "only data: URLs are taken, such as data:image/png;base64,...; the server fetches nothing"
        raise InvalidRequestError(field, f"{problem} and reads no path")
    if not head[1].rstrip().lower().endswith(";base64"):
        raise InvalidRequestError(field, "a data: URL must have ;base64 before its comma")
    try:
        return b"".join(_from_base64(url, head.end()))
    except ValueError:
        raise InvalidRequestError(field, "what follows the comma is not base64") from None


def _from_base64(text: str, start: int) -> Iterator[bytes]:
    """Either alphabet, in lines or not, and with or without its padding."""
    digits = b""
    for at in range(start, len(text), _SLICE):
        digits += text[at : at + _SLICE].encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
        whole = len(digits) // 4 * 4
        yield base64.b64decode(digits[:whole], validate=True)
        digits = digits[whole:]
    yield base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)


def decode(field: str, file: bytes) -> Image.Image:
    """An animation gives its first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if problem := _excess(image, file):
            raise InvalidRequestError(field, problem)
        image.load()
        turn = _turn(image)
        image = _on_white(_in_eight_bits(image))
        return image if turn is None else image.transpose(turn)
    except (InvalidRequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(field, f"the image has more than the limit of {MOST_PIXELS} pixels") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequestError(field, "it is not a PNG, JPEG, WebP or GIF file, or its header is broken") from None
    except Exception as error:  # each of Pillow's readers has its own
        raise InvalidRequestError(field, f"the image is broken: {str(error)[:200]}") from None


def _excess(image: Image.Image, file: bytes) -> str | None:
    """The limit that the image exceeds, if any. It decodes no pixels."""
    width, height = image.size
    if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
        return f"the image is {width} by {height}; the limit is {MOST_PIXELS} pixels, and {LONGEST_SIDE} on a side"
    if image.format in ("JPEG", "MPO") and (scans := file.count(b"\xff\xda")) > MOST_SCANS:
        return f"the JPEG has {scans} scans; the limit is {MOST_SCANS}"
    return None


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the EXIF data anew, and fails on tags that some cameras get wrong."""
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore what they cannot read
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow scales 16-bit colour down as it reads, but would clip 16-bit grey to white."""
    if image.mode != "I;16":
        return image
    levels = [level >> 8 for level in range(1 << 16)]
    if (clear := image.info.pop("transparency", None)) is not None:
        levels[clear] = 255
    return image.convert("I").point(levels, "L")


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    out, rows = Image.new("RGB", image.size, None), _SLICE // image.width
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        out.paste(Image.alpha_composite(Image.new("RGBA", band.size, "white"), band).convert("RGB"), (0, top))
    return out
