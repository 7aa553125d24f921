import contextlib
import importlib
import io
import itertools
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

# Before any kernel is imported: tests neither read nor fill the user's cache.
# NAVWAM_TEST_CACHE names one to keep, which saves a minute of compilation on each run.
_CACHE = tempfile.TemporaryDirectory(prefix="navwam-tests-")
# pytest-xdist's workers inherit the variable, and so share one cache.
os.environ["NAVWAM_CACHE"] = os.environ.setdefault("NAVWAM_TEST_CACHE", _CACHE.name)
os.environ.pop("HM3D_ROOT", None)
# As in a job's workers, so that torch gives the same floats in this process and in theirs.
os.environ["OMP_NUM_THREADS"] = "1"

_SHARED = Path(__file__).parents[2] / "shared" / "data"
_GOLDEN_SCENES = {
    "PlainHouse0": "hm3d/train/90000-PlainHouse0/PlainHouse0.basis.glb",
    "SplitLevel1": "hm3d/val/90001-SplitLevel1/SplitLevel1.basis.glb",
    "hotel-room": "hotel-room.glb",
    "skokloster-castle": "../habitat-test-scenes/skokloster-castle.glb",  # its navmesh only
    "cracker-box": "cracker-box.basis.glb",
}


@pytest.fixture(scope="session")
def golden():
    if not _SHARED.is_dir():
        pytest.skip("the recorded scenes in ../shared/data are absent")
    return _SHARED / "habitat-golden"


@pytest.fixture(scope="session")
def golden_scene(golden):
    return lambda name: golden / _GOLDEN_SCENES[name]


@pytest.fixture
def habitat():
    """habitat-sim's interpreter."""
    from scenes.simulators.habitat_environment import find_habitat_python

    return find_habitat_python() or pytest.skip("no environment with habitat-sim was found")


@pytest.fixture(params=["embedded", "habitat"])
def backend(request):
    if request.param == "habitat":
        request.getfixturevalue("habitat")
    return request.param


@pytest.fixture
def warp_device(monkeypatch):
    """The device of embedded-gpu: the GPU if there is one, else Warp's CPU back end."""
    from scenes.simulators.devices import expects_nvidia_gpu

    device = "cuda:0" if expects_nvidia_gpu() else "cpu"
    monkeypatch.setenv("NAVWAM_WARP_DEVICE", device)
    return device


@pytest.fixture(params=["embedded", "embedded-gpu", "habitat"])
def renderer(request):
    """As `backend`, and embedded-gpu too."""
    if request.param != "embedded":
        request.getfixturevalue("habitat" if request.param == "habitat" else "warp_device")
    return request.param


@pytest.fixture(scope="session")
def house():
    from scenes.houses.house import get_house_file

    return get_house_file("dev", 0)


@pytest.fixture(scope="session")
def box_room(tmp_path_factory):
    """Writes a closed room from (0, 0) to (width, depth), with solid blocks of (x, y, z) spans.

    The wall at z = 0 is red, the one at x = 0 is green, and the rest is white.
    """
    from scenes.files.dataset_config import declare_z_up
    from scenes.files.mesh import Mesh
    from scenes.files.write_glb import write_glb
    from scenes.houses.palette import Material
    from scenes.houses.shapes import BACK, LEFT, Shape

    def write_room(width=8.0, depth=8.0, blocks=(), height=2.5):
        shape, plain = Shape(), Material(-1, None)
        for side in range(6):
            shape.add_face((0, width), (0, height), (0, depth), side, plain)
        shape.quads = [quad[::-1] for quad in shape.quads]
        for block in blocks:
            shape.add_box(*block, plain)
        triangles = np.array(shape.quads)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3, 3)
        tints = np.ones_like(triangles, float)
        tints[2 * BACK : 2 * BACK + 2], tints[2 * LEFT : 2 * LEFT + 2] = (1, 0, 0), (0, 1, 0)
        count, path = len(triangles), tmp_path_factory.mktemp("room") / "room.glb"
        write_glb(Mesh(triangles, np.zeros((count, 3, 2)), tints, np.full(count, -1), []), path)
        declare_z_up(path)
        return path

    return write_room


