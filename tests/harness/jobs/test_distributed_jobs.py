"""Sharded, distributed and interrupted jobs give the results of one uninterrupted job."""

import functools
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch

from policies.navwam.checkpoint import load_checkpoint

SCENE_FLAGS = ["--sim", "embedded", "--houses", 6, "--split", "dev"]
GENERATE_FLAGS = [*SCENE_FLAGS, "--trajectories", 24, "--image-px", 32]
EVALUATE_FLAGS = [*SCENE_FLAGS, "--agent", "oracle", "--episodes", 48]
DAGGER_FLAGS = [*SCENE_FLAGS, "--rounds", 2, "--episodes", 1, "--steps", 2, "--tiers", "ahead"]
OFFLINE_FLAGS = ["--agent", "random", "--features", "none"]
RAY_CLUSTER = Path(__file__).parents[2] / "support" / "ray_cluster.py"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def assert_same_episodes(*directories):
    tables = (pd.read_csv(d / "episodes.csv").drop(columns="latency_ms") for d in directories)
    pd.testing.assert_frame_equal(*tables)


def assert_same_samples_and_weights(actual, expected):
    samples = read_files(expected / "lessons")
    assert len(samples) == 6 and read_files(actual / "lessons") == samples
    networks, histories = zip(
        *(load_checkpoint(d / "model.safetensors") for d in (actual, expected))
    )
    torch.testing.assert_close(*(network.state_dict() for network in networks), rtol=0, atol=0)
    assert histories[0] == histories[1]


def wrap_in_namespace(kind, setup, *command):
    """Return the argv that runs `command` in new namespaces. Skip where they are not allowed."""
    argv = ["unshare", "--map-root-user", kind, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*argv, "true"]).returncode:
        pytest.skip(f"unshare {kind} is not allowed here")
    return [*argv, *map(str, command)]


