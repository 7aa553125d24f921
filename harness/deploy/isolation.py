"""Keeps a rehearsal's ROS traffic on this machine, and out of a real robot's domain."""

import os

from harness.deploy.onboard.emergency_stop import get_domain_id
from scenes.common.errors import require

# Releases up to Humble read the first, and later ones the second.
_LOCALHOST_VARIABLES = {"ROS_LOCALHOST_ONLY": "1", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
_PEER_VARIABLES = ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER")  # these bypass the range
_ROBOT_DOMAINS = {0: "ROS's default", 5: "the Diablo's"}


def format_shell_setup(domain_id: int) -> str:
    assignments = " ".join(f"{name}={value}" for name, value in _LOCALHOST_VARIABLES.items())
    return f"export ROS_DOMAIN_ID={domain_id} {assignments}; unset {' '.join(_PEER_VARIABLES)}"


def isolate_ros_environment() -> None:
    """Restrict this process and its children to localhost, and reject a real robot's domain."""
    domain_id = get_domain_id()
    require(
        domain_id not in _ROBOT_DOMAINS,
        f"ROS_DOMAIN_ID is {domain_id}, {_ROBOT_DOMAINS.get(domain_id)}, so a rehearsal could move "
        f"a real robot. In every terminal of the rehearsal, run: {format_shell_setup(42)}",
    )
    os.environ.update(_LOCALHOST_VARIABLES)
    for name in _PEER_VARIABLES:
        os.environ.pop(name, None)
