"""Closed-loop jobs without reports: agent and scene failures, controls, sweeps and real time."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import imageio_ffmpeg
import numpy as np
import pandas as pd
import pytest

from harness import closed_loop
from harness.evaluation.replay_video import render_episode_video
from harness.rollout.failure_policy import FailureTracker, RepeatedAgentError
from harness.task.episodes import derive_seed
from reports.run_format import CONTROLS, STRESS, TRACES, read_run_metadata, read_traces
from scenes.common.errors import UserError

# These agents drive forward. Their third query fails in the episodes whose seeds are in $FAULTS.
AGENTS = """
import errno, json, os, signal, sys, time
import numpy as np
from agents.core.protocol import AgentSpec, Decision

FORWARD = np.array([[0.25, 0, 0]])

def create_decision(seed, step, waypoints):
    faults = json.loads(os.environ.get("FAULTS", "{}"))
    fault = faults.get(str(seed), faults.get("all")) if step == 2 else None
    if fault == "killed once" and not os.path.exists(os.environ["MARKER_PATH"]):
        open(os.environ["MARKER_PATH"], "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "gpu memory once" and not os.path.exists(os.environ["MARKER_PATH"]):
        open(os.environ["MARKER_PATH"], "w").close()
        fault = "gpu memory"
    if fault == "gpu memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")
    if fault == "full disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return {
        "raises": lambda: 1 / 0,
        "quits": sys.exit,
        "hangs": lambda: time.sleep(600),
        "segfaults": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "nan": lambda: Decision(FORWARD * np.nan),
        "nan value": lambda: Decision(FORWARD, value=np.nan),
        "words": lambda: Decision("left"),
        "flat": lambda: Decision([0.25, 0]),
        "huge": lambda: Decision(FORWARD * 1e308),
        "nothing": lambda: None,
    }.get(fault, lambda: Decision(waypoints))()

class Batched:
    spec = AgentSpec("batched", "", history=0)
    def __init__(self):
        self.seeds = {}
    def reset(self, slot, seed):
        self.seeds[slot] = seed
    def act(self, batch):
        waypoints = FORWARD + 1e-9 * len(batch)  # like a network's, these depend on the batch size
        return {n: create_decision(self.seeds[n], batch[n].step, waypoints) for n in batch}

class SmallGpu(Batched):
    def act(self, batch):
        if len(batch) > 1:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().act(batch)

class FakeClock:  # a query advances now_s by 10 ms at step 0, and by 1 s at later steps
    history, now_s = 0, 0.0
    def act(self, observation):
        FakeClock.now_s += 1.0 if observation.step else 0.01
        return FORWARD

class BatchedFakeClock(Batched):
    def act(self, batch):
        return {slot: Decision(FakeClock().act(batch[slot])) for slot in batch}

class PidLogger:
    history = 0
    def act(self, observation):
        with open(os.environ["MARKER_PATH"], "a") as file:
            file.write(f"{os.getpid()} ")
        return FORWARD

class Large:
    history, large = 0, True
    def __init__(self):
        with open(os.environ["MARKER_PATH"], "a") as file:
            file.write("loaded ")
    def act(self, observation):
        return FORWARD

class Slow:
    history = 0
    def act(self, observation):
        time.sleep(0.16 if observation.step < 2 else 0)
        return np.array([[0.25, 0, 0.05]] * 2)
