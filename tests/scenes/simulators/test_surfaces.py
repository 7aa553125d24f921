import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import scenes
from scenes.common.errors import UserError
from scenes.files.mesh import CLAMP, MIRROR, REPEAT, Mesh, Texture
from scenes.files.write_glb import write_glb
from scenes.simulators import surfaces
from scenes.simulators.texture_blocks import BC1, LUMA_4X4, LUMA_8X4
from scenes.simulators.texture_layout import get_word_count, plan_levels

POSES = [[0, 0, distance_m, yaw] for distance_m in (0.2, 1, 3, 9) for yaw in (0, 0.5)]


def create_jpeg(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    image = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
    image.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_wall(path, textures):
    """Write a wall that faces +Z, with a panel 3 m wide for each texture, tiled three times."""
    corners = np.array([[[-1, -1], [1, -1], [1, 1]], [[-1, -1], [1, 1], [-1, 1]]], np.float32)
    panel = np.pad(corners * 1.5, ((0, 0), (0, 0), (0, 1))) + [0, 0.65, 0]
    triangles = np.concatenate([panel + [3 * index, 0, 0] for index in range(len(textures))])
    uvs, ids = np.tile(corners * 1.5, (len(textures), 1, 1)), np.arange(len(triangles)) // 2
    write_glb(Mesh(triangles, uvs, np.ones_like(triangles), ids, textures), path)
    return path


def open_wall(path):
    return scenes.open_simulator(path, "embedded", up="z", scale=1)


def render_rgba_and_blocks(path, monkeypatch, max_rgba_bytes):
    """Return the views without and with the limit `max_rgba_bytes`, and the first format."""
    expected = open_wall(path).render(POSES)
    monkeypatch.setattr(surfaces, "MAX_RGBA_BYTES", max_rgba_bytes)
    simulator = open_wall(path)
    level_format = surfaces.open_surface_store(simulator.scene).surfaces.levels[1, 0, 3]
    return expected, simulator.render(POSES), level_format


@pytest.mark.parametrize("wrap", [(REPEAT, CLAMP), (MIRROR, REPEAT)])
@pytest.mark.parametrize(
    ("size", "max_rgba_bytes", "expected_format"),
    [((512, 512), 400_000, LUMA_4X4), ((1301, 403), 200_000, LUMA_8X4)],
)
def test_compressed_jpeg_matches_uncompressed(
    tmp_path, monkeypatch, psnr_db, size, max_rgba_bytes, expected_format, wrap
):
    path = write_wall(tmp_path / "a.glb", [Texture(create_jpeg(*size), wrap)])
    expected, views, level_format = render_rgba_and_blocks(path, monkeypatch, max_rgba_bytes)
    assert level_format == expected_format and expected.std() > 20
    assert psnr_db(views, expected).min() > 45


@pytest.mark.parametrize("wrap", [(REPEAT, CLAMP), (MIRROR, REPEAT)])
def test_basis_blocks_equal_uncompressed(golden_scene, tmp_path, monkeypatch, wrap):
    texture = scenes.open_simulator(golden_scene("PlainHouse0"), "embedded").scene.mesh.textures[0]
    path = write_wall(tmp_path / "a.glb", [replace(texture, wrap=wrap)])
    expected, views, level_format = render_rgba_and_blocks(path, monkeypatch, 1000)
    assert level_format == BC1 and expected.any() and np.array_equal(views, expected)


def test_textures_load_on_demand_and_views_do_not_depend_on_the_order(tmp_path):
    path = write_wall(tmp_path / "a.glb", [Texture(create_jpeg(64, 64, i)) for i in range(4)])
    poses = [[3 * index, 0, 1, 0] for index in range(4)]
    simulator = open_wall(path)
    store = surfaces.open_surface_store(simulator.scene)
    simulator.render(poses[2:3])
    assert store.surfaces.is_loaded.tolist() == [True, False, False, True, False]
    expected = simulator.render(poses)
    del simulator, store
    simulator = open_wall(path)
    assert surfaces.open_surface_store(simulator.scene).surfaces.is_loaded.sum() == 1
    assert np.array_equal(simulator.render(poses[::-1])[::-1], expected)
    assert len({view.tobytes() for view in expected}) == 4


def test_fifty_large_textures_need_under_250_mb():
    levels, _ = plan_levels([Texture(create_jpeg(2048, 2048))] * 50, surfaces.MAX_RGBA_BYTES)
    assert 4 * get_word_count(levels) < 250e6


def test_truncated_texture_is_reported_before_any_view_needs_it(tmp_path):
    path = write_wall(tmp_path / "bad.glb", [Texture(create_jpeg(256, 256)[:-500])])
    with pytest.raises(UserError, match=r"bad\.glb is damaged .*texture"):
        open_wall(path)
