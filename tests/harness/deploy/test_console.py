import contextlib
import os
import select
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard import terminal
from harness.deploy.onboard.console import Console
from harness.deploy.onboard.terminal import STATUS_REPLY, STATUS_REQUEST, Terminal
from harness.deploy.operator_client import OperatorClient
from harness.deploy.operator_input import open_operator_input
from scenes.common.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="robots run Linux")


class TerminalEmulator:
    def __init__(self, descriptor):
        self.descriptor, self.output, self.connected = descriptor, b"", True

    def tick(self, timeout_s=0):
        if self.connected and select.select([self.descriptor], [], [], timeout_s)[0]:
            data = os.read(self.descriptor, 65536)
            self.output += data
            self.send_bytes(STATUS_REPLY * data.count(STATUS_REQUEST))

    def send_bytes(self, data):
        os.write(self.descriptor, data)


@pytest.fixture
def console_testbed(create_testbed):
    """A moving testbed with a console as its only heartbeat, and that console's terminal."""
    testbed, (console_socket, terminal_socket) = (
        create_testbed(target="ros2").set_goal(),
        socket.socketpair(),
    )
    with console_socket, terminal_socket:
        emulator = TerminalEmulator(terminal_socket.fileno())
        console = Console(testbed.bus, Terminal(console_socket.fileno(), testbed.bus.get_time_s))
        testbed.bus.timers.update(heartbeat=(console.tick, 0.05), emulator=(emulator.tick, 0.01))
        testbed.bus.spin(0.5)
        emulator.send_bytes(b"a")
        testbed.bus.spin(0.8)
        assert testbed.robot.command[0] > 0
        yield testbed, emulator


@pytest.mark.parametrize("keys", [b" ", b"q", b"aa", b"\x1b", b"\x1b[A"])
def test_any_other_key_stops_the_robot(console_testbed, keys):
    testbed, emulator = console_testbed
    for input_bytes, engaged in ((keys, True), (b"r", False)):
        emulator.send_bytes(input_bytes)
        testbed.bus.spin(0.3)
        assert (testbed.watchdog.state, testbed.get_status()["estop"]) == ("fault", engaged)
    assert b"fault: emergency stop" in emulator.output


def test_dropped_terminal_link_stops_the_robot_and_buffered_keys_do_not_arm_it(console_testbed):
    testbed, emulator = console_testbed
    emulator.connected = False
    testbed.bus.spin(0.5)
    assert testbed.robot.command == (0, 0) and "from the operator" in testbed.watchdog.reason
    testbed.bus.spin(1.5)
    emulator.send_bytes(STATUS_REPLY + b"a")
    emulator.connected = True
    testbed.bus.spin(0.5)
    assert testbed.watchdog.state == "fault" and testbed.get_status()["not_ready"] == ""


def test_stop_is_repeated_until_a_watchdog_acknowledges_it(console_testbed):
    testbed, emulator = console_testbed
    testbed.bus.stop_node("watchdog")
    emulator.send_bytes(b" ")
    testbed.bus.spin(0.5)
    testbed.start_watchdog()
    assert "emergency stop" in testbed.arm().get_status()["not_ready"]


def test_reply_that_is_split_between_reads_is_not_a_key():
    console_socket, terminal_socket = socket.socketpair()
    with console_socket, terminal_socket:
        link, results = Terminal(console_socket.fileno(), lambda: 0.0), []
        for part in (STATUS_REPLY[:1], STATUS_REPLY[1:3], STATUS_REPLY[3:] + b"g"):
            terminal_socket.send(part)
            results.append(link.poll())
    assert results == [("", False), ("", False), ("g", True)]


@contextlib.contextmanager
def open_pty():
    """Yield the slave's descriptor, and an emulator that replies on a thread."""
    (master, slave), stop_event = os.openpty(), threading.Event()
    emulator = TerminalEmulator(master)

    def answer_requests():
        while not stop_event.wait(0.001):
            emulator.tick()

    thread = threading.Thread(target=answer_requests)
    thread.start()
    try:
        yield slave, emulator
    finally:
        stop_event.set()
        thread.join()
        os.close(slave)
        os.close(master)


def test_trial_runner_edits_lines_and_ends_its_heartbeat_with_the_terminal_link(bus, monkeypatch):
    monkeypatch.setattr(terminal, "find_multiplexer", lambda _: None)
    client = OperatorClient(bus)
    with open_pty() as (slave, emulator), open_operator_input(client, slave) as operator:
        client.wait_until(lambda: len(bus.log[topics.HEARTBEAT]) > 3)
        emulator.send_bytes(b"Stuxx\x7f\x7fck\r")
        assert operator.read_line("Verdict:") == "stuck"
        emulator.connected = False
        count = len(bus.log[topics.HEARTBEAT])
        client.sleep(1.5)
        assert len(bus.log[topics.HEARTBEAT]) <= count + 2  # replies that were in transit


def test_trial_runner_refuses_ssh_without_a_terminal(bus, monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "127.0.0.1 50000 127.0.0.1 22")
    with (
        open(os.devnull) as stream,
        pytest.raises(UserError, match="ssh -t"),
        open_operator_input(OperatorClient(bus), stream.fileno()),
    ):
        pass


def test_terminal_that_never_replies_is_refused(monkeypatch):
    monkeypatch.setattr(terminal, "find_multiplexer", lambda _: None)
    monkeypatch.setattr(terminal, "_FIRST_REPLY_TIMEOUT_S", 0.05)
    with open_pty() as (slave, emulator), pytest.raises(UserError, match="does not answer"):
        emulator.connected = False
        terminal.open_terminal(slave, lambda: 0.0).__enter__()


@pytest.mark.parametrize(("name", "expected"), [("tmux: server", "tmux"), ("SCREEN", "screen")])
def test_terminal_under_a_multiplexer_is_refused(tmp_path, monkeypatch, name, expected):
    (tmp_path / name).symlink_to(shutil.which("sh"))
    command = [tmp_path / name, "-c", "sh -c 'echo $$; read line'; true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as multiplexer:
        shell_id = int(multiplexer.stdout.readline())
        monkeypatch.setattr(os, "getppid", lambda: shell_id)
        with open_pty() as (slave, _), pytest.raises(UserError, match=f"under {expected}"):
            terminal.open_terminal(slave, lambda: 0.0).__enter__()