"""


@pytest.fixture(scope="module")
def inputs(box_room, tmp_path_factory):
    directory = tmp_path_factory.mktemp("world")
    (directory / "scripted.py").write_text(AGENTS)
    return shutil.copytree(box_room().parent, directory / "rooms"), directory / "scripted.py"


@pytest.fixture
def run_agents(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("reports.page.write_report", lambda *_: "")
    monkeypatch.setenv("MARKER_PATH", str(tmp_path / "marker"))

    def run_command(*agents, faults=(), out="run", **flags):
        def get_fault_key(index):
            return index if index == "all" else derive_seed(0, f"room/ahead/{index}", "agent")

        monkeypatch.setenv(
            "FAULTS", json.dumps({get_fault_key(n): f for n, f in dict(faults).items()})
        )
        names = tuple(name if name.islower() else f"{inputs[1]}:{name}" for name in agents)
        defaults = {"scenes": str(inputs[0]), "tiers": ("ahead",), "episodes": 4, "workers": 1}
        flags = {**defaults, "sim": "embedded", "agent": names, "out": tmp_path / out, **flags}
        closed_loop.main(closed_loop.Flags(**flags))
        return tmp_path / out

    return run_command


def read_trajectories(directory, part=TRACES):
    traces = read_traces(directory, ["outcome", "poses"], part)
    return [(row.outcome, np.stack(row.poses).tolist()) for row in traces.itertuples()]


def test_each_agent_error_fails_only_its_episode(run_agents):
    reasons = {
        "raises": "ZeroDivisionError: division by zero",
        "hangs": "gave no answer within 2 s",
        "segfaults": "was ended by SIGSEGV",
        "quits": "SystemExit",
        "nan": "NaN",
        "nan value": "its value is nan",
        "words": "'left'",
        "flat": "the shape (2,)",
        "huge": "reach 2.5e+307",
        "nothing": "no actions",
    }
    directory = run_agents("Batched", faults=enumerate(reasons, 1), episodes=12, deadline=("2",))
    traces = read_traces(directory)
    failed, unaffected = traces[1:-1], traces.iloc[[0, -1]]
    assert (failed.outcome == "agent_error").all() and (failed.poses.map(len) == 4).all()
    for error, reason in zip(failed.error, reasons.values()):
        assert reason in error
    assert unaffected.error.isna().all() and "agent_error" not in set(unaffected.outcome)
    assert read_run_metadata(directory)["complete"]


def test_worker_crash_and_full_disk_do_not_change_results(run_agents, tmp_path):
    with pytest.raises(UserError, match=r"This machine failed.*No space left"):
        run_agents("forward", "Batched", faults={1: "full disk"})
    assert len(read_traces(tmp_path / "run")) == 4
    resumed = run_agents("forward", "Batched", faults={1: "killed once"})
    assert (tmp_path / "marker").exists()
    assert read_trajectories(resumed) == read_trajectories(
        run_agents("forward", "Batched", out="reference")
    )


@pytest.mark.usefixtures("in_process_pool")
def test_running_out_of_gpu_memory_is_never_an_agent_error(run_agents, tmp_path):
    expected = read_trajectories(run_agents("Batched", out="reference"))
    with pytest.raises(UserError, match=r"This machine ran out of memory.*CUDA out of memory"):
        run_agents("Batched", faults={1: "gpu memory"}, keep_going=True)
    assert read_trajectories(run_agents("Batched", faults={1: "gpu memory once"})) == expected
    assert (tmp_path / "marker").exists()
    outcomes = read_traces(run_agents("SmallGpu", out="single")).outcome
    assert list(outcomes) == [outcome for outcome, _ in expected]


@pytest.mark.usefixtures("in_process_pool")
def test_latency_is_measured_on_first_observation(run_agents, monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: sys.modules["scripted"].FakeClock.now_s)
    monkeypatch.setattr("harness.rollout.loop.time", clock)
    traces = read_traces(run_agents("FakeClock", "BatchedFakeClock", episodes=2))
    assert list(traces.latency_ms) == pytest.approx([10] * 4)


def test_measured_latency_uses_one_worker(run_agents, inputs, tmp_path):
    scenes = shutil.copytree(inputs[0], tmp_path / "scenes")
    shutil.copytree(inputs[0], scenes / "second")
    run_agents("PidLogger", scenes=str(scenes), episodes=2, workers=2, realtime=True)
    assert len(set((tmp_path / "marker").read_text().split())) == 1


def test_repeated_agent_error_aborts_run_and_releases_directory(run_agents, request):
    with pytest.raises(UserError, match="failed in 10 episodes in a row: ZeroDivisionError"):
        run_agents("Batched", faults={"all": "raises"}, episodes=400)
    request.getfixturevalue("in_process_pool")
    directory = run_agents("Batched", faults={"all": "raises"}, episodes=12, keep_going=True)
    assert list(read_traces(directory).outcome) == ["agent_error"] * 12


def test_failure_tracker_needs_three_consecutive_failed_units():
    def track_unit(errors):
        tracker.track_unit([[*(("remote", error) for error in errors), ("other", None)]])

    tracker = FailureTracker(read_errors=lambda rows: rows)
    for errors in (["dark"] * 40, ["dark"] * 40, [None, "dark"], ["gone"] * 4, [], ["gone"] * 4):
        track_unit(errors)
    with pytest.raises(RepeatedAgentError, match="remote failed in 12 episodes in a row: gone"):
        track_unit(["gone"] * 4)


def test_failed_scene_is_recorded_and_large_agent_is_loaded_once(run_agents, inputs, tmp_path):
    scenes = shutil.copytree(inputs[0], tmp_path / "scenes")
    (scenes / "cut.glb").write_bytes((scenes / "room.glb").read_bytes()[:200])
    directory = run_agents("Large", scenes=str(scenes), episodes=164, workers=2)
    record = read_run_metadata(directory)
    assert list(record["failed_scenes"]) == ["cut"] and not record["notes"]
    assert "cut.glb is" in record["failed_scenes"]["cut"]
    assert len(read_traces(directory)) == 82 and (tmp_path / "marker").read_text() == "loaded "


@pytest.mark.usefixtures("in_process_pool")
def test_controls_and_a_sweep_can_be_added_to_a_run(run_agents):
    directory = run_agents("oracle", "still", episodes=12)
    write_times = [os.stat(path).st_mtime_ns for path in directory.glob("traces/*")]
    sweep = {"stress": ("latency=2", "camera_height=1"), "stress_episodes": 3}
    run_agents("oracle", "still", episodes=12, controls=True, **sweep)
    assert write_times == [os.stat(path).st_mtime_ns for path in directory.glob("traces/*")]

    main, controls, stress = (
        read_traces(directory, part=part) for part in (TRACES, CONTROLS, STRESS)
    )
    main = main[main.agent == "oracle"]
    assert controls.groupby(["control", "agent"]).size().to_dict() == {
        **{(name, name): 12 for name in ("forward", "oracle", "random")},
        ("wrong_goal", "oracle"): 12,  # the still agent receives no goal
    }
    wrong_goal = controls[controls.control == "wrong_goal"]
    goals = np.stack(main.goal)
    assert np.array_equal(np.stack(wrong_goal.goal), goals) and (main.outcome == "success").all()
    timeouts = wrong_goal[wrong_goal.outcome == "timeout"]
    assert len(timeouts) >= 6
    for row in timeouts.itertuples():  # it stops at another episode's goal
        assert np.abs(goals[:, :3] - row.poses[-1][:3]).max(1).min() < 0.1
        assert row.distances_m[-1] > 2.9

    assert stress.groupby(["stress", "severity", "agent"]).size().tolist() == [3] * 4
    assert set(stress.episode_id) == set(main.episode_id[:3])
    delayed = stress[(stress.stress == "latency") & (stress.agent == "oracle")]
    assert list(delayed.path_m) != list(main.path_m[:3])
    assert read_run_metadata(directory)["stress"]["camera_height"]["nominal"] == 0.65
    with pytest.raises(UserError, match="holds a sweep of 3 episodes"):
        run_agents("oracle", "still", episodes=12, stress=("blur",))


@pytest.mark.usefixtures("in_process_pool")
def test_recorded_latencies_reproduce_a_realtime_run(run_agents):
    measured = run_agents("Slow", "forward", episodes=2, realtime=True, thinking=("forward=1.2",))
    traces = read_traces(measured)
    slow, declared = traces.iloc[0], traces.iloc[-1]
    assert min(slow.delays_s[:2]) >= 0.16 and read_run_metadata(measured)["settings"]["realtime"]
    assert list(declared.delays_s[:4]) == [1.2, 0, 0, 1.2]
    assert list(declared.times_s[:5]) == [0, 0.5, 1, 1.2, 1.7]
    assert [len(chunk) for chunk in declared.waypoints[:4]] == [3, 0, 0, 3]
    replayed = run_agents("Slow", "forward", episodes=2, thinking_from=measured, out="again")
    assert read_trajectories(replayed) == read_trajectories(measured)
    pd.testing.assert_series_equal(read_traces(replayed).delays_s, traces.delays_s)


@pytest.mark.usefixtures("in_process_pool")
def test_episode_video_renders_from_relocated_scene(run_agents, inputs, tmp_path):
    scenes = shutil.copytree(inputs[0], tmp_path / "scenes")
    directory, video = (
        run_agents("oracle", scenes=str(scenes), episodes=2),
        tmp_path / "episode.mp4",
    )
    moved = scenes.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="room was not found"):
        render_episode_video(directory, "room/ahead/1", "oracle", video)
    render_episode_video(directory, "room/ahead/1", "oracle", video, scenes=str(moved))
    header, *frames = imageio_ffmpeg.read_frames(str(video))
    steps = len(read_traces(directory).poses[1]) - 1
    assert header["size"] == (1008, 368) and len(frames) == 5 * steps + 31
    first, last = (np.frombuffer(frames[n], np.uint8).reshape(368, 1008, 3)[32:] for n in (0, -1))
    view, goal, _ = (part.mean() for part in np.split(np.abs(first - last.astype(int)), 3, axis=1))
    assert goal < 1 < view
