"""Files as people save them become the picture that a viewer shows, and that becomes transformers' own tiles."""

import contextlib
import struct

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert
from PIL import ExifTags, Image

from client.inputs.images.decoding import ImageError, decode
from client.inputs.images.settings import Idefics3Settings, MllamaSettings
from client.inputs.images.sources import Source
from client.inputs.images.tilers import Idefics3Tiler, MllamaTiler
from engine_wire.model.images import VisionSpec
from tests.support.marks import more_examples
from tests.support.vision_checkpoints import data_url, picture, saved

RED, BLUE, WHITE, GREY, BLACK = (255, 0, 0), (0, 0, 255), (255, 255, 255), (100, 100, 100), (0, 0, 0)
SIZES = {"hidden_size": 8, "mlp_size": 8, "num_layers": 1, "num_heads": 1, "norm_eps": 1, "has_tanh_gelu": False}


def halves(left=RED, right=BLUE, mode="RGB"):
    image = Image.new(mode, (32, 16), left)
    image.paste(right, (16, 0, 32, 16))
    return image


def turned(kind):
    """Return a file with EXIF rotation, as from a camera held upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(halves().transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=100)


def greys(left, right, dtype, kind="TIFF"):
    return saved(Image.fromarray(np.array([[left] * 16 + [right] * 16] * 16, dtype)), kind)


def as_psd(image):
    """Pillow reads this format, and does not write it."""
    header = struct.pack(">4sH6xHIIHH12xH", b"8BPS", 1, 3, image.height, image.width, 8, 3, 0)
    return header + b"".join(band.tobytes() for band in image.split())


FILES = {
    **{kind: (saved(halves(), kind, quality=100), RED, BLUE) for kind in ("PNG", "JPEG", "WEBP", "GIF")},
    **{
        kind: (saved(halves(), kind), RED, BLUE)
        for kind in ("BMP", "DIB", "TIFF", "JPEG2000", "PPM", "QOI", "PCX", "TGA")
    },
    "AVIF": (saved(halves(), "AVIF", quality=100), RED, BLUE),
    "ICO": (saved(halves(), "ICO", sizes=[(32, 16)]), RED, BLUE),
    "PSD": (as_psd(halves()), RED, BLUE),
    **{f"turned {kind}": (turned(kind), RED, BLUE) for kind in ("PNG", "JPEG", "WEBP", "AVIF")},
    "turned TIFF": (saved(halves().transpose(Image.Transpose.ROTATE_90), "TIFF", tiffinfo={274: 6}), RED, BLUE),
    "AVIF with alpha": (saved(halves((0, 0, 0, 0), BLUE, "RGBA"), "AVIF", quality=100), WHITE, BLUE),
    "TIFF with alpha": (saved(halves((0, 0, 0, 0), BLUE, "RGBA"), "TIFF", compression="tiff_lzw"), WHITE, BLUE),
    "CMYK TIFF": (saved(halves().convert("CMYK"), "TIFF"), RED, BLUE),
    "Lab TIFF": (saved(halves((108, 128, 128), (255, 128, 128), "LAB"), "TIFF"), GREY, WHITE),
    "fax": (saved(halves(0, 1, "1"), "TIFF", compression="group4"), BLACK, WHITE),
    "pages": (saved(halves(), "TIFF", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
    "16-bit TIFF": (greys(100 * 257, 65_535, "<u2"), GREY, WHITE),
    "big-endian 16-bit TIFF": (greys(100 * 257, 65_535, ">u2"), GREY, WHITE),
    "16-bit PGM": (greys(100 * 257, 65_535, "<u2", "PPM"), GREY, WHITE),
    "32-bit TIFF": (greys(100 * 2**20, 255 * 2**20, "i4"), GREY, WHITE),
    "floats up to 1": (greys(100 / 255, 1.02, "f4"), GREY, WHITE),
    "floats up to 255": (greys(100, 255, "f4"), GREY, WHITE),
    "floats below 0": (greys(-40, 12.5, "f4"), BLACK, WHITE),
    "floats with holes": (greys(np.nan, 100 / 255, "f4"), BLACK, GREY),
    "damaged EXIF": (saved(halves(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff"), RED, BLUE),
    "progressive": (saved(halves(), "JPEG", progressive=True), RED, BLUE),
    "CMYK": (saved(halves().convert("CMYK"), "JPEG", quality=100), RED, BLUE),
    "alpha": (saved(halves((0, 0, 0, 0), (0, 0, 255, 128), "RGBA")), WHITE, (127, 127, 255)),
    "WebP with alpha": (saved(halves((0, 0, 0, 0), BLUE, "RGBA"), "WEBP", lossless=True), WHITE, BLUE),
    "palette": (saved(halves().convert("P")), RED, BLUE),
    "a transparent colour": (saved(halves(), transparency=RED), WHITE, BLUE),
    "GIF with a transparent colour": (saved(halves((0, 0, 0, 0), BLUE, "RGBA"), "GIF"), WHITE, BLUE),
    "animation": (saved(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
    "grey": (saved(halves(100, 255, "L"), "JPEG"), GREY, WHITE),
    "grey with alpha": (saved(halves((100, 255), (0, 0), "LA")), GREY, WHITE),
    "16-bit grey": (saved(Image.fromarray(np.array(halves(100, 255, "L")).astype(np.uint16) * 257)), GREY, WHITE),
    "one bit": (saved(halves(0, 1, "1")), (0, 0, 0), WHITE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_viewer_shows(name):
    data, left, right = FILES[name]
    image = decode(data, 512)
    assert (image.mode, image.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([image.getpixel((4, 8)), image.getpixel((28, 8))], [left, right], atol=4)


@given(st.sampled_from(sorted(FILES)), st.data())
def test_a_damaged_file_is_decoded_or_refused(name, data):
    file = bytearray(FILES[name][0])
    for place, value in data.draw(
        st.dictionaries(st.integers(0, len(file) - 1), st.integers(0, 255), max_size=4)
    ).items():
        file[place] = value
    with contextlib.suppress(ImageError):
        assert decode(bytes(file[: data.draw(st.integers(0, 2 * len(file)))]), 10_000).mode == "RGB"


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "is not a PNG"),
        (saved(halves(), "EPS"), "is not a PNG"),
        (saved(halves(), "PDF"), "is not a PNG"),
        (saved(Image.new("1", (1001, 1000)), "TIFF"), "1001 x 1000 pixels"),
        (saved(picture(99, 99))[:-2000], "is corrupt"),
        (saved(Image.new("1", (1001, 1000))), "1001 x 1000 pixels, over the limit of 1000000"),
        (saved(Image.new("1", (70_000, 1))), "an edge must have 1 to 65535"),
        (saved(Image.new("L", (1000, 1000)), "JPEG") + b"\xff\xda" * 20_000, "20001 scans"),
    ],
    ids=range(8),
)
def test_what_cannot_be_shown_is_refused_with_the_reason(file, words):
    with pytest.raises(ImageError, match=words):
        decode(file, 1_000_000)


def test_a_file_that_pillow_decodes_in_python_has_a_lower_limit():
    with pytest.raises(ImageError, match=r"3000 x 2000 pixels, over the limit of 4194304 .* QOI"):
        decode(struct.pack(">4sIIBB", b"qoif", 3000, 2000, 3, 0), 64_000_000)


def test_a_data_url_may_be_wrapped_escaped_unpadded_or_url_safe():
    url = data_url(file := b"\xfb\xff\xfe" * 40 + b"a")
    header, text = url.split(",")
    for variant in [
        text,
        f"{text[:76]}\r\n{text[76:]}\n",
        text.rstrip("="),
        text.replace("+", "-").replace("/", "_"),
        text.replace("+", "%2B").replace("=", "%3D"),
    ]:
        assert Source(f"{header},{variant}", "", False).read(None) == file


edges = st.one_of(st.integers(1, 70), st.sampled_from([1, 16, 32, 48, 500, 3000]))
RAW = {"do_rescale": False, "do_normalize": False}


def pixels_of(images, size):
    return np.frombuffer(b"".join(each.pixels for each in images), np.uint8).reshape(-1, size, size, 3)


@more_examples(3)
@given(edges, edges, st.sampled_from([16, 48, 53]), st.booleans())
def test_idefics3_tiles_are_those_of_transformers(width, height, longest, is_split):
    own = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": is_split}
    vision = VisionSpec(family="idefics3", token_id=0, tile_size=16, patch_size=8, **SIZES)
    found = Idefics3Tiler(convert(own, Idefics3Settings), vision, "*").cut(picture(width, height), is_one_tile=False)
    expected = transformers.Idefics3ImageProcessorPil(**own, **RAW)(
        [[picture(width, height)]], return_tensors="np", return_row_col_info=True
    )
    assert np.array_equal(pixels_of(found.images, 16), expected["pixel_values"][0].transpose(0, 2, 3, 1))
    assert found.replacement.count("_col_1>") == expected["rows"][0][0]


@more_examples(3)
@given(edges, edges)
def test_mllama_tiles_are_those_of_transformers(width, height):
    own = {"size": {"height": 16, "width": 16}}
    vision = VisionSpec(family="mllama", token_id=0, tile_size=16, patch_size=8, max_tiles=4, **SIZES)
    tiler = MllamaTiler(convert(own, MllamaSettings), vision, "*", 1)
    [found] = tiler.cut(picture(width, height), is_one_tile=False).images
    expected = transformers.MllamaImageProcessorPil(**own, **RAW)([[picture(width, height)]], return_tensors="np")
    assert (found.grid + 1, found.num_tiles) == (expected["aspect_ratio_ids"][0, 0], expected["num_tiles"][0][0])
    assert np.array_equal(
        pixels_of([found], 16), expected["pixel_values"][0, 0, : found.num_tiles].transpose(0, 2, 3, 1)
    )
