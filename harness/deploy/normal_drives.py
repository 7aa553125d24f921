"""Drives a bundle's policy with no fault injected, and counts the false stops."""

from collections.abc import Iterator
from typing import NamedTuple

from harness.deploy.deployments import MeasurementSetup
from harness.deploy.onboard.watchdog import ARM_QUIET_S, FAULT
from harness.deploy.operator_client import OperatorClient
from harness.deploy.simulated_robot import HardwareModel
from scenes.common.errors import require
from scenes.robot.images import encode_jpeg

_CONTACT_WINDOW_S = 1.0  # a stall has a cause if the robot was blocked this shortly before it


class NormalDrive(NamedTuple):
    episode_id: str
    duration_s: float
    final_distance_m: float
    contacts: int
    reason: str
    false_stop: bool


def run_normal_drives(setup: MeasurementSetup) -> Iterator[NormalDrive]:
    deployment, session, parameters, rng = setup
    bus, robot = deployment.operator_bus, session.robot
    client = OperatorClient(bus)
    status = client.watchdog_status
    with deployment.run_devices(robot.tick):
        deployment.configure(parameters, with_forward_agent=False)
        deployment.start_nodes()
        for episode in session.episodes:
            client.sleep(ARM_QUIET_S)
            session.reset_robot(episode)
            robot.hardware, robot.slipping = HardwareModel.sample(rng), bool(rng.integers(2))
            photo = encode_jpeg(episode.render_goal_image(session.simulator))
            client.send_mission(photo, time_limit_s=episode.time_limit_s)
            require(client.arm(), f"The simulated robot could not be armed: {status}")
            start_s = bus.get_time_s()
            client.wait_until(lambda: not client.active)
            reason, unblocked_s = status["reason"], bus.get_time_s() - robot.blocked_time_s
            stalled = reason.startswith("stall") and unblocked_s < _CONTACT_WINDOW_S
            yield NormalDrive(
                episode.episode_id,
                bus.get_time_s() - start_s,
                session.distance_m,
                robot.contacts,
                reason,
                false_stop=status["state"] == FAULT and not stalled,
            )
