"""The operator's keyboard interface. The robot stops if its heartbeat ends during a drive."""

from __future__ import annotations

import math
import sys

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.supervisor import SignalHandler
from harness.deploy.onboard.terminal import Terminal, open_terminal

_HELP = "a: arm   g: this view is the goal   r: release the stop   q: quit   any other key: STOP"
PERIOD_S = 0.05
_LINK_TIMEOUT_S = 1.0


def format_status(status: Message) -> str:
    parts = [": ".join(filter(None, [status.get("state"), status.get("reason")]))]
    parts += ["an obstacle is in the way"] * bool(status.get("blocked"))
    parts += ["no goal"] * (status.get("goal") is False)
    parts += [f"route: {status['route']}"] if status.get("route") else []
    labels = {"not_ready": "cannot be armed: ", "refused": "arming was refused: ", "note": ""}
    parts += [label + status[key] for key, label in labels.items() if status.get(key)]
    return "; ".join(parts)


class Console:
    def __init__(self, bus: Bus, terminal: Terminal) -> None:
        self._bus, self._terminal = bus, terminal
        self._reply_time_s, self._stop_pending = -math.inf, False
        self._arm = bus.create_publisher(topics.ARM, topics.BOOL)
        self._estop = bus.create_publisher(topics.ESTOP, topics.BOOL)
        self._goal_here = bus.create_publisher(topics.GOAL_HERE, topics.EMPTY)
        self._heartbeat = bus.create_publisher(topics.HEARTBEAT, topics.EMPTY)
        self._statuses: dict[str, Message] = {topics.STATUS: {}, topics.SAFETY: {}}
        self._last_text = ""
        for topic, record in self._statuses.items():
            topics.subscribe_json(bus, topic, record.update)

    def tick(self) -> str:
        """Handle the typed keys, and return them."""
        keys, replied = self._terminal.poll()
        # Keys that were buffered during an outage must not arm the robot or release a stop.
        link_was_up = self._bus.get_time_s() - self._reply_time_s <= _LINK_TIMEOUT_S
        if replied:
            self._reply_time_s = self._bus.get_time_s()
            self._heartbeat({})
        safety = self._statuses[topics.SAFETY]
        if keys not in ("", "a", "g", "r"):  # several keys at once also stop the robot
            self._stop_pending, safety["estop"] = True, False
        elif keys == "g":
            self._goal_here({})
        elif keys == "r" and link_was_up:
            self._stop_pending = False
            self._estop({"data": False})
        elif keys == "a" and link_was_up and not self._stop_pending:
            self._arm({"data": True})
        # Repeated until a watchdog acknowledges it, since none may be running yet.
        self._stop_pending = self._stop_pending and not safety.get("estop")
        if self._stop_pending:
            self._estop({"data": True})
        text = format_status({**self._statuses[topics.STATUS], **self._statuses[topics.SAFETY]})
        if text != self._last_text:
            self._terminal.write(f"{text}\n".encode())
            self._last_text = text
        return keys


def run_console(bus: Bus) -> None:
    with open_terminal(sys.stdin.fileno(), bus.get_time_s) as terminal:
        console, signals, keys = Console(bus, terminal), SignalHandler(), ""
        print(_HELP, flush=True)
        while keys != "q" and not (signals.caught or terminal.closed):
            keys = console.tick()
            bus.spin(PERIOD_S)
