"""Decodes sensor_msgs' Image and CompressedImage."""

from __future__ import annotations

import io
import re
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from harness.deploy.onboard.camera_model import read_camera_model
from scenes.common.errors import UserError, require
from scenes.robot.bit_depth import read_rgb_pixels, reduce_to_8_bits

# The channels of each packed encoding. As in cv_bridge, generic matrices have OpenCV's order.
_PACKED_CHANNELS = {
    **{f"{order}{bits}": order for order in ("rgb", "bgr", "rgba", "bgra") for bits in (8, 16)},
    **{f"{bits}uc{len(order)}": order for order in ("bgr", "bgra") for bits in (8, 16)},
    **dict.fromkeys(("mono8", "mono16", "8uc1"), "y"),
}
_YUV422_LUMA_INDEX = {"yuv422": 1, "uyvy": 1, "yuv422_yuy2": 0, "yuyv": 0, "yuy2": 0}
# The chroma subsampling factor, and the index of U in a chroma pair.
_SEMI_PLANAR_LAYOUTS = {"nv12": (2, 0), "nv21": (2, 1), "nv24": (1, 0)}
_BAYER_ENCODING = re.compile("bayer_(rggb|bggr|gbrg|grbg)(8|16)")
_DEPTH_FORMATS = {"16uc1": ("u2", 0.001), "mono16": ("u2", 0.001), "32fc1": ("f4", 1.0)}
_DEPTH_ENCODING = re.compile("(16[us]|32[sf]|64f)c1|compresseddepth", re.IGNORECASE)
_VIDEO_FORMAT = re.compile(r"[hx]\.?26[45]|hevc|\bavc|av1|vp[89]|theora", re.IGNORECASE)
VIDEO_REMEDY = "Decode it to sensor_msgs/Image with image_transport's republish node"


def get_encoding(message: Any) -> str:
    """Return an Image's encoding, or a CompressedImage's format string."""
    return message.format if hasattr(message, "format") else message.encoding


def describe_non_colour(encoding: str) -> str | None:
    """Return why `encoding` is not a colour image's if it denotes depth or video, else None."""
    if _DEPTH_ENCODING.search(encoding):
        return f"The image's encoding is '{encoding}', which is depth. Choose a colour topic."
    if _VIDEO_FORMAT.search(encoding):
        return f"The image's format is '{encoding}', which is a video codec. {VIDEO_REMEDY}."
    return None


def decode_colour(message: Any) -> np.ndarray:
    """Return an Image or CompressedImage `message` as (H, W, 3) uint8 RGB."""
    return reduce_to_8_bits(decode_pixels(message))


def decode_pixels(message: Any) -> np.ndarray:
    """Return an Image or CompressedImage `message` as (H, W, 3) RGB, uint8 or uint16."""
    if reason := describe_non_colour(get_encoding(message)):
        raise UserError(reason)
    encoding = get_encoding(message).lower()
    if hasattr(message, "format"):
        return _decode_compressed(bytes(message.data), encoding)
    if encoding in _YUV422_LUMA_INDEX:
        return _decode_yuv422(message, _YUV422_LUMA_INDEX[encoding])
    if encoding in _SEMI_PLANAR_LAYOUTS:
        return _decode_semi_planar(message, *_SEMI_PLANAR_LAYOUTS[encoding])
    sample_type = "u2" if "16" in encoding else "u1"
    if bayer := _BAYER_ENCODING.fullmatch(encoding):
        return _demosaic_image(_unpack_pixels(message, 1, sample_type)[..., 0], bayer[1])
    require(
        encoding in _PACKED_CHANNELS,
        f"The image's encoding is '{message.encoding}'. Choose a colour topic, in one of: "
        f"{', '.join([*_PACKED_CHANNELS, *_YUV422_LUMA_INDEX, *_SEMI_PLANAR_LAYOUTS])}, bayer_*.",
    )
    channels = _PACKED_CHANNELS[encoding]
    pixels = _unpack_pixels(message, len(channels), sample_type)
    order = [0, 0, 0] if channels == "y" else [channels.index(colour) for colour in "rgb"]
    return pixels if channels == "rgb" else pixels[..., order]


def decode_depth(message: Any, stride: int) -> np.ndarray:
    """Return the depth in metres at every `stride`th row and column."""
    require(
        message.encoding.lower() in _DEPTH_FORMATS,
        f"The depth image's encoding is '{message.encoding}'. Use a 16UC1 or 32FC1 topic.",
    )
    sample_type, unit_m = _DEPTH_FORMATS[message.encoding.lower()]
    return _unpack_pixels(message, 1, sample_type)[::stride, ::stride, 0] * unit_m


