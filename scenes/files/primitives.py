"""The format-independent output of a scene reader, which `build_mesh` converts to a `Mesh`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from scenes.files.mesh import Texture

type Colour = tuple[float, ...]  # red, green, blue

WHITE: Colour = (1.0, 1.0, 1.0)
BLACK: Colour = (0.0, 0.0, 0.0)
BLEND_CUTOFF = 0.5  # no simulator blends, so a translucent surface is either drawn or omitted

_MAX_COORDINATE = 1e15


@dataclass(frozen=True)
class TextureMap:
    """A texture, its set of texture coordinates, and their transform (KHR_texture_transform)."""

    texture: Texture
    uv_set: int = 0
    offset: tuple[float, ...] = (0.0, 0.0)
    rotation_rad: float = 0.0
    scale: tuple[float, ...] = (1.0, 1.0)

    def transform_uvs(self, uv_sets: Mapping[int, np.ndarray]) -> np.ndarray:
        cos, sin = np.cos(self.rotation_rad), np.sin(self.rotation_rad)
        rotation = np.array([[cos, -sin], [sin, cos]])
        return check_finite((uv_sets[self.uv_set] * self.scale) @ rotation + self.offset)


@dataclass(frozen=True)
class AlphaTest:
    """A point is drawn if `factor` times its texel and its vertex alpha is at least `cutoff`."""

    factor: float
    texture_map: TextureMap | None = None
    # "opacity" is the alpha channel, or the luminance of an image that has none.
    # "transmission" is the red channel, and inverts the test.
    channel: Literal["alpha", "opacity", "transmission"] = "alpha"
    cutoff: float = BLEND_CUTOFF
    is_solid: bool = True  # whether the parts that fail the test remain obstacles


@dataclass(frozen=True)
class Material:
    base_colour: Colour = WHITE
    base_map: TextureMap | None = None
    emissive_colour: Colour = BLACK
    emissive_map: TextureMap | None = None
    alpha_test: AlphaTest | None = None
    is_double_sided: bool = False

    @property
    def texture_maps(self) -> list[TextureMap]:
        alpha_map = self.alpha_test.texture_map if self.alpha_test else None
        return list(filter(None, [self.base_map, self.emissive_map, alpha_map]))


INVISIBLE = Material(alpha_test=AlphaTest(0.0))


@dataclass(frozen=True, eq=False)
class Primitive:
    """Indexed triangles or lines with one material."""

    positions: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3) vertex indices, or (F, 2) for lines
    material: Material
    colours: np.ndarray | None = None  # (V, 3) or (V, 4), from 0 to 1
    uv_sets: Mapping[int, np.ndarray] = field(default_factory=dict)  # (V, 2), origin at top left


class Instances(NamedTuple):
    """A primitive, drawn once per transform."""

    primitive: Primitive
    transforms: np.ndarray  # (N, 4, 4)

    @classmethod
    def from_primitive(cls, primitive: Primitive) -> Instances:
        return cls(primitive, np.eye(4)[None])

    def apply_transform(self, transform: np.ndarray) -> Instances:
        return Instances(self.primitive, transform @ self.transforms)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (N, V, 3) images of the (V, 3) `points`."""
        return points @ self.transforms[:, :3, :3].mT + self.transforms[:, None, :3, 3]


def compose_transform(
    translation: ArrayLike = (0, 0, 0), rotation: ArrayLike = (0, 0, 0, 1), scale: ArrayLike = 1
) -> np.ndarray:
    """Return (..., 4, 4) matrices that scale, rotate by (x, y, z, w) and then translate."""
    quaternions = np.array(rotation, float)
    rotations = scipy.spatial.transform.Rotation.from_quat(quaternions).as_matrix()
    linear = rotations * (np.ones(3) * np.array(scale, float))[..., None, :]
    offsets = np.array(translation, float)
    matrices = np.zeros((*np.broadcast_shapes(linear.shape[:-2], offsets.shape[:-1]), 4, 4))
    matrices[..., :3, :3], matrices[..., :3, 3], matrices[..., 3, 3] = linear, offsets, 1
    return matrices


def parse_floats(values: ArrayLike, count: int) -> tuple[float, ...]:
    """Return the first `count` of `values`. Raise ValueError unless they are finite numbers."""
    return tuple(check_finite(np.array(values, float)[:count].reshape(count)).tolist())


def check_finite(array: np.ndarray) -> np.ndarray:
    if not np.abs(array).max(initial=0) < _MAX_COORDINATE:
        raise ValueError("some coordinates or colours are not finite")
    return array
