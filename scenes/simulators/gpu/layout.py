"""The records that the host writes and the kernels read."""

from typing import Any

import numpy as np
import warp as wp

from scenes.simulators.texture_layout import MAX_LEVELS

# A texture is a table of four int32 per row. Row 0 has its wrap modes and filters, row 1 its width,
# height and last mip level, and the later rows are its `Surfaces.levels`.
LEVEL_ROW = 2
TEXTURE_ROW_COUNT = LEVEL_ROW + MAX_LEVELS


@wp.struct
class SceneAddresses:
    nodes: wp.uint64  # as in bvh.py
    triangles: wp.uint64  # (T, 3, 4) float32: x, y, z of each corner; word 3 is the file index
    attributes: wp.uint64  # (T, 4, 4) float32: red, green, blue, u at each corner; then v, texture
    textures: wp.uint64  # (K, TEXTURE_ROW_COUNT, 4) int32
    words: wp.uint64  # as in `Surfaces`
    lines: wp.uint64  # (L, 4, 4) float32: two padded positions, then two padded colours
    line_count: int


@wp.struct
class Camera:
    """A pinhole camera and the scene that it shows."""

    position: wp.vec3
    rotation: wp.quat
    scene: SceneAddresses


def get_numpy_dtype(struct: Any) -> np.dtype[np.void]:
    """Return the structured type with the memory layout of the Warp `struct`."""
    return np.dtype(struct.numpy_dtype())


@wp.func
def get_camera_axes(rotation: wp.quat) -> tuple[wp.vec3, wp.vec3, wp.vec3]:
    """Return the unit vectors that point right, up and forward in the image."""
    x, y, z, w = rotation[0], rotation[1], rotation[2], rotation[3]
    right = wp.vec3(1.0 - 2.0 * (y * y + z * z), 2.0 * (x * y + z * w), 2.0 * (x * z - y * w))
    up = wp.vec3(2.0 * (x * y - z * w), 1.0 - 2.0 * (x * x + z * z), 2.0 * (y * z + x * w))
    return right, up, wp.cross(up, right)
