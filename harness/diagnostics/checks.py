"""The checks of `harness.doctor`. Each returns a summary, or raises with the remedy."""

import io
import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from harness.task.benchmark import load_benchmark_episodes
from scenes.cache import get_cache_root
from scenes.catalog import create_scene_refs
from scenes.common.errors import UserError, require
from scenes.files.gltf import Gltf, translate_parse_errors
from scenes.files.hm3d import find_sibling_navmesh, get_hm3d_root, list_hm3d_files
from scenes.files.mesh import Mesh, Texture
from scenes.files.placement import NO_OVERRIDES
from scenes.files.write_glb import write_glb
from scenes.houses import benchmark_files
from scenes.houses.palette import Material
from scenes.houses.shapes import Shape
from scenes.robot.profiles import PROFILES
from scenes.simulators.factory import create_simulator, describe_backend, open_simulator
from scenes.simulators.habitat_environment import INSTALL_ADVICE, find_habitat_python

_HM3D_SPLITS = {"train": 800, "val": 100, "minival": 10, "example": 3}
_HABITAT_RELEASES = ("0.3.3", "0.3.4")
_ROOM_M = (-2.0, 2.0)
_COLOURS = np.array([[[255, 90, 90], [90, 255, 90]], [[90, 90, 255], [255, 255, 90]]], np.uint8)


class NotInstalledError(Exception):
    """An optional component is not installed. The message says how to install it."""


def check_cache() -> str:
    try:
        get_cache_root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=get_cache_root()).close()
    except OSError as error:
        raise UserError(f"{error}. Set NAVWAM_CACHE to a writable directory.") from error
    free_gb = shutil.disk_usage(get_cache_root()).free / 1e9
    require(
        free_gb > 1, f"{get_cache_root()} has under 1 GB free. Free space, or set NAVWAM_CACHE."
    )
    return f"{get_cache_root()}, {free_gb:,.0f} GB free"


def check_benchmark() -> str:
    return f"{len(load_benchmark_episodes()[1])} episodes, hash {benchmark_files.HASH}"


def check_renderer(backend: str) -> str:
    """Render a closed, bright room with `backend`, and check its colours and depths."""
    with tempfile.TemporaryDirectory() as directory:
        write_glb(_build_test_room(), path := Path(directory, "room.glb"))
        with open_simulator(path, backend, "habitat", up="z", scale=1) as sim:
            yaws = np.arange(8) * math.pi / 4
            views, depths_m = sim.render_with_depth(
                [[0, -sim.robot.camera_height_m, 0, a] for a in yaws]
            )
    remedy = {
        "embedded": f"Reinstall numba and delete {get_cache_root() / 'kernels'}.",
        "habitat": "This is a fault of the graphics driver. Update it, or use --sim embedded.",
    }[backend]
    black_pixel_count = int((views.max(3) < 40).sum())
    require(
        not black_pixel_count,
        f"A closed room rendered {black_pixel_count:,} black pixels. {remedy}",
    )
    quarter_px = views.shape[1] // 4
    quadrants = views[::2, quarter_px :: 2 * quarter_px, quarter_px :: 2 * quarter_px].astype(int)
    require(np.abs(quadrants - _COLOURS).max() <= 2, f"The room has the wrong colours. {remedy}")
    error_m = np.abs(depths_m[::2] - _ROOM_M[1]).max()
    require(error_m < 0.005, f"Rendered depths are wrong by {error_m:.3f} m. {remedy}")
    return "colour and depth are correct, with no black pixels"


def _build_test_room() -> Mesh:
    shape, png = Shape(), io.BytesIO()
    for side in range(6):
        shape.add_face(_ROOM_M, _ROOM_M, _ROOM_M, side, Material(0, None))
    corner_indices = [0, 1, 2, 0, 2, 3]
    triangles = np.array(shape.quads)[:, [1, 0, 3, 2]][:, corner_indices].reshape(-1, 3, 3)
    uvs = np.tile(
        np.array([[0, 1], [1, 1], [1, 0], [0, 0]])[corner_indices].reshape(2, 3, 2), (6, 1, 1)
    )
    Image.fromarray(_COLOURS.repeat(16, 0).repeat(16, 1)).save(png, "PNG")
    return Mesh(triangles, uvs, np.ones((12, 3, 3)), np.zeros(12, int), [Texture(png.getvalue())])


def check_habitat() -> str:
    if not (python := find_habitat_python()):
        raise NotInstalledError(f"The embedded simulator is used. For Habitat: {INSTALL_ADVICE}")
    description = describe_backend("habitat")
    release = description["habitat-sim"]
    require(
        release in _HABITAT_RELEASES,
        f"{python} has release {release}, and only {' and '.join(_HABITAT_RELEASES)} are "
        f"supported. {INSTALL_ADVICE}",
    )
    return f"{release} in {python}, on {description['renderer']}; {check_renderer('habitat')}"


def check_torch() -> str:
    try:
        import torch

        from agents.policy_loader import load_checkpoint_agent
        from policies.weights import DEFAULTS
    except (ImportError, OSError) as error:
        raise UserError(
            f"torch cannot be imported ({error}). Run: pip install --force-reinstall torch"
        ) from error
    model_name = load_checkpoint_agent(DEFAULTS["navwam"]).spec.name
    if not torch.cuda.is_available():
        require(
            not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "",
            f"{torch.__version__} cannot use this machine's NVIDIA driver. Install a CUDA build "
            "that matches nvidia-smi, or set CUDA_VISIBLE_DEVICES= to stay on the CPU.",
        )
        return f"{torch.__version__} on the CPU; {model_name} loads"
    torch.ones(8, device="cuda").sum().item()  # a build for other GPUs fails only here
    return f"{torch.__version__} on {torch.cuda.get_device_name()}; {model_name} loads"


def check_hm3d(root: Path | None) -> str:
    directory = get_hm3d_root(root)
    splits = [split for split in _HM3D_SPLITS if (directory / split).is_dir()]
    try:
        files_by_split = {split: list_hm3d_files(root, split) for split in splits or ["val"]}
    except UserError as error:
        if directory.exists() or root or os.environ.get("HM3D_ROOT"):
            raise
        raise NotInstalledError(str(error)) from error
    files = [file for split_files in files_by_split.values() for file in split_files]
    for file in files:
        with translate_parse_errors(file):
            Gltf(file)  # detects truncated downloads
    incomplete = [file for file in files if not find_sibling_navmesh(file)]
    require(
        not incomplete,
        f"{len(incomplete)} scenes have no navmesh, such as {(incomplete or files)[0]}. Download "
        "the 'habitat' archive of each split, not only the 'glb' one.",
    )
    with create_simulator(
        create_scene_refs(files[:1], NO_OVERRIDES)[0].load(PROFILES["habitat"]), None
    ) as sim:
        points = sim.scene.navmesh.sample_points(np.random.default_rng(0), 8, sim.scene.floor_mask)
        non_black_fraction = sim.render(np.insert(points, 3, 0, 1)).any(3).mean()
    require(non_black_fraction > 0.3, f"{files[0]} renders mostly black. Download it again.")
    counts = (
        f"{split} {len(split_files)} of {_HM3D_SPLITS[split]}"
        for split, split_files in files_by_split.items()
    )
    return f"{directory}: {', '.join(counts)} scenes; {files[0].name} renders"
