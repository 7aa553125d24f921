"""Find the walkable cells of a grid whose columns may each hold several floors."""

import math
from typing import NamedTuple

import numpy as np

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.format import NavmeshSettings
from scenes.navmesh.surface import get_point, set_point

LINK_OFFSETS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # (x, z) of each link
_LOW, _HIGH, _WALKABLE, _NEXT = range(4)  # a solid span's fields


class WalkableCells(NamedTuple):
    xz: np.ndarray  # (N, 2) column indices
    heights_m: np.ndarray  # (N,)
    links: np.ndarray  # (N, 4) the cell reached by each of LINK_OFFSETS, or -1

    def select_cells(self, keep: np.ndarray) -> WalkableCells:
        renumbered = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1).astype(np.int32)
        return WalkableCells(self.xz[keep], self.heights_m[keep], renumbered[self.links[keep]])


def find_walkable_cells(triangles: np.ndarray, settings: NavmeshSettings) -> WalkableCells:
    """Return the cells where the robot fits. `triangles` are in metres, with x and z from 0."""
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    min_cosine = math.cos(math.radians(settings.slope_deg))
    is_level = normals[:, 1] > min_cosine * np.linalg.norm(normals, axis=1)
    scaled = triangles / [settings.cell_m, 1, settings.cell_m]
    shape = scaled.max((0, 1))[::2].astype(int) + 1
    capacity, merge_m = 4 * int(shape.prod()), settings.cell_height_m
    while True:
        heads, spans = np.full(shape, -1, np.int32), np.empty((capacity, 4))
        if _rasterise_spans(scaled, is_level, heads, spans, merge_m, settings.climb_m):
            break
        capacity *= 2
    cells = WalkableCells(*_link_floors(heads, spans, settings.height_m, settings.climb_m))
    radius_cells = settings.radius_m / settings.cell_m
    return cells.select_cells(_erode_cells(cells.xz, cells.links, radius_cells))


@compile_inline
def _clip_polygon(
    source: np.ndarray, count: int, axis: int, bound: float, sign: float, out: np.ndarray
) -> int:
    """Write the part with sign * (coordinate - bound) >= 0 to `out`; return its vertex count."""
    kept = 0
    for i in range(count):
        j = i + 1 if i + 1 < count else 0
        side_i, side_j = sign * (source[i, axis] - bound), sign * (source[j, axis] - bound)
        if side_i >= 0:
            set_point(out, kept, get_point(source, i))
            kept += 1
        if side_i * side_j < 0:
            for k in range(3):
                delta = source[j, k] - source[i, k]
                out[kept, k] = source[i, k] + delta * side_i / (side_i - side_j)
            kept += 1
    return kept


@compile_inline
def _get_extent(polygon: np.ndarray, count: int, axis: int) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for i in range(count):
        low, high = min(low, polygon[i, axis]), max(high, polygon[i, axis])
    return low, high


@compile_kernel
def _rasterise_spans(
    triangles: np.ndarray,
    is_level: np.ndarray,
    heads: np.ndarray,
    spans: np.ndarray,
    merge_m: float,
    climb_m: float,
) -> bool:
    """Fill each column's ascending list of solid spans. Return False if `spans` is too small."""
    scratch, strip, clipped = np.empty((12, 3)), np.empty((12, 3)), np.empty((12, 3))
    used = 0
    for index in range(len(triangles)):
        x_low, x_high = _get_extent(triangles[index], 3, 0)
        for x in range(int(x_low), int(x_high) + 1):
            count = _clip_polygon(triangles[index], 3, 0, x, 1.0, scratch)
            strip_count = _clip_polygon(scratch, count, 0, x + 1, -1.0, strip)
            if strip_count < 3:
                continue
            z_low, z_high = _get_extent(strip, strip_count, 2)
            bottom, top = _get_extent(strip, strip_count, 1)
            for z in range(max(int(z_low), 0), min(int(z_high) + 1, heads.shape[1])):
                low, high = bottom, top
                if top - bottom > 1e-4:
                    count = _clip_polygon(strip, strip_count, 2, z, 1.0, scratch)
                    count = _clip_polygon(scratch, count, 2, z + 1, -1.0, clipped)
                    if count < 3:
                        continue
                    low, high = _get_extent(clipped, count, 1)
                walkable, slot, below, above = is_level[index], used, -1, heads[x, z]
                while above >= 0 and spans[above, _LOW] <= high + merge_m:
                    other_high, other_walkable = spans[above, _HIGH], spans[above, _WALKABLE] > 0
                    if other_high < low - merge_m:
                        below = above
                    else:
                        if abs(other_high - high) <= climb_m:
                            walkable = walkable or other_walkable
                        elif other_high > high:
                            walkable = other_walkable
                        low, high, slot = min(low, spans[above, _LOW]), max(high, other_high), above
                    above = int(spans[above, _NEXT])
                if slot == used:
                    used += 1
                    if used > len(spans):
                        return False
                spans[slot, _LOW], spans[slot, _HIGH] = low, high
                spans[slot, _WALKABLE], spans[slot, _NEXT] = walkable, above
                if below < 0:
                    heads[x, z] = slot
                else:
                    spans[below, _NEXT] = slot
    return True


