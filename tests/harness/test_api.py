import json
import os
import random
import shlex
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import agents
import harness
import reports
from harness import UserError, closed_loop
from harness.cli.command import parse_flags
from scenes.robot.profiles import PROFILES

ROOT = Path(__file__).parents[2]
GLOBAL_MODEL = torch.nn.Dropout()


class Driver(torch.nn.Module):
    """Cannot be pickled. In train mode, it is random and updates its statistics."""

    def __init__(self, speed_m=0.25):
        super().__init__()
        self.speed_m = torch.nn.Parameter(torch.tensor(speed_m))
        self.dropout, self.norm = torch.nn.Dropout(), torch.nn.BatchNorm1d(1)
        self.lock, self.is_closed = threading.Lock(), False

    def act(self, observation):
        self.norm(torch.rand(2, 1) + random.random() + np.random.rand())
        return self.dropout(self.speed_m) * torch.tensor([[1.0, 0.0, 0.0]])

    def close(self):
        self.is_closed = True


@pytest.fixture(scope="module")
def room(box_room):
    return box_room()


@pytest.fixture
def flags(room, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("reports.page.write_report", lambda *_: "")
    return {"scenes": room, "tiers": "ahead", "episodes": 2, "sim": "embedded", "workers": 1}


def capture_process_state():
    return (
        (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
        (signal.getsignal(signal.SIGINT), dict(os.environ), sys.modules["__main__"], [*sys.path]),
    )


@pytest.fixture
def three_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)


def test_live_and_named_agents_match_the_command(flags):
    arguments = [str(part) for name, value in flags.items() for part in (f"--{name}", value)]
    arguments += shlex.split("--agent random scout --seed 3 --sampler-steps 2 --out command")
    closed_loop.main(parse_flags(closed_loop.Flags, arguments))
    live = agents.load_agent("scout", sampler_steps=2)
    table = harness.evaluate({"named": "random", "live": live}, seed=3, **flags)
    pd.testing.assert_frame_equal(table, reports.load(table.attrs["run_directory"]))
    assert table["agent"].tolist() == ["named", "named", "live", "live"]
    columns = table.columns.drop(["agent", "latency_ms"])
    pd.testing.assert_frame_equal(
        table[columns], reports.load("command")[columns], check_exact=True
    )


@pytest.mark.parametrize("out", [None, "run"])
def test_changed_weights_never_reuse_stored_results(flags, out):
    agent = Driver()
    first = harness.evaluate({"mine": agent}, out=out, **flags)
    agent.speed_m.data.zero_()
    second = harness.evaluate({"mine": agent}, out=out, **flags)
    assert first["path_m"].min() > 0 and second["path_m"].max() == 0
    earlier_directory = "run/.superseded/1" if out else first.attrs["run_directory"]
    pd.testing.assert_frame_equal(reports.load(earlier_directory), first)


def test_run_with_other_settings_is_not_superseded(flags):
    first = harness.evaluate({"mine": Driver()}, out="run", **flags)
    with pytest.raises(UserError, match=r"other settings \(.*seed"):
        harness.evaluate({"mine": Driver()}, out="run", seed=1, **flags)
    pd.testing.assert_frame_equal(reports.load("run"), first)


def test_process_state_and_agent_are_preserved(flags, three_threads):
    driver, observed = Driver(), set()
    driver.dropout.eval()

    class Wrapper:  # reaches one model through a closure, and another through a global
        def act(self, observation):
            observed.add((driver.training, GLOBAL_MODEL.training, torch.get_num_threads()))
            return driver.act(observation)

    agents.load_agent("navwam")  # torch and threadpoolctl set variables when they are imported
    expected_state = capture_process_state()
    agents.load_agent("navwam")
    harness.evaluate({"class": Wrapper, "object": driver, "named": "forward"}, **flags)
    assert observed == {(False, False, 1)}
    assert capture_process_state() == expected_state
    assert [module.training for module in driver.modules()] == [True, False, True]
    assert GLOBAL_MODEL.training and not driver.is_closed
    assert driver.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("error", "expected"), [(KeyboardInterrupt, KeyboardInterrupt), (SystemExit, UserError)]
)
def test_state_is_restored_after_an_exception(flags, three_threads, error, expected):
    class Failing(Driver):
        def act(self, observation):
            super().act(observation)
            raise error

    agent, expected_state = Failing(), capture_process_state()
    with pytest.raises(expected):
        harness.evaluate({"mine": agent}, out="run", **flags)
    assert capture_process_state() == expected_state and agent.training
    assert len(harness.evaluate({"mine": Driver()}, out="run", **flags)) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"episodes": 0}, "--episodes is 0"),
        ({"episodes": 2.5}, "episodes is 2.5. Give a whole number"),
        ({"episodes": True}, "episodes is True"),
        ({"sim": "unity"}, "Give habitat or embedded"),
        ({"tiers": ["ahead", "nearby"]}, "nearby"),
        ({"workers": 0}, "--workers is 0"),
        ({"checkpoint": {"mine": "weights"}}, "mine takes no --checkpoint"),
        ({"shard": "1/2"}, "mine is a live object"),
        ({"agents": {}}, "agents is empty"),
        ({"agents": Driver()}, "needs a name"),
        ({"agents": {"mine": torch.nn.ReLU()}}, "needs a method act"),
        ({"agents": {"mine": "navwan"}}, "Did you mean navwam"),
    ],
)
def test_invalid_input_raises_user_error(flags, keywords, message):
    with pytest.raises(UserError, match=message):
        harness.evaluate(**{"agents": {"mine": Driver()}, **flags, **keywords})
    assert not Path("runs").exists()


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="Did you mean episodes"):
        harness.evaluate("forward", episode=2)


def test_keywords_override_config_and_robot_must_match(flags):
    Path("run.yaml").write_text("episodes: 5\nseed: 7\ncontrols: true\n")
    robot = replace(PROFILES["diablo"], image_px=64)
    with pytest.raises(UserError, match="the same robot"):
        harness.evaluate({"mine": agents.load_agent("oracle")}, robot=robot, **flags)
    oracle = agents.load_agent("oracle", robot=robot)
    table = harness.evaluate({"mine": oracle}, config="run.yaml", robot=robot, out="run", **flags)
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (len(table), settings["seed"], settings["robot"]["image_px"]) == (2, 7, 64)
    assert len(reports.load("run", part="controls")) == 4 * 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("oracle", {"checkpoint": "weights"}, "oracle takes no checkpoint"),
        ("navwam", {"sampler_steps": 0}, "--sampler-steps is 0"),
        ("navwam", {"checkpoint": Path("missing")}, "missing"),
    ],
)
def test_load_agent_rejects_invalid_options(name, options, message):
    with pytest.raises(UserError, match=message):
        agents.load_agent(name, **options)


def test_example_runs_without_a_main_guard(tmp_path):
    script = ROOT / "examples/evaluate_from_python.py"
    assert "__main__" not in script.read_text()
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert set(reports.load(run_directory)["agent"]) == {"mine", "navwam", "forward"}
    assert result.stdout.count("report.html") == 1 and (run_directory / "report.html").is_file()
