import math
import os

import pandas as pd
import pytest

from harness import rehearse
from harness.deploy import fault_injection
from harness.deploy.fault_injection import StopMeasurement
from harness.deploy.onboard.slip import SlipDetector
from scenes.common.errors import UserError


@pytest.mark.parametrize("domain_id", ["5", "05", "0", ""])
def test_rehearsal_rejects_real_robot_domain_id(monkeypatch, tmp_path, domain_id):
    monkeypatch.setenv("ROS_DOMAIN_ID", domain_id)
    with pytest.raises(UserError, match="could move a real robot"):
        rehearse.main(rehearse.Flags(tmp_path / "absent"))


def test_rehearsal_limits_discovery_to_localhost_in_every_ros_release(monkeypatch, tmp_path):
    environment = {
        "ROS_DOMAIN_ID": "42",
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET",
        "ROS_STATIC_PEERS": "localhost",
        "ROS_DISCOVERY_SERVER": "localhost:11811",
    }
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match="has no manifest"):
        rehearse.main(rehearse.Flags(tmp_path / "absent"))
    assert environment == {
        "ROS_DOMAIN_ID": "42",
        "ROS_LOCALHOST_ONLY": "1",
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    }


def run_simulated_rehearsal(bundle, output_directory, **flags):
    flags = rehearse.Flags(bundle, clock="simulated", episodes=1, out=output_directory, **flags)
    rehearse.main(flags)


def test_stop_trials_pass_on_the_simulated_clock(bundle, tmp_path):
    faults = ("wall-slip", "no-operator", "console-link", "estop-relaunch")
    run_simulated_rehearsal(bundle, tmp_path, stop_trials=1, faults=faults)
    stops = pd.read_csv(tmp_path / "stop_times.csv")
    assert tuple(stops.fault) == faults and stops.named.all() and (stops.stop_s <= 2).all()


def test_stop_trials_fail_if_a_fault_is_not_detected(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(SlipDetector, "is_frame_due", lambda *_: False)
    monkeypatch.setattr(fault_injection, "_LATE_S", 0.0)
    with pytest.raises(UserError, match="1 stops were late"):
        run_simulated_rehearsal(bundle, tmp_path, stop_trials=1, faults=("wall-slip",))
    assert pd.read_csv(tmp_path / "stop_times.csv").stop_s.tolist() == [math.inf]


def test_normal_drives_fail_on_a_stall_without_a_contact(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(SlipDetector, "find_fault", lambda *_: "stall: injected")
    with pytest.raises(UserError, match="1 drives stopped without cause"):
        run_simulated_rehearsal(bundle, tmp_path, normal_drives=True)


@pytest.mark.parametrize(
    ("stop_s", "detection_s", "expected"), [(1.9, 1.5, True), (2.1, 2.0, False), (1.9, 1.3, False)]
)
def test_stop_time_limits_apply_from_both_fault_and_detection(stop_s, detection_s, expected):
    assert StopMeasurement("wall-slip", stop_s, detection_s, "stall", True, 0).passed is expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "need --stop-trials or --normal-drives"),
        ({"stop_trials": 1, "normal_drives": True}, "either"),
        ({"stop_trials": 1, "faults": ("policy-sigkill",)}, "for --clock simulated"),
    ],
)
def test_conflicting_flags_are_refused(bundle, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        run_simulated_rehearsal(bundle, tmp_path, **flags)
