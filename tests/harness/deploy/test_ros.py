import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

ROS_PYTHON = os.environ.get("NAVWAM_ROS_PYTHON")
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def assert_stop_trials_pass(prefix, ros_python, bundle, faults, output_directory, **variables):
    flags = ["--ros-python", ros_python, "--out", output_directory, "--stop-trials", "1"]
    subprocess.run(
        [*prefix, sys.executable, "-m", "harness.rehearse", bundle, *flags, "--faults", *faults],
        env={**os.environ, "ROS_DOMAIN_ID": "42", **variables},
        check=True,
    )
    stops = pd.read_csv(output_directory / "stop_times.csv")
    assert stops.fault.tolist() == faults and stops.named.all() and (stops.stop_s <= 2).all()


@pytest.mark.skipif(not ROS_PYTHON, reason="NAVWAM_ROS_PYTHON names no Python with ROS 2")
def test_zero_reaches_the_simulated_diablo_over_dds(bundle, tmp_path):
    faults = ["stale-image", "frozen-image", "wall-slip", "console-link", "estop-new-watchdog"]
    faults += ["policy-sigkill", "policy-sigstop", "watchdog-sigkill"]
    assert_stop_trials_pass(LOOPBACK_ONLY, ROS_PYTHON, bundle, faults, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="robots run Linux")
def test_emergency_stop_survives_watchdog_restart_over_fake_ros(bundle, tmp_path):
    """This stop waits for no timeout, so a loaded machine does not make it late."""
    paths = [str(Path(__file__).parents[2] / "support/fake_ros"), os.environ.get("PYTHONPATH", "")]
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket's address
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "FAKE_ROS_DIRECTORY": directory,
            "PYTHONDONTWRITEBYTECODE": "1",  # other tests share the bundle
        }
        faults = ["estop-new-watchdog"]
        assert_stop_trials_pass([], sys.executable, bundle, faults, tmp_path, **variables)
