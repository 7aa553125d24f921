import io

import numpy as np
import pytest
from PIL import Image

import scenes
from scenes.files.mesh import Mesh, Texture
from scenes.files.write_glb import write_glb
from scenes.robot.profiles import Robot

TEXTURE_COLOURS = np.array([[255, 40, 90], [30, 255, 160], [120, 70, 255], [255, 255, 255]])


def encode_uniform_texture(colour):
    Image.new("RGB", (16, 16), tuple(colour)).save(buffer := io.BytesIO(), "PNG")
    return Texture(buffer.getvalue())


def create_random_triangles(rng, count):
    """Return triangles around the origin, from sub-pixel ones to some that cross the near plane."""
    centres = rng.normal(size=(count, 1, 3))
    centres *= rng.uniform(2, 4, (count, 1, 1)) / np.linalg.norm(centres, axis=2, keepdims=True)
    triangles = centres + rng.normal(size=(count, 3, 3)) * rng.uniform(0.02, 0.2, (count, 1, 1))
    floor = [[-9, -0.7, 9], [9, -0.8, 9], [0.3, -0.9, -9]]
    return np.concatenate([triangles, [floor]]).astype(np.float32)


def cast_rays(mesh, robot):
    """Return the colours and depths at yaw 0, by intersecting every ray with every triangle."""
    centres = (np.arange(robot.image_px) + 0.5) / robot.image_px * 2 - 1
    x, y = np.meshgrid(centres * robot.half_view[0], -centres * robot.half_view[1])
    rays = np.stack([x.ravel(), y.ravel(), -np.ones(x.size)], 1)
    vertices = mesh.triangles - np.array([0, robot.camera_height_m, 0])
    edges = np.cross(np.roll(vertices, -2, 1), np.roll(vertices, -1, 1))
    volumes = (edges[:, 0] * vertices[:, 0]).sum(1)
    colours, depths_m = np.zeros((len(rays), 3)), np.full(len(rays), np.inf)
    for index in np.flatnonzero(volumes > 0):  # front faces
        weights = rays @ edges[index].T / volumes[index]
        hits = np.flatnonzero((weights >= 0).all(1) & (weights.sum(1) > 1 / depths_m))
        depths_m[hits] = 1 / weights[hits].sum(1)
        tints = weights[hits] @ mesh.tints[index] * depths_m[hits, None]
        colours[hits] = tints * TEXTURE_COLOURS[mesh.texture_ids[index]]
    return colours.reshape(*x.shape, 3), np.nan_to_num(depths_m, posinf=0).reshape(x.shape)


@pytest.mark.parametrize(("size_px", "twin_count"), [(17, 0), (64, 2500), (117, 0), (40, 500)])
def test_random_triangles_match_brute_force_ray_casting(tmp_path, size_px, twin_count):
    rng = np.random.default_rng(size_px)
    triangles = create_random_triangles(rng, 3000)
    triangles = np.concatenate([triangles, triangles[:twin_count, ::-1]])
    uvs, tints = rng.normal(size=(len(triangles), 3, 2)), rng.uniform(size=triangles.shape)
    textures = [encode_uniform_texture(colour) for colour in TEXTURE_COLOURS[:-1]]
    texture_ids = rng.integers(-1, len(textures), len(triangles))
    write_glb(Mesh(triangles, uvs, tints, texture_ids, textures), tmp_path / "a.glb")
    robot = Robot(image_px=size_px)
    with scenes.open_simulator(tmp_path / "a.glb", "embedded", robot, up="z", scale=1) as simulator:
        views, depths_m = simulator.render_with_depth([[0, 0, 0, 0], [0, 0, 0, 2], [0, 0, 0, 0]])
        expected_colours, expected_depths_m = cast_rays(simulator.scene.mesh, robot)
    assert simulator.scene.geometry.twin_masks.any() == (twin_count > 1500)
    assert 0.2 < np.mean(expected_depths_m > 0) < 1
    assert np.mean(np.abs(depths_m[0] - expected_depths_m) < 1e-3) > 0.999
    assert np.mean(np.abs(views[0] - expected_colours).max(2) < 1) > 0.999
    assert np.array_equal(views[2], views[0])
