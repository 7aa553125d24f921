"""The in-memory representation of a scene."""

from dataclasses import dataclass, field

import numpy as np

REPEAT, CLAMP, MIRROR = 10497, 33071, 33648  # glTF's wrap modes
LINEAR, TRILINEAR = 9729, 9987  # glTF's filter modes

# Habitat assumes that a .glb is Z-up, unlike glTF: file (x, y, z) is world (x, z, -y).
FILE_TO_WORLD = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


@dataclass(frozen=True)
class Texture:
    data: bytes  # PNG, JPEG, WebP, Basis or KTX2
    wrap: tuple[int, int] = (REPEAT, REPEAT)
    filters: tuple[int, int] = (LINEAR, TRILINEAR)  # magnification, minification


@dataclass(frozen=True)
class Mesh:
    """Unlit triangles in the world frame: a pixel is its texture times its tint."""

    triangles: np.ndarray  # (T, 3, 3) float32 metres, anticlockwise from the front
    uvs: np.ndarray  # (T, 3, 2) float32
    tints: np.ndarray  # (T, 3, 3) float32, base colour times vertex colour
    texture_ids: np.ndarray  # (T,) int32, -1 for none
    textures: list[Texture]
    # (L, 2, 6) float32 position and colour of each endpoint. CAD exports draw edges as lines.
    lines: np.ndarray = field(default_factory=lambda: np.zeros((0, 2, 6), np.float32))
    # (H, 3, 3) float32 triangles that are obstacles but are not drawn, such as glass.
    hidden_triangles: np.ndarray = field(default_factory=lambda: np.zeros((0, 3, 3), np.float32))

    @property
    def collision_triangles(self) -> np.ndarray:
        if not len(self.hidden_triangles):
            return self.triangles
        return np.concatenate([self.triangles, self.hidden_triangles])
