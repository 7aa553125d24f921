"""Habitat's `.navmesh` file: one Detour tile behind a short header."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scenes.common.errors import require
from scenes.files.gltf import create_damaged_file_error

MAX_CORNERS = 6
_MAX_INDEX = 0x7FFF
_SET = struct.Struct("<4sii5fii")
_SETTINGS = struct.Struct("<13f4B")
_PREFIX = struct.Struct("<Ii")
_TILE = struct.Struct("<4s14i10f")
_LINK_BYTES = 12
_POLYGON = np.dtype(
    [
        ("first_link", "<u4"),
        ("vertices", "<u2", MAX_CORNERS),
        ("neighbours", "<u2", MAX_CORNERS),
        ("flags", "<u2"),
        ("count", "u1"),
        ("area", "u1"),
    ]
)
_DETAIL = np.dtype(
    [("vertex_base", "<u4"), ("base", "<u4"), ("vertices", "u1"), ("count", "u1"), ("pad", "<u2")]
)


@dataclass(frozen=True)
class NavmeshSettings:
    """The defaults are Habitat's, which a version 1 file is presumed to have."""

    cell_m: float = 0.05
    cell_height_m: float = 0.2
    height_m: float = 1.5
    radius_m: float = 0.1
    climb_m: float = 0.2
    slope_deg: float = 45.0


@dataclass(frozen=True)
class NavmeshData:
    """Convex polygons, anticlockwise from above. Edge k runs from corner k to corner k + 1."""

    settings: NavmeshSettings
    corners: np.ndarray  # (P, 6, 3); unused slots repeat corner 0
    counts: np.ndarray  # (P,) corners in use
    neighbours: np.ndarray  # (P, 6) the polygon across each edge, -1 for a wall
    walkable: np.ndarray  # (P,) bool
    detail: np.ndarray  # (T, 3, 3) triangles that give heights, grouped by polygon
    detail_counts: np.ndarray  # (P,)


def read_navmesh(path: Path) -> NavmeshData:
    require(path.is_file(), f"There is no navmesh at {path}. Check the path.")
    try:
        return _parse_navmesh(path.read_bytes())
    except (ValueError, IndexError, struct.error) as error:
        raise create_damaged_file_error(path, error) from error


def _parse_navmesh(data: bytes) -> NavmeshData:
    magic, version, tile_count = _SET.unpack_from(data)[:3]
    if (magic, tile_count) != (b"TESM", 1) or version not in (1, 2):
        raise ValueError("it is not a single-tile Habitat navmesh of version 1 or 2")
    offset, settings = _SET.size, NavmeshSettings()
    if version == 2:
        settings = NavmeshSettings(*_SETTINGS.unpack_from(data, offset)[:6])
        offset += _SETTINGS.size
    header = _TILE.unpack_from(data, offset + _PREFIX.size)
    polygon_count, vertex_count, link_count, detail_count, extra_count, face_count = header[6:12]
    if header[0] != b"VAND" or min(header[6:12]) < 0 or not 0 < polygon_count == detail_count:
        raise ValueError("its tile header is invalid")
    offset += _PREFIX.size + _TILE.size

    def read_array(dtype: np.dtype | str, count: int) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(data, dtype, count, offset)
        offset += array.nbytes
        return array

    vertices = read_array("<f4", 3 * vertex_count).reshape(-1, 3)
    polygons = read_array(_POLYGON, polygon_count)
    read_array("u1", _LINK_BYTES * link_count)
    details = read_array(_DETAIL, polygon_count)
    extras = read_array("<f4", 3 * extra_count).reshape(-1, 3)
    faces = read_array("u1", 4 * face_count).reshape(-1, 4)[:, :3].astype(np.int64)

    counts, detail_counts = polygons["count"].astype(np.int64), details["count"].astype(np.int64)
    used = np.arange(MAX_CORNERS) < counts[:, None]
    corner_ids = np.where(used, polygons["vertices"], polygons["vertices"][:, :1])
    neighbours = np.where(used, polygons["neighbours"].astype(np.int64) - 1, -1)
    points = np.concatenate([vertices, extras])
    if not (
        (np.abs(points) < 1e9).all()
        and ((counts >= 3) & (counts <= MAX_CORNERS) & (detail_counts > 0)).all()
        and neighbours.max() < polygon_count
    ):
        raise ValueError("its polygons are inconsistent")

    owner, rank = _expand_counts(detail_counts)
    faces, corner_counts = faces[details["base"][owner] + rank], counts[owner, None]
    detail_ids = np.where(
        faces < corner_counts,
        corner_ids[owner[:, None], np.minimum(faces, MAX_CORNERS - 1)],
        vertex_count + details["vertex_base"][owner, None].astype(np.int64) + faces - corner_counts,
    )
    return NavmeshData(
        settings,
        vertices[corner_ids].astype(np.float64),
        counts,
        neighbours,
        (polygons["flags"] & 1).astype(bool),
        points[detail_ids].astype(np.float64),
        detail_counts,
    )


def write_navmesh(
    path: Path,
    settings: NavmeshSettings,
    corners: np.ndarray,
    counts: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """Write polygons laid out as in `NavmeshData`, each flat enough to need no height detail."""
    vertices, ids = np.unique(corners.astype("<f4").reshape(-1, 3), axis=0, return_inverse=True)
    require(
        max(len(counts), len(vertices) // 2) < _MAX_INDEX,
        "The scene's floor is too large or too rough for one navmesh. Crop or smooth the mesh.",
    )
    polygons = np.zeros(len(counts), _POLYGON)
    polygons["vertices"] = ids.reshape(-1, MAX_CORNERS)
    polygons["neighbours"], polygons["count"], polygons["flags"] = neighbours + 1, counts, 1
    details = np.zeros(len(counts), _DETAIL)
    details["count"], details["base"] = counts - 2, np.cumsum(counts - 2) - (counts - 2)
    owner, rank = _expand_counts(counts - 2)
    on_outline = (rank == 0) | 4 | (rank == counts[owner] - 3) * 16  # two bits per edge
    faces = np.stack([0 * rank, rank + 1, rank + 2, on_outline], 1).astype("u1")

    low, high = vertices.min(0) - settings.cell_m, vertices.max(0) + settings.cell_m
    link_count = int(counts.sum())
    sizes = (len(counts), len(vertices), link_count, len(counts), 0, len(faces), 0, 0, len(counts))
    agent = (settings.height_m, settings.radius_m, settings.climb_m)
    tile = b"".join(
        [
            _TILE.pack(b"VAND", 7, 0, 0, 0, 0, *sizes, *agent, *low, *high, 1 / settings.cell_m),
            vertices.tobytes(),
            polygons.tobytes(),
            bytes(_LINK_BYTES * link_count),
            details.tobytes(),
            faces.tobytes(),
        ]
    )
    cells = (settings.cell_m, settings.cell_height_m)
    recast_defaults = (20, 20, 12, 1.3, MAX_CORNERS, 6, 1, 1, 1, 1, 0)
    tile_reference = 1 << (len(counts) - 1).bit_length()  # salt 1, above the polygon bits
    path.write_bytes(
        _SET.pack(b"TESM", 2, 1, *low, *(high - low)[::2], 1, len(counts))
        + _SETTINGS.pack(*cells, *agent, settings.slope_deg, *recast_defaults)
        + _PREFIX.pack(tile_reference, len(tile))
        + tile
    )


def _expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's group and index in that group, for consecutive groups of `counts`."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
