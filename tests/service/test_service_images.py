"""Files as people really upload them."""

import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from support.pictures import handmade_png, saved, scene

from examples.service.images import BadImage, decode, encode

RGBA = scene(alpha=True)
OPAQUE = scene()
RGB = Image.fromarray(OPAQUE[..., :3])
GREY = OPAQUE[..., 0]
SHARP = {"quality": 98, "subsampling": 0}


def grey_as_rgba(alpha=255):
    return np.stack([GREY, GREY, GREY, np.broadcast_to(alpha, GREY.shape)], -1)


def assert_decodes(data, expected, kind="png", tolerance=0):
    pixels, found = decode(data)
    assert (pixels.dtype, pixels.shape, found) == (np.uint8, np.shape(expected), kind)
    assert abs(pixels.astype(int) - expected).mean() <= tolerance


def test_plain_pngs():
    assert_decodes(saved(RGBA), RGBA)
    assert_decodes(saved(RGB), OPAQUE)
    assert_decodes(saved(GREY), grey_as_rgba())
    assert_decodes(saved(RGBA[..., [0, 3]]), grey_as_rgba(RGBA[..., 3]))
    assert_decodes(saved(np.array([[True, False]])), [[[255] * 4, [0, 0, 0, 255]]])
    assert_decodes(encode(RGBA, "png"), RGBA)


def test_a_palette_with_transparency():
    chunks = (b"PLTE", bytes([255, 0, 0, 0, 9, 200])), (b"tRNS", bytes([128]))
    png = handmade_png(2, 1, 8, 3, bytes([0, 1, 0]), *chunks)
    assert_decodes(png, [[[0, 9, 200, 255], [255, 0, 0, 128]]])


def test_16_bits_are_scaled_and_not_clipped():
    deep = GREY.astype("u2") * 257
    assert_decodes(saved(deep), grey_as_rgba())
    invisible = int(deep[3, 3])
    assert_decodes(saved(deep, transparency=invisible), grey_as_rgba((deep != invisible) * 255))
    for colour_type, channels, expected in [
        (2, OPAQUE[..., :3], OPAQUE),
        (4, RGBA[..., [0, 3]], grey_as_rgba(RGBA[..., 3])),
        (6, RGBA, RGBA),
    ]:
        rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in channels)
        assert_decodes(handmade_png(*RGB.size, 16, colour_type, rows), expected)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (RGB, {}, OPAQUE),
        (RGB, {"progressive": True}, OPAQUE),
        (RGB.convert("CMYK"), {}, OPAQUE),
        (GREY, {}, grey_as_rgba()),
        (RGB, {"icc_profile": b"not a profile"}, OPAQUE),
        pytest.param(
            RGB,
            {"exif": b"Exif\0\0II*\0\x08\0\0\0\xff\xffjunk"},
            OPAQUE,
            marks=pytest.mark.filterwarnings("ignore:Corrupt EXIF"),
        ),
    ],
    ids=["rgb", "progressive", "cmyk", "grey", "bad profile", "bad exif"],
)
def test_jpegs(image, options, expected):
    assert_decodes(saved(image, "jpeg", **SHARP, **options), expected, "jpeg", 2)


def test_a_phones_jpeg_with_a_second_picture_inside():
    data = saved(RGB, "mpo", save_all=True, append_images=[RGB.rotate(90)], **SHARP)
    assert_decodes(data, OPAQUE, "jpeg", 2)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ")
    profile = red_and_blue_swapped.replace(b"????", b"bXYZ")
    assert_decodes(saved(RGBA, icc_profile=profile), RGBA[..., [2, 1, 0, 3]], tolerance=1)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (2, OPAQUE[:, ::-1]),
        (3, OPAQUE[::-1, ::-1]),
        (6, np.rot90(OPAQUE, -1)),
        (8, np.rot90(OPAQUE)),
    ],
)
def test_exif_rotation(kind, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_decodes(saved(RGB, kind, exif=exif, **SHARP), upright, kind, 2)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_file_cut_anywhere_is_refused(kind):
    data = saved(RGB, kind)
    for length in range(4, len(data) - 30, 7):
        with pytest.raises(BadImage, match="cut short") as caught:
            decode(data[:length])
        assert caught.value.status == 400


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_damage_gives_pixels_or_a_refusal(kind):
    data = np.frombuffer(saved(RGB, kind, exif=Image.Exif()), "u1")
    random, outcomes = np.random.default_rng(1), set()
    for _ in range(300):
        damaged = data.copy()
        damaged[random.integers(0, 200, 2)] = random.integers(0, 256, 2)
        try:
            outcomes.add(decode(damaged.tobytes())[0].shape[2:])
        except BadImage as error:
            outcomes.add(error.status)
    assert 400 in outcomes
    assert outcomes <= {(4,), 400, 413, 415}


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (handmade_png(8000, 8000, 1, 0, bytes(1001 * 8000)), 413),
        (handmade_png(2**31 - 1, 2**31 - 1, 8, 6, b""), 413),
        (handmade_png(0, 0, 8, 6, b""), 400),
        (handmade_png(1, 1, 8, 0, b"\0\0", (b"zTXt", b"k\0\0" + zlib.compress(bytes(9**7)))), 400),
        (saved(RGB, "gif"), 415),
        (saved(RGB, "tiff"), 415),
    ],
    ids=["bomb", "largest", "no pixels", "text bomb", "gif", "tiff"],
)
def test_refusals(data, status):
    with pytest.raises(BadImage) as caught:
        decode(data)
    assert caught.value.status == status
