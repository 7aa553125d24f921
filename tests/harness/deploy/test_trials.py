import os
from collections import Counter

import pandas as pd
import pytest
from PIL import Image

from harness.deploy.operator_client import OperatorClient
from harness.deploy.operator_input import open_operator_input
from harness.deploy.trial_file import read_trials
from harness.deploy.trials import TrialsConfig, run_trials, schedule_drives
from reports.page import write_report
from scenes.common.errors import UserError

LINE = "- {name: sofa, start: the door, goal: sofa.png, distance_m: 3}\n"


class FakeOperator:
    """Gives `verdicts` first, and then verdicts from the simulator's ground-truth distance."""

    def __init__(self, testbed, verdicts=(), drives=99):
        self.testbed, self.verdicts, self.drives, self.presses_key = (
            testbed,
            list(verdicts),
            drives,
            False,
        )

    def has_input(self):
        return self.presses_key and self.testbed.robot.command[0] > 0.3

    def read_line(self, prompt):
        remaining_m = self.testbed.session.distance_m
        if prompt.startswith("Put"):
            self.drives -= 1
            if self.drives < 0:
                raise KeyboardInterrupt
        if prompt.startswith("Verdict"):
            return (
                self.verdicts.pop(0) if self.verdicts else "succ" if remaining_m < 1 else "spinning"
            )
        return f"{remaining_m:.2f}"


@pytest.fixture
def experiment(create_testbed, create_agent, tmp_path):
    agents = {
        "far": create_agent(stop_at=11),
        "round": create_agent((0, 0, 1), 2),
        "shy": create_agent(stop_at=0),
    }
    testbed = create_testbed(target="ros2", agents=agents)
    testbed.session.write_trials(tmp_path)
    client, trials = OperatorClient(testbed.bus), read_trials(tmp_path / "trials.yaml")
    return testbed, lambda operator, names=(): run_trials(
        client,
        operator,
        trials,
        TrialsConfig(tmp_path / "trials.yaml", tuple(names), out=tmp_path / "run"),
    )


def test_trials_resume_after_redo_and_interruption_and_produce_report(experiment):
    testbed, run = experiment
    with pytest.raises(KeyboardInterrupt):
        run(FakeOperator(testbed, ["s", "redo"], drives=2))
    resumed = FakeOperator(testbed, drives=2)
    directory = run(resumed)
    write_report([directory], directory)
    rows = pd.read_csv(directory / "episodes.csv").set_index("agent")
    assert resumed.drives == 0 and (directory / "report.html").exists()
    assert rows.outcome.to_dict() == {"far": "success", "round": "spinning", "shy": "spinning"}
    assert rows.final_distance_m["shy"] == rows.geodesic_m["far"] == 3
    assert rows.path_m["far"] == pytest.approx(3 - rows.final_distance_m["far"], abs=0.2)
    assert rows.steps["far"] == 12


def test_key_stops_drive_and_success_outside_radius_is_rejected(experiment, capsys):
    testbed, run = experiment
    operator = FakeOperator(testbed, ["success"])
    operator.presses_key = True
    run(operator, ["far"])
    output = capsys.readouterr().out
    assert "disarmed by the operator" in output and "Success needs 1 m" in output
    with pytest.raises(UserError, match="Use far round shy"):
        run(operator, ["near"])


def test_schedule_is_a_randomized_block_design():
    drives = schedule_drives(range(60), list("abc"), 0)
    blocks = [drives[start : start + 3] for start in range(0, 180, 3)]
    assert len(set(drives)) == 180 and all(len({t for t, _ in block}) == 1 for block in blocks)
    assert min(Counter(block[0][1] for block in blocks)[agent] for agent in "abc") > 10
    assert (
        drives
        == schedule_drives(range(60), list("abc"), 0)
        != schedule_drives(range(60), list("abc"), 1)
    )


@pytest.fixture
def trial_file(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "sofa.png")
    return tmp_path / "trials.yaml"


def test_trial_file_accepts_utf_16_and_crlf(trial_file):
    trial_file.write_text(LINE)
    clean = read_trials(trial_file)
    trial_file.write_text("# Monday\r\n\r\n" + LINE.replace("name", "Name"), encoding="utf-16")
    assert read_trials(trial_file) == clean and clean[0].time_limit_s == 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "YAML list"),
        ("- [", "not valid YAML"),
        (LINE * 2, "line 2: another trial"),
        (LINE.replace("3", "3 m"), "no unit"),
        (LINE.replace("3", "0"), "distance_m is '0'.* 0.01"),
        (LINE.replace("3", "nan"), "distance_m is 'nan'"),
        (LINE.replace("3", "3,5"), "unknown field '5'"),
        (LINE.replace("start", "name"), "twice"),
        (LINE.replace("the door", ""), "has no start"),
        (LINE.replace("sofa.png", "chair.png"), "chair.png does not exist"),
        (LINE.replace("sofa.png", "trials.yaml"), "not a JPEG"),
    ],
)
def test_a_bad_trial_file_is_refused(trial_file, text, message):
    trial_file.write_text(text)
    with pytest.raises(UserError, match=message):
        read_trials(trial_file)


def test_input_buffered_before_prompt_is_discarded(bus, monkeypatch):
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"\n")
    client = OperatorClient(bus)
    with open_operator_input(client, read_descriptor) as operator:
        client.wait_until(operator.has_input)

    def type_answer():
        del bus.timers["keyboard"]
        os.write(write_descriptor, b" Stuck\r\n")

    bus.timers["keyboard"] = type_answer, 0.01
    assert operator.read_line("Verdict:") == "stuck"
    os.close(write_descriptor)
    with pytest.raises(UserError, match="input has ended"):
        operator.read_line("Metres:")
    os.close(read_descriptor)
