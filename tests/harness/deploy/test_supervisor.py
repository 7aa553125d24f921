import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from agents.registry import AgentConfig
from harness.deploy.bundle import write_bundle
from scenes.robot.profiles import Robot

pytestmark = pytest.mark.skipif(os.name != "posix", reason="robots run Linux")


def wait_until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    pytest.fail("The condition was still false after 60 s.")


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def running_nodes(tmp_path):
    """Real processes: the supervisor, its watchdog, and a reader of (node, pid, speed) rows."""
    bundle, log = tmp_path / "bundle", tmp_path / "log"
    write_bundle(AgentConfig("ws://127.0.0.1:8000", Robot()), "ros2", bundle)
    (bundle / "arm").touch()
    log.touch()

    def read_commands():
        lines = [line.split() for line in log.read_text().split("\n")[:-1]]
        return [(name, int(pid), float(speed)) for name, pid, speed in lines]

    script = Path(__file__).parents[2] / "support/standalone_supervisor.py"
    supervisor = psutil.Popen(
        [sys.executable, script, bundle, log],
        env={**os.environ, "ROS_HOME": str(tmp_path)},
        start_new_session=True,
    )
    try:
        watchdog = psutil.Process(
            wait_until(lambda: [row for row in read_commands() if row[2]])[-1][1]
        )
        (bundle / "arm").unlink()
        yield supervisor, watchdog, read_commands
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor.kill()  # its watchdog then ends by itself
        supervisor.wait()


def find_trailing_zeros(read_commands, name, count=5):
    last = read_commands()[-count:]
    return all(row[0] == name and row[2] == 0 for row in last) and last


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_the_supervisor_stops_the_robot_and_starts_a_disarmed_watchdog(running_nodes, name):
    _, watchdog, read_commands = running_nodes
    watchdog.send_signal(getattr(signal, name))
    wait_until(lambda: find_trailing_zeros(read_commands, "navwam_supervisor"))
    assert has_exited(watchdog)
    last = wait_until(lambda: find_trailing_zeros(read_commands, "navwam_watchdog"))
    assert last[-1][1] != watchdog.pid


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", "SIGHUP"])
def test_signal_to_supervisor_process_group_ends_in_repeated_zeros(running_nodes, name):
    supervisor, watchdog, read_commands = running_nodes
    os.killpg(supervisor.pid, getattr(signal, name))
    wait_until(lambda: has_exited(supervisor) and has_exited(watchdog))
    assert not any(speed for _, _, speed in read_commands()[-10:])


def test_replacement_watchdog_honours_a_stop_that_only_the_supervisor_received(
    running_nodes, tmp_path
):
    _, watchdog, read_commands = running_nodes
    (tmp_path / "bundle" / "estop-navwam_supervisor").touch()
    wait_until(lambda: find_trailing_zeros(read_commands, "navwam_watchdog"))
    watchdog.kill()
    wait_until(lambda: has_exited(watchdog))
    (tmp_path / "bundle" / "arm").touch()

    def get_new_speeds():
        commands = [
            row for row in read_commands() if row[0] == "navwam_watchdog" and row[1] != watchdog.pid
        ]
        return [speed for _, _, speed in commands]

    wait_until(lambda: len(get_new_speeds()) > 15)
    assert not any(get_new_speeds())


def test_the_watchdog_does_not_drive_without_its_supervisor(running_nodes):
    supervisor, _, read_commands = running_nodes
    supervisor.suspend()
    assert wait_until(lambda: find_trailing_zeros(read_commands, "navwam_watchdog"))


def test_terminated_watchdog_publishes_zeros_before_exit(running_nodes):
    _, watchdog, read_commands = running_nodes
    watchdog.terminate()
    wait_until(lambda: has_exited(watchdog))
    assert [speed for _, pid, speed in read_commands() if pid == watchdog.pid][-2:] == [0, 0]
