"""Decode a texture into the mip levels that habitat-sim would sample."""

import binascii
import contextlib
import io
import struct
from collections.abc import Callable, Iterator

import numpy as np
import opengl_basisu
from numba import uint32
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from scenes.jit import compile_inline, compile_kernel
from scenes.robot.bit_depth import convert_to_rgb

_BASIS, _KTX2 = b"sB", b"\xabKTX 20"
_BASIS_SRGB = 16  # a header flag
_BASIS_HEADER_BYTES = 77
_STRIP_ROWS = 32
# Not Image.open, which rejects large images before we can report their size.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\x89P": PngImageFile,
    b"\xff\xd8": JpegImageFile,
    b"RI": WebPImageFile,
}


def get_mime_type(data: bytes) -> str:
    subtypes = {_BASIS: "x-basis", _KTX2[:2]: "ktx2", b"\x89P": "png", b"RI": "webp"}
    return f"image/{subtypes.get(data[:2], 'jpeg')}"


def read_texture_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the header of `data`. Raise ValueError if it is damaged."""
    if data.startswith(_KTX2):
        return struct.unpack_from("<II", data, 20)
    if data.startswith(_BASIS):
        return struct.unpack_from("<HH", data, struct.unpack_from("<I", data, 65)[0] + 5)
    with _translate_decode_errors():
        return _READERS[data[:2]](io.BytesIO(data)).size


@contextlib.contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, KeyError, EOFError) as error:
        raise ValueError("a texture cannot be decoded") from error


def is_basis_texture(data: bytes) -> bool:
    return data.startswith((_BASIS, _KTX2))


def read_level_sizes(data: bytes) -> list[tuple[int, int]]:
    """Return the width and height of each mip level. Raise ValueError if `data` is damaged."""
    width, height = read_texture_size(data)
    level_count = max(width, height).bit_length()
    if is_basis_texture(data):
        with _open_basis(data) as texture:
            level_count = min(texture.levels, level_count)
    return [(max(width >> level, 1), max(height >> level, 1)) for level in range(level_count)]


def check_texture(data: bytes) -> None:
    """Raise ValueError if `data` is damaged. For JPEG and Basis, this is faster than decoding."""
    if data.startswith(_BASIS) and data[12:14] == _compute_basis_crc(data[_BASIS_HEADER_BYTES:]):
        with _open_basis(data) as texture:
            texture.transcode("bc3", texture.levels - 1)
    elif is_basis_texture(data):
        _transcode_bc3_levels(data)
    else:
        with _translate_decode_errors():
            image = _READERS[data[:2]](io.BytesIO(data))
            image.draft("L", (1, 1))
            image.load()


def decode_mip_levels(data: bytes) -> list[np.ndarray]:
    """Return (H, W, 4) uint8 levels, largest first, top row first. Raise ValueError if damaged."""
    if is_basis_texture(data):
        levels, is_flipped = _transcode_bc3_levels(data)
        return [_decode_bc3(level, is_flipped) for level in levels]
    images = [_decode_image(data)]
    while max(images[-1].shape[:2]) > 1:
        images.append(_downsample_image(images[-1]))
    return images


def transcode_mip_levels(data: bytes, block_level_count: int) -> list[np.ndarray]:
    """Return the levels of a Basis texture, with the first `block_level_count` as BC1 blocks.

    Those are (H / 4, W / 4, 8) uint8 in four-colour mode, and H must be a multiple of 4.
    The other levels are as in `decode_mip_levels`.
    """
    levels, is_flipped = _transcode_bc3_levels(data)
    blocks = [level.data[..., 8:] for level in levels[:block_level_count]]
    if is_flipped:  # the last four bytes of a block are its rows
        blocks = [level[::-1].take([0, 1, 2, 3, 7, 6, 5, 4], axis=2) for level in blocks]
    return blocks + [_decode_bc3(level, is_flipped) for level in levels[block_level_count:]]


def _decode_image(data: bytes) -> np.ndarray:
    """Return the PNG, JPEG or WebP `data` as opaque (H, W, 4) uint8."""
    with _translate_decode_errors():
        image = _READERS[data[:2]](io.BytesIO(data))
        texels = np.empty((image.height, image.width), np.uint32)
        # Pillow stores RGB as RGBX, so a JPEG can be decoded in place, in half the time and memory.
        target = Image.frombuffer("RGBX", image.size, texels, "raw", "RGBX", 0, 1).im
        if image.format == "JPEG" and image.mode == "RGB":
            image.im = target
        image.load()
    if image.im is target:
        texels |= 0xFF000000
        return texels[..., None].view(np.uint8)
    image.info.pop("transparency", None)  # Pillow warns when it discards a palette's alpha
    for top in range(0, image.height, _STRIP_ROWS):  # a whole image would be copied three times
        rows = texels[top : top + _STRIP_ROWS]
        strip = convert_to_rgb(image.crop((0, top, image.width, top + len(rows))))
        rows.ravel()[:] = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint32) | 0xFF000000
    return texels[..., None].view(np.uint8)


def _downsample_image(image: np.ndarray) -> np.ndarray:
    """Return `image` at half size, by one bilinear sample per pixel as OpenGL drivers do."""
    height, width = image.shape[:2]
    if width % 2 == height % 2 == 0:
        return _average_quads(image.view(np.uint32).reshape(height, width))[..., None].view(
            np.uint8
        )
    size = max(width // 2, 1), max(height // 2, 1)
    affine = (width / size[0], 0, 0, 0, height / size[1], 0)
    source = Image.fromarray(image)
    return np.array(
        source.transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    )


@compile_inline
def _average_texels(a: int, b: int) -> int:
    """Return the mean of each byte of `a` and `b`, rounded up."""
    return uint32((a | b) - ((a ^ b) >> 1 & 0x7F7F7F7F))


@compile_kernel
def _average_quads(texels: np.ndarray) -> np.ndarray:
    """Return the mean of each 2 x 2 of the uint32 `texels`; Pillow is several times slower."""
    means = np.empty((texels.shape[0] // 2, texels.shape[1] // 2), np.uint32)
    for y in range(means.shape[0]):
        for x in range(means.shape[1]):
            top = _average_texels(texels[2 * y, 2 * x], texels[2 * y, 2 * x + 1])
            bottom = _average_texels(texels[2 * y + 1, 2 * x], texels[2 * y + 1, 2 * x + 1])
            means[y, x] = _average_texels(top, bottom)
    return means


@contextlib.contextmanager
def _open_basis(data: bytes) -> Iterator[opengl_basisu.Texture]:
    try:
        yield opengl_basisu.open(data)
    except opengl_basisu.BasisuError as error:
        raise ValueError(f"a Basis texture cannot be decoded: {error}") from error


def _transcode_bc3_levels(data: bytes) -> tuple[list[opengl_basisu.Image], bool]:
    """Return the levels of a Basis texture, and whether their bottom row comes first."""
    sizes = read_level_sizes(data)
    with _open_basis(data) as texture:
        # Transcoding to BC3, as habitat-sim does, raises the PSNR against its frames by 25 dB.
        levels = [texture.transcode("bc3", level) for level in range(len(sizes))]
    if [(level.width, level.height) for level in levels] != sizes:
        raise ValueError("a texture's mip levels do not halve")
    return levels, _is_ktx2_bottom_up(data) if data.startswith(_KTX2) else texture.y_flipped


def _decode_bc3(level: opengl_basisu.Image, is_flipped: bool) -> np.ndarray:
    image = Image.frombytes("RGBA", (level.width, level.height), level.data.tobytes(), "bcn", 3)
    return np.asarray(image)[:: -1 if is_flipped else 1]


def _compute_basis_crc(data: bytes | bytearray) -> bytes:
    return struct.pack("<H", binascii.crc_hqx(data, 0xFFFF) ^ 0xFFFF)


def _is_ktx2_bottom_up(data: bytes) -> bool:
    start, length = struct.unpack_from("<II", data, 56)
    return b"KTXorientation\0ru" in data[start : start + length]


def clear_srgb_flag(data: bytes) -> bytes:
    """Return `data` marked linear: habitat-sim darkens Basis and KTX2 textures marked sRGB."""
    patched = bytearray(data)
    if data.startswith(_BASIS) and data[21] & _BASIS_SRGB:
        patched[21] ^= _BASIS_SRGB
        patched[6:8] = _compute_basis_crc(patched[8:_BASIS_HEADER_BYTES])
    elif data.startswith(_KTX2):
        patched[struct.unpack_from("<I", data, 48)[0] + 14] = 1  # the linear transfer function
    return bytes(patched)
