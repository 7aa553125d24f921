"""Runs a bundle's supervisor on a fake bus that simulates the other nodes and logs commands."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

bundle, log = Path(sys.argv[1]), open(sys.argv[2], "a", buffering=1)  # noqa: SIM115
sys.path.insert(0, str(bundle / "code"))

from harness.deploy.onboard import bus as topics  # noqa: E402
from harness.deploy.onboard import main, watchdog  # noqa: E402


class FakeBus:
    def __init__(self, name):
        self.name, self.callbacks, self.safety = name, {}, {"drive": ""}
        self.position_m = 0.0

    def get_parameters(self):
        return {}

    def get_time_s(self):
        return time.monotonic()

    def subscribe(self, topic, type_name, callback, best_effort=False):
        self.callbacks[topic] = callback

    def create_publisher(self, topic, type_name):
        if topic == topics.SAFETY:
            return lambda fields: self.safety.update(json.loads(fields["data"]))
        return lambda fields: log.write(f"{self.name} {os.getpid()} {fields['linear']['x']}\n")

    def spin(self, duration_s):
        time.sleep(duration_s)
        if (bundle / f"estop-{self.name}").exists():
            (bundle / f"estop-{self.name}").unlink()
            self.deliver_message(topics.ESTOP, data=True)
        if self.name == "navwam_supervisor":
            return
        self.position_m += 0.3 * duration_s
        self.deliver_message(topics.HEARTBEAT)
        self.deliver_message("/odom", pose={"pose": topics.create_pose((self.position_m, 0, 0))})
        stamp = topics.create_header(self.get_time_s(), self.safety["drive"])
        self.deliver_message(topics.COMMAND, header=stamp, twist=topics.create_twist(0.3, 0))
        if (bundle / "arm").exists():
            self.deliver_message(topics.ARM, data=True)

    def deliver_message(self, topic, **fields):
        self.callbacks[topic](
            json.loads(json.dumps(fields), object_hook=lambda d: SimpleNamespace(**d))
        )


watchdog.ARM_QUIET_S = 0
main.main("supervisor", bundle, FakeBus)
