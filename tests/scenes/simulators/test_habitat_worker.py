"""The worker process, with a fake habitat-sim. test_simulators.py runs the real one."""

import json
import multiprocessing
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml

import scenes
from harness.jobs.errors import attribute_errors_to_scene
from harness.jobs.renderers import record_renderer
from scenes.common.errors import UserError
from scenes.simulators import habitat
from scenes.simulators.factory import describe_backend, select_backend
from scenes.simulators.habitat_client import HabitatStartError
from scenes.simulators.habitat_environment import find_habitat_python

ROOT = Path(__file__).parents[3]


@pytest.fixture
def no_habitat(tmp_path, monkeypatch):
    for name in (
        "NAVWAM_HABITAT_PYTHON",
        "NAVWAM_HABITAT_DEVICE",
        "MAMBA_ROOT_PREFIX",
        "CONDA_EXE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def prefix(no_habitat, tmp_path, monkeypatch):
    """The directory of an environment that is named as in environment.yml."""
    prefix = tmp_path / "envs" / yaml.safe_load((ROOT / "environment.yml").read_text())["name"]
    (prefix / "bin").mkdir(parents=True)
    fake, python = map(shlex.quote, (str(ROOT / "tests/support/fake_habitat"), sys.executable))
    (prefix / "bin/python").write_text(f'#!/bin/sh\nPYTHONPATH={fake} exec {python} -B "$@"\n')
    (prefix / "bin/python").chmod(0o755)
    (tmp_path / "faults").mkdir()
    monkeypatch.setenv("FAKE_FAULTS", str(tmp_path / "faults"))
    return prefix


@pytest.fixture
def fake_habitat(prefix, monkeypatch):
    monkeypatch.setenv("NAVWAM_HABITAT_PYTHON", str(prefix))
    children = set(psutil.Process().children())
    yield
    for child in set(psutil.Process().children()) - children:
        if any("HabitatService" in argument for argument in child.cmdline()):
            child.kill()


def render_x_positions(simulator, x_positions):
    return simulator.render([[x, 0, 1, 0] for x in x_positions])[:, 0, 0, 0].tolist()


def test_the_conda_environment_is_found_and_is_then_the_default(prefix, tmp_path, monkeypatch):
    assert select_backend(None) == "embedded"
    (tmp_path / ".conda").mkdir()
    registered = [tmp_path / "deleted" / prefix.name, sys.prefix, prefix]
    (tmp_path / ".conda/environments.txt").write_text("\n".join(map(str, registered)))
    assert (find_habitat_python(), select_backend(None)) == (str(prefix / "bin/python"), "habitat")
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(tmp_path))
    assert select_backend(None) == "habitat"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sim", "habitat"], "conda env create -f environment.yml"),
        (["--habitat-python", "absent"], "'absent', which is neither"),
        (["--habitat-python", sys.executable], "No module named 'habitat_sim'"),
    ],
)
def test_missing_habitat_sim_is_an_error(no_habitat, command, tmp_path, flags, message):
    flags = [*flags, "--trajectories", 1, "--out", tmp_path / "data"]
    assert message in command("generate", *flags, fails=True)
    assert not (tmp_path / "data").exists()


def test_batch_larger_than_the_buffer_keeps_frame_and_row_order(fake_habitat, house):
    with scenes.open_simulator(house) as simulator:
        views, depths_m = simulator.render_with_depth([[x, 0, 1, 0] for x in range(200)])
    for frames in (views[..., 0], depths_m.round(3)):
        assert (frames[:, :-1] == np.arange(200)[:, None, None]).all()
        assert (frames[:, -1] == 255).all()


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_lost_worker_is_replaced(fake_habitat, house, tmp_path, monkeypatch, fault):
    with scenes.open_simulator(house) as first, scenes.open_simulator(house) as second:
        monkeypatch.setattr(habitat, "_CALL_TIMEOUT_S", 1)
        (tmp_path / "faults" / fault).touch()
        assert render_x_positions(first, [1, 2]) + render_x_positions(second, [3]) == [1, 2, 3]
        assert not any((tmp_path / "faults").iterdir())
        for name in ("1", "2"):
            (tmp_path / "faults" / name).touch()
        with pytest.raises(UserError, match=r"lost twice in .*exit code 7"):
            render_x_positions(first, [4])
        assert render_x_positions(first, [5]) == [5]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_has_its_own_worker(fake_habitat, house):
    def check_frames(x):
        assert all(render_x_positions(simulator, [x] * 20) == [x] * 20 for _ in range(20))

    with scenes.open_simulator(house) as simulator:
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=check_frames, args=(x,)) for x in (1, 2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0]
        check_frames(3)


@pytest.mark.parametrize("release", ["0.3.3", "0.3.4"])
def test_the_release_is_detected(fake_habitat, monkeypatch, release):
    monkeypatch.setenv("FAKE_RELEASE", release)
    assert describe_backend("habitat")["habitat-sim"] == release


def test_habitat_never_falls_back_to_another_device(fake_habitat, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(UserError, match=r"cannot render on CUDA device 0 .*unable to find"):
        describe_backend("habitat")
    monkeypatch.setenv("FAKE_GPU_COUNT", "1")
    monkeypatch.setenv("FAKE_VENDOR", "NVIDIA Corporation")
    monkeypatch.setenv("FAKE_RENDERER", "Tesla V100")
    assert describe_backend("habitat")["renderer"] == "Tesla V100"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="to use no NVIDIA GPU"):
        describe_backend("habitat")


def test_missing_gpu_is_not_attributed_to_a_scene(fake_habitat, house, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(HabitatStartError), attribute_errors_to_scene("house"):
        scenes.open_simulator(house)


def test_a_dataset_records_the_renderer_of_each_shard(dataset, dataset_flags, tmp_path):
    shutil.copytree(dataset, tmp_path / "data")
    other_machine = SimpleNamespace(describe_renderer=lambda: {"renderer": "NVIDIA L4"})
    record_renderer(tmp_path / "data", other_machine)
    arguments = [sys.executable, "-m", "harness.generate", *map(str, dataset_flags)]
    result = subprocess.run(
        [*arguments, "--out", tmp_path / "data"], capture_output=True, text=True
    )
    assert "all 12 were already done" in result.stderr
    for directory, prefix in ((dataset, ""), (tmp_path / "data", "NVIDIA L4; ")):
        manifest = json.loads((directory / "manifest.json").read_text())
        assert manifest["versions"]["renderer"] == f"{prefix}embedded rasteriser (CPU)"
