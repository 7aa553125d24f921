"""Decode and convert texture images while a scene is read. Most scenes need neither."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from scenes.files.limits import check_texture_size
from scenes.files.textures import decode_mip_levels, is_basis_texture, read_texture_size
from scenes.robot.bit_depth import convert_to_rgb

_PNG, _JPEG = b"\x89PNG", b"\xff\xd8"
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "DDS", "GIF", "PPM", "TIFF", "TGA")
_PNG_BIT_DEPTH = slice(24, 25)


def check_image_header(data: bytes, path: Path) -> bytes:
    """Return `data`, an image of the scene file at `path`, if its size is within the limit."""
    check_texture_size(path, max(read_image_size(data)), 0)
    return data


def _is_native_format(data: bytes) -> bool:
    """Return whether `data` is in a format that `Texture.data` may hold."""
    return data.startswith((_PNG, _JPEG, b"RIFF")) or is_basis_texture(data)


def read_image_size(data: bytes) -> tuple[int, int]:
    if _is_native_format(data):
        return read_texture_size(data)
    with _open_image(data) as image:
        return image.size


def has_alpha_channel(data: bytes) -> bool:
    """Return whether the header of `data` allows transparent texels."""
    if data.startswith(_JPEG) or is_basis_texture(data):
        return not data.startswith(_JPEG)
    with _open_image(data) as image:
        return image.has_transparency_data


def needs_conversion(data: bytes) -> bool:
    is_16_bit = data.startswith(_PNG) and data[_PNG_BIT_DEPTH] == bytes([16])
    return is_16_bit or not _is_native_format(data)


def convert_image(data: bytes) -> bytes:
    """Return `data` if the renderers can decode it, and otherwise an 8-bit PNG of it."""
    return encode_png(decode_image(data).convert("RGB")) if needs_conversion(data) else data


def decode_image(data: bytes) -> Image.Image:
    """Return `data` as 8-bit RGBA."""
    if is_basis_texture(data):
        return Image.fromarray(decode_mip_levels(data)[0])
    with _open_image(data) as image:
        if not image.mode.startswith("I"):
            return image.convert("RGBA")
        levels = np.asarray(image)  # 16-bit greyscale, which `convert` would clip at 255
        alpha = np.where(levels == image.info.get("transparency", -1), np.uint8(0), np.uint8(255))
        return Image.fromarray(np.dstack([np.asarray(convert_to_rgb(image)), alpha]))


def encode_png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


@contextlib.contextmanager
def _open_image(data: bytes) -> Iterator[Image.Image]:
    """Yield the lazily decoded image. Raise ValueError if it is damaged."""
    # Pillow's own limit is below ours, and applies before the size can be reported.
    default_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except (OSError, SyntaxError, EOFError, RuntimeError) as error:
        formats = "PNG, JPEG, WebP, AVIF, BMP, DDS, TGA, TIFF, Basis or KTX2"
        raise ValueError(f"a texture cannot be decoded as {formats}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = default_limit
