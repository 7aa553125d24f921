"""Rooms as triangles, and a writer of scene files in an arbitrary frame."""

import numpy as np

from scenes.files.mesh import FILE_TO_WORLD, Mesh
from scenes.files.write_glb import write_glb


def create_box(low, high, omitted=(), cell_m=np.inf):
    """Return the inward-facing triangles of a box, without `omitted` sides such as "+y"."""
    bounds, triangles = np.array([low, high], float), []
    for axis, side in np.ndindex(3, 2):
        if "-+"[side] + "xyz"[axis] in omitted:
            continue
        u, v = (axis + 1 + side) % 3, (axis + 2 - side) % 3
        counts = [max(int(np.ptp(bounds[:, k]) / cell_m), 1) + 1 for k in (u, v)]
        grid = np.full((*counts, 3), bounds[side, axis])
        grid[..., u] = np.linspace(*bounds[:, u], counts[0])[:, None]
        grid[..., v] = np.linspace(*bounds[:, v], counts[1])
        a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
        triangles.append(np.stack([a, b, c, a, c, d], 2).reshape(-1, 3, 3))
    return np.concatenate(triangles)


def create_furnished_room(cell_m=np.inf, omitted=()):
    """Return a room of 7 by 2.6 by 5 m, with a bed, a table and a cabinet."""
    blocks = [((0, 0, 0.5), (2, 0.5, 2)), ((5, 0, 3.5), (6.5, 0.75, 4.5)), ((4, 0, 0), (6, 1, 0.5))]
    furniture = [create_box(*block, ["-y"], cell_m)[:, ::-1] for block in blocks]
    return np.concatenate([create_box((0, 0, 0), (7, 2.6, 5), omitted, cell_m), *furniture])


def write_scene(path, triangles, is_textured=True):
    """Write a .glb whose file coordinates are `triangles`, and return `path`.

    `is_textured`, a flag or one per triangle, selects random colours instead of white.
    """
    count = len(triangles)
    colours = np.random.default_rng(0).random((count, 1, 3)).repeat(3, 1)
    tints = np.where(np.reshape(is_textured, (-1, 1, 1)), colours, 1)
    world = triangles @ FILE_TO_WORLD.T
    write_glb(Mesh(world, np.zeros((count, 3, 2)), tints, np.full(count, -1), []), path)
    return path
