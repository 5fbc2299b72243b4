"""Turns uploads into upright sRGB pixels, and back. All of it blocks, so call it on a thread."""

import contextlib
import io

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from .pipeline import Pixels

MAX_PIXELS = 25_000_000
THUMBNAIL = (32, 32)
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")

# Pillow's own limit is higher than ours, and at first only warns.
Image.MAX_IMAGE_PIXELS = None


class BadImage(Exception):
    """The client's mistake. `status` is the HTTP status that says so."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def decode(data: bytes) -> tuple[Pixels, str]:
    """The pixels, and the file's format: "png" or "jpeg"."""
    image, kind = _read(data)
    return np.asarray(image), kind


def thumbnail(data: bytes) -> Pixels:
    return np.asarray(_read(data)[0].resize(THUMBNAIL, Image.Resampling.BOX))


def encode(pixels: Pixels, kind: str) -> bytes:
    image, file = Image.fromarray(pixels), io.BytesIO()
    if kind == "jpeg":
        image.convert("RGB").save(file, kind, quality=90)
    else:
        image.save(file, kind, compress_level=1)
    return file.getvalue()


def _read(data: bytes) -> tuple[Image.Image, str]:
    if not data:
        raise BadImage(400, "The request is empty. Send a PNG or JPEG file as its body.")
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
        # Only the header has been read, so a small file that claims a vast size has cost nothing.
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(
                413,
                f"The picture is {image.width} by {image.height} pixels. Scale it down to "
                f"{MAX_PIXELS // 10**6} megapixels or fewer.",
            )
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, UnidentifiedImageError) and not data.startswith(_SIGNATURES):
            raise BadImage(415, "This is not a PNG or JPEG file. Convert it to one.") from None
        raise BadImage(400, "The file is damaged or cut short. Send it again.") from None
    kind = "png" if image.format == "PNG" else "jpeg"
    # Pillow raises errors of many kinds for damaged EXIF data, which spoils no pixel.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _to_srgb(image), kind


def _to_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip and not scale
        deep = np.asarray(image)
        rgba = Image.fromarray((deep >> 8).astype(np.uint8)).convert("RGBA")
        if (invisible := image.info.get("transparency")) is not None:
            rgba.putalpha(Image.fromarray(deep != invisible))
        return rgba
    rgba = image.convert("RGBA")
    if profile := image.info.get("icc_profile"):
        source = image if image.mode == "CMYK" else rgba.convert("RGB")
        # As in a browser, a profile that does not fit is ignored.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                source, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            assert converted is not None
            converted.putalpha(rgba.getchannel("A"))
            return converted
    return rgba