@compile_kernel
def _link_floors(
    heads: np.ndarray, spans: np.ndarray, height_m: float, climb_m: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the span tops that have headroom, linked to their neighbours within `climb_m`."""
    width, depth = heads.shape
    xz, starts = np.empty((len(spans), 2), np.int32), np.empty(width * depth + 1, np.int32)
    floors, ceilings = np.empty(len(spans)), np.empty(len(spans))
    count = 0
    for x in range(width):
        for z in range(depth):
            starts[x * depth + z] = count
            span, last_floor = heads[x, z], -math.inf
            while span >= 0:
                top, above = spans[span, _HIGH], int(spans[span, _NEXT])
                ceiling = spans[above, _LOW] if above >= 0 else math.inf
                if spans[span, _WALKABLE] > 0:
                    last_floor = top
                if top - last_floor <= climb_m and ceiling - top >= height_m:
                    xz[count, 0], xz[count, 1], floors[count], ceilings[count] = x, z, top, ceiling
                    count += 1
                span = above
    starts[-1] = count
    links = np.full((count, 4), -1, np.int32)
    for cell in range(count):
        for side in range(2):
            x, z = xz[cell, 0] + LINK_OFFSETS[side][0], xz[cell, 1] + LINK_OFFSETS[side][1]
            if x < width and z < depth:
                for other in range(starts[x * depth + z], starts[x * depth + z + 1]):
                    gap_m = min(ceilings[cell], ceilings[other]) - max(floors[cell], floors[other])
                    if gap_m >= height_m and abs(floors[cell] - floors[other]) <= climb_m + 1e-4:
                        links[cell, side], links[other, side + 2] = other, cell
    return xz[:count], floors[:count], links


@compile_kernel
def _erode_cells(xz: np.ndarray, links: np.ndarray, radius_cells: float) -> np.ndarray:
    """Return a mask of the cells at least `radius_cells` from every edge of their floor."""
    nearest = np.full(len(xz), radius_cells**2 - 1e-6)
    sources = np.full(len(xz), -1)
    queue = [cell for cell in range(len(xz)) if links[cell].min() < 0]
    for cell in queue:
        nearest[cell], sources[cell] = 0, cell
    head = 0
    while head < len(queue):
        cell, source = queue[head], sources[queue[head]]
        head += 1
        for side in range(4):
            other = links[cell, side]
            if other >= 0:
                squared = (xz[other, 0] - xz[source, 0]) ** 2 + (xz[other, 1] - xz[source, 1]) ** 2
                if squared < nearest[other]:
                    nearest[other], sources[other] = squared, source
                    queue.append(other)
    return sources < 0


@compile_kernel
def label_patches(
    links: np.ndarray, heights_m: np.ndarray, seeds: np.ndarray, band_m: float
) -> np.ndarray:
    """Return labels of connected patches that stay within `band_m` of their seed's height."""
    labels, stack = np.full(len(links), -1), np.empty(len(links), np.int32)
    label = 0
    for seed in seeds:
        if labels[seed] >= 0:
            continue
        labels[seed], stack[0], size = label, seed, 1
        while size:
            size -= 1
            cell = stack[size]
            for side in range(4):
                other = links[cell, side]
                is_new = other >= 0 and labels[other] < 0
                if is_new and abs(heights_m[other] - heights_m[seed]) <= band_m:
                    labels[other], stack[size] = label, other
                    size += 1
        label += 1
    return labels
