"""Decoding an image to the RGB pixels that a person sees on opening it."""

import io
import stat
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mm_rl.data.row import MAX_IMAGE_PIXELS, MAX_ROW_BYTES, ImageSource
from mm_rl.errors import RowError

# Pillow knows more, but some of those start outside programs or are not images.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def decode_image(source: ImageSource, origin: str) -> Image.Image:
    """Upright, 8-bit RGB, with transparency on white; of an animation, the first frame. Raises `RowError`."""
    subject = f"{origin}: " + (f"the image {source}" if isinstance(source, Path) else "an embedded image")
    content = _file_content(source, subject) if isinstance(source, Path) else source
    too_large = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise RowError(f"{subject} is {image.width} x {image.height}, {too_large}")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _on_white(_eight_bit(image))
    except (RowError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RowError(f"{subject} is {too_large}") from None
    except UnidentifiedImageError:
        raise RowError(f"{subject} is not in a known format ({', '.join(FORMATS)}). Save it as one of them.") from None
    except Exception as error:  # Pillow's decoders report damage with a dozen exception types.
        raise RowError(f"{subject} cannot be decoded ({error}). Replace it, or remove the row.") from None


def _file_content(path: Path, subject: str) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RowError(f"{subject} is not a file. Give the path of one image.")
        if status.st_size > MAX_ROW_BYTES:
            raise RowError(f"{subject} is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Scale it down.")
        return path.read_bytes()
    except FileNotFoundError:
        raise RowError(f"{subject} does not exist. Give a path relative to the data file, or a full one.") from None
    except (OSError, ValueError) as error:
        raise RowError(f"{subject} cannot be read ({error}). Check its path and permissions.") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales 16-bit and float grey to 8 bits. Pillow's own conversion clips at 255, which leaves a white image."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its grey values are outside 0 to {white}")
    grey = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(layer, mask=layer)
    return background