@pytest.fixture
def edit_glb(tmp_path):
    """Copies a .glb to a new directory, after `change(document, binary)` has altered it."""
    indices = itertools.count()

    def write_edited_copy(source, change=lambda document, binary: None):
        data = Path(source).read_bytes()
        length = struct.unpack_from("<I", data, 12)[0]
        document, binary = json.loads(data[20 : 20 + length]), bytearray(data[28 + length :])
        buffer = document["buffers"][0]
        change(document, binary)
        buffer["byteLength"] = len(binary)
        text = json.dumps(document).encode()
        text += b" " * (-len(text) % 4)
        header = struct.pack(
            "<4sIII4s", b"glTF", 2, 28 + len(text) + len(binary), len(text), b"JSON"
        )
        path = tmp_path / f"edit{next(indices)}" / "scene.glb"
        path.parent.mkdir()
        path.write_bytes(header + text + struct.pack("<I4s", len(binary), b"BIN\0") + binary)
        return path

    return write_edited_copy


@pytest.fixture(scope="session")
def mutate_json():
    """Replaces or removes one value, chosen at random, anywhere in a JSON document."""
    values = [None, -1, 0, 3, 1e30, 10**30, 2.5, float("nan"), "", "x", [], {}, [[]], [1] * 3, True]

    def mutate_document(document, rng):
        locations, pending = [], [document]
        while pending:
            container = pending.pop()
            for key in container if isinstance(container, dict) else range(len(container)):
                locations.append((container, key))
                pending += [container[key]] * isinstance(container[key], (dict, list))
        container, key = locations[rng.integers(len(locations))]
        if (choice := rng.integers(len(values) + 2)) < len(values):
            container[key] = values[choice]
        else:
            del container[key]

    return mutate_document


@pytest.fixture(scope="session")
def psnr_db():
    def compute_psnr_db(a, b):
        errors = ((np.asarray(a, float) - b) ** 2).mean((-3, -2, -1))
        return 10 * np.log10(255**2 / np.maximum(errors, 1e-9))

    return compute_psnr_db


@pytest.fixture(scope="session")
def command():
    """Runs `python -m harness.NAME`, and returns its output; its error if it `fails`."""

    def run_command(name, *flags, fails=False, cwd=None, env=None):
        result = subprocess.run(
            [sys.executable, "-m", f"harness.{name}", *map(str, flags)],
            capture_output=True,
            text=True,
            cwd=cwd,
            env={**os.environ, **(env or {})},
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert bool(result.returncode) == fails, result.stderr
        return result.stderr if fails else result.stdout

    return run_command


@pytest.fixture(scope="session")
def in_process_command():
    """As `command`, with the command and its work units in this process.

    It saves 3 to 15 s of imports per call. Use `command` to test workers, signals or imports.
    """
    from harness.cli.command import run_command
    from harness.evaluation.closed_loop.caller_pool import create_in_process_pool
    from harness.jobs.execution_config import ExecutionConfig

    def run_in_process(name, *flags, fails=False, cwd="."):
        module = importlib.import_module(f"harness.{name}")
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as stdout,
            pytest.raises(SystemExit) if fails else contextlib.nullcontext() as exit_info,
        ):
            patch.chdir(cwd)
            patch.setattr(sys, "argv", [name, *map(str, flags)])
            patch.setattr(ExecutionConfig, "create_pool", lambda *_: create_in_process_pool())
            run_command(module.Flags, module.main)
        return str(exit_info.value) if fails else stdout.getvalue()

    return run_in_process


@pytest.fixture(scope="session")
def dataset_flags():
    return ["--sim", "embedded", "--trajectories", 12, "--houses", 2, "--push-rate", 0.25]


@pytest.fixture(scope="session")
def dataset(command, dataset_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    command("generate", *dataset_flags, "--workers", 2, "--out", directory)
    return directory