@pytest.fixture(scope="module")
def reference(in_process_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    in_process_command("generate", *GENERATE_FLAGS, "--out", directory / "data")
    in_process_command("closed_loop", *EVALUATE_FLAGS, "--out", directory / "run")
    offline_flags = [*OFFLINE_FLAGS, "--data", directory / "data"]
    in_process_command("offline", *offline_flags, "--out", directory / "offline")
    return directory


@pytest.fixture(scope="module")
def dagger_reference(in_process_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dagger")
    in_process_command("practise", *DAGGER_FLAGS, "--out", directory)
    return directory


def test_last_shard_finalizes_the_job(in_process_command, reference, tmp_path):
    jobs = ("generate", GENERATE_FLAGS, "data"), ("closed_loop", EVALUATE_FLAGS, "run")
    for name, flags, directory_name in jobs:
        flags = [*flags, "--out", tmp_path / directory_name]
        assert "last one to end" in in_process_command(name, *flags, "--shard", "2/2")
        assert "last one to end" not in in_process_command(name, *flags, "--shard", "1/2")
    assert read_files(tmp_path / "data") == read_files(reference / "data")
    assert_same_episodes(tmp_path / "run", reference / "run")


def test_sharded_dagger_matches_unsharded(command, in_process_command, dagger_reference, tmp_path):
    """As in a throttled Slurm array, two tasks run together and the third starts after them."""
    arguments = ["practise", *DAGGER_FLAGS, "--workers", 1, "--out", tmp_path, "--shard"]
    with ThreadPoolExecutor() as executor:
        outputs = list(executor.map(functools.partial(command, *arguments), ["1/3", "2/3"]))
    outputs.append(in_process_command(*arguments, "3/3"))
    assert sum("Trained on" in output for output in outputs) == 1
    assert_same_samples_and_weights(tmp_path, dagger_reference)


def test_last_shard_reports_scene_that_failed_in_another(in_process_command, box_room, tmp_path):
    scenes = shutil.copytree(box_room().parent, tmp_path / "scenes")
    (scenes / "cut.glb").write_bytes(b"glTF")
    flags = ["--scenes", scenes, "--trajectories", 2, "--tiers", "ahead"]
    flags += ["--out", tmp_path / "data"]
    in_process_command("generate", *flags, "--shard", "0/2")
    assert re.search(
        "cut.glb.*Kept 1 ", in_process_command("generate", *flags, "--shard", "1/2"), re.DOTALL
    )


def test_generation_resumes_after_sigint_and_sigkill(in_process_command, reference, tmp_path):
    argv = [sys.executable, "-m", "harness.generate", *map(str, GENERATE_FLAGS)]
    argv += ["--out", tmp_path, "--workers", "1"]
    # Tests that a shell runs in the background inherit an ignored SIGINT.
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        shard_count = len(list(tmp_path.glob("shard*")))
        process = subprocess.Popen(argv, start_new_session=True, preexec_fn=restore_sigint)
        while process.poll() is None and len(list(tmp_path.glob("shard*"))) == shard_count:
            time.sleep(0.005)
        os.killpg(process.pid, signal_number)
        assert process.wait() != 0
    in_process_command("generate", *GENERATE_FLAGS, "--out", tmp_path)
    assert read_files(tmp_path) == read_files(reference / "data")


def test_generation_resumes_after_full_disk(in_process_command, reference, tmp_path):
    disk, size_bytes = tmp_path / "disk", sum(map(len, read_files(reference / "data").values()))
    disk.mkdir()
    script = f'"$@"; cp -r {disk}/data {tmp_path}'
    job = [sys.executable, "-m", "harness.generate", *GENERATE_FLAGS, "--out", disk / "data"]
    mount = f"mount -t tmpfs -o size={size_bytes // 2} none {disk}"
    argv = wrap_in_namespace("--mount", mount, "sh", "-c", script, "sh", *job)
    stderr = subprocess.run(argv, capture_output=True, text=True).stderr
    assert "No space left" in stderr and "Traceback" not in stderr
    in_process_command("generate", *GENERATE_FLAGS, "--out", tmp_path / "data")
    assert read_files(tmp_path / "data") == read_files(reference / "data")


@pytest.fixture(scope="module")
def ray_outputs(reference, tmp_path_factory):
    """The parent directory of four jobs that ran on one Ray cluster, and each lost a node."""
    pytest.importorskip("ray")
    directory = tmp_path_factory.mktemp("ray")
    offline_flags = [*OFFLINE_FLAGS, "--data", reference / "data"]
    jobs = [
        list(map(str, [directory / name / pattern, *argv, "--out", directory / name]))
        for name, pattern, *argv in (
            ("data", "*.parquet", "harness.generate", *GENERATE_FLAGS),
            ("run", "traces/*.parquet", "harness.closed_loop", *EVALUATE_FLAGS),
            ("offline", "parts/*.parquet", "harness.offline", *offline_flags),
            ("scout", "lessons/*.npz", "harness.practise", *DAGGER_FLAGS),
        )
    ]
    cluster = sys.executable, RAY_CLUSTER, json.dumps(jobs)
    argv = wrap_in_namespace("--net", "ip link set lo up", *cluster)
    for package in ("agents", "scenes"):  # Ray puts the working directory first on its actors' path
        (directory / package).mkdir()
        (directory / package / "__init__.py").touch()
    result = subprocess.run(argv, capture_output=True, text=True, timeout=600, cwd=directory)
    assert result.returncode == 0, result.stderr
    counts_at_loss = re.findall(r"units at the loss: (\d+)", result.stdout)
    for count_at_loss, (pattern, *_) in zip(counts_at_loss, jobs, strict=True):
        assert 0 < int(count_at_loss) < len(glob.glob(pattern)), pattern
    return directory


def test_generation_and_evaluation_on_ray_tolerate_node_loss(ray_outputs, reference):
    assert read_files(ray_outputs / "data") == read_files(reference / "data")
    assert_same_episodes(ray_outputs / "run", reference / "run")


def test_dagger_on_ray_tolerates_node_loss(ray_outputs, dagger_reference):
    assert_same_samples_and_weights(ray_outputs / "scout", dagger_reference)


def test_offline_scoring_on_ray_tolerates_node_loss(ray_outputs, reference):
    actual, expected = (d / "offline/episodes.csv" for d in (ray_outputs, reference))
    assert actual.read_bytes() == expected.read_bytes()


def test_ray_address_without_port_is_rejected(command):
    pytest.importorskip("ray")
    assert "HOST:PORT" in command("generate", *GENERATE_FLAGS, "--ray", "local", fails=True)