def decode_photo(data: bytes) -> np.ndarray:
    """Return `data` as uint8 RGB with its EXIF orientation applied, which phone photos need."""
    return reduce_to_8_bits(_decode_compressed(data, ""))


def get_intrinsics(info: Any) -> tuple[float, float, float, float] | None:
    """Return fx, fy, cx and cy as fractions of the image size, or None if uncalibrated."""
    camera = read_camera_model(info)
    if not (camera and camera.matrix[0] > 0 and camera.matrix[4] > 0 and all(camera.size_px)):
        return None
    return camera.get_intrinsics()


def _decode_compressed(data: bytes, image_format: str) -> np.ndarray:
    """Return RGB pixels. image_transport's format is "ORIGINAL; CODEC compressed STORED"."""
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP", "TIFF"])
        pixels = read_rgb_pixels(ImageOps.exif_transpose(image) if image.getexif() else image)
    except Exception as error:  # Pillow's parsers raise many types on corrupt data
        raise UserError("The image is damaged, or not a JPEG, PNG, WebP or TIFF.") from error
    bayer = _BAYER_ENCODING.match(image_format)
    if bayer and len(image.getbands()) == 1:
        return _demosaic_image(pixels[..., 0], bayer[1])
    # OpenCV's encoders assume BGR, so a matrix that was stored as RGB has red and blue exchanged.
    return pixels[..., ::-1] if re.search(";.*compressed rgb", image_format) else pixels


def _demosaic_image(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """Return one RGB pixel for each 2x2 cell, which suffices at 224 px."""
    height, width = mosaic.shape
    require(min(height, width) >= 2, f"A Bayer image is {width}x{height}. Check its driver.")
    cells = mosaic[: height // 2 * 2, : width // 2 * 2]
    offsets = [divmod(pattern.index(colour), 2) for colour in "rgb"]
    return np.stack([cells[row::2, column::2] for row, column in offsets], -1)


def _decode_yuv422(message: Any, luma_index: int) -> np.ndarray:
    pairs = _unpack_pixels(message, 2, "u1")
    require(message.width % 2 == 0, f"A YUV 4:2:2 image has the odd width {message.width}.")
    u, v = (pairs[:, first::2, 1 - luma_index].repeat(2, 1) for first in (0, 1))
    return _convert_yuv(pairs[..., luma_index], u, v)


def _decode_semi_planar(message: Any, subsampling: int, u_index: int) -> np.ndarray:
    """Return RGB pixels from a luma plane that is followed by a plane of chroma pairs."""
    data, height, width = np.frombuffer(message.data, np.uint8), message.height, message.width
    chroma_height = -(-height // subsampling)
    # Some drivers set step to the total size over the height, instead of the luma plane's stride.
    is_unpadded = len(data) == width * (height + chroma_height * 2 // subsampling)
    step = width if is_unpadded else message.step
    chroma_step = -(-step // subsampling) * 2
    luma = _slice_rows(message, data, height, width, step)
    chroma_bytes = -(-width // subsampling) * 2
    chroma = _slice_rows(message, data[height * step :], chroma_height, chroma_bytes, chroma_step)
    u, v = (
        chroma[:, first::2].repeat(subsampling, 0).repeat(subsampling, 1)[:height, :width]
        for first in (u_index, 1 - u_index)
    )
    return _convert_yuv(luma, u, v)


def _convert_yuv(*planes: np.ndarray) -> np.ndarray:
    """Return RGB pixels for full-range BT.601 Y, U and V `planes`."""
    bands = [Image.fromarray(plane.copy()) for plane in planes]
    return np.asarray(Image.merge("YCbCr", bands).convert("RGB"))


def _unpack_pixels(message: Any, channel_count: int, sample_type: str) -> np.ndarray:
    """Return (H, W, `channel_count`) samples in native byte order, without the row padding."""
    dtype = np.dtype(sample_type)
    data, row_bytes = np.frombuffer(message.data, np.uint8), message.width * channel_count
    rows = _slice_rows(message, data, message.height, row_bytes * dtype.itemsize, message.step)
    if dtype.itemsize > 1:
        stored_type = dtype.newbyteorder(">" if message.is_bigendian else "<")
        rows = np.ascontiguousarray(rows).view(stored_type).astype(dtype, copy=False)
    return rows.reshape(message.height, message.width, channel_count)


def _slice_rows(
    message: Any, data: np.ndarray, row_count: int, row_bytes: int, step: int
) -> np.ndarray:
    require(
        row_count and 0 < row_bytes <= step and len(data) >= row_count * step,
        f"A {message.width}x{message.height} {message.encoding} image with step {message.step} "
        f"has {len(message.data):,} bytes. Check the camera's driver.",
    )
    return data[: row_count * step].reshape(row_count, step)[:, :row_bytes]
