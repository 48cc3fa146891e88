import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mm_rl.data.images import decode_image
from mm_rl.errors import RowError


def saved(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def pixels(content):
    image = decode_image(content, "here")
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def test_alpha_is_blended_onto_white():
    layer = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    alpha = layer[..., 3:] / 255
    assert np.abs(pixels(saved(Image.fromarray(layer))) - (layer[..., :3] * alpha + 255 * (1 - alpha))).max() <= 1


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 0, 0, 200, 10, 30])
    assert pixels(saved(image, kind, transparency=0)).tolist() == [[[255, 255, 255], [200, 10, 30]]]


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("1", 1, "PNG", [255, 255, 255]),
        ("L", 90, "PNG", [90, 90, 90]),
        ("LA", (0, 51), "PNG", [204, 204, 204]),
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
        ("CMYK", (255, 0, 0, 0), "TIFF", [0, 255, 255]),
        ("I;16", 257 * 100, "PNG", [100, 100, 100]),
        ("I;16B", 257 * 100, "TIFF", [100, 100, 100]),
        ("I;16", 257 * 7, "PPM", [7, 7, 7]),
        ("F", 0.2, "TIFF", [51, 51, 51]),
    ],
)
def test_colour_modes(mode, colour, kind, expected):
    assert np.abs(pixels(saved(Image.new(mode, (8, 8), colour), kind)) - expected).max() <= 1


def test_sixteen_bit_transparency():
    image = Image.fromarray(np.array([[1000, 257 * 9]], np.uint16))
    assert pixels(saved(image, transparency=1000))[0, :, 0].tolist() == [255, 9]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(kind, orientation, quarter_turns):
    stored = np.random.default_rng(1).integers(0, 256, (3, 5, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(pixels(saved(Image.fromarray(stored), kind, exif=exif)), np.rot90(stored, quarter_turns))


def png_claiming(side):
    content = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


NOISE = Image.fromarray(np.random.default_rng(2).integers(0, 256, (64, 64, 3), np.uint8))
FAULTS = {
    "cut png": (saved(NOISE)[:5000], "cannot be decoded"),
    "cut jpeg": (saved(NOISE, "JPEG")[:1500], "cannot be decoded"),
    "web page": (b"<html>404</html>", "not in a known format"),
    "postscript": (saved(NOISE, "EPS"), "not in a known format"),
    "large": (png_claiming(8193), "8193 x 8193, over the limit"),
    "huge": (png_claiming(100_000), "over the limit of 67,108,864 pixels"),
    "measurements": (saved(Image.new("F", (2, 2), 900.0), "TIFF"), "outside 0 to 1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_image_names_its_row_and_cause(fault):
    content, cause = FAULTS[fault]
    with pytest.raises(RowError, match=f"^a.jsonl, row 4: .*{cause}"):
        decode_image(content, "a.jsonl, row 4")


def test_bad_paths(tmp_path):
    with (tmp_path / "big.png").open("wb") as file:
        file.truncate(65 * 2**20)
    for name, cause in {"gone.png": "does not exist", ".": "not a file", "big.png": "64 MiB", "a\0": "be read"}.items():
        with pytest.raises(RowError, match=cause):
            decode_image(tmp_path / name, "here")
