"""The robot experiment: every agent drives every trial, and the operator judges each drive."""

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro
from pydantic import Field

from agents.core.messages import decode_spec
from agents.core.protocol import OTHER_DOMAIN
from harness.deploy.onboard.bus import Message
from harness.deploy.onboard.console import format_status
from harness.deploy.operator_client import OperatorClient
from harness.deploy.operator_input import OperatorInput, open_operator_input
from harness.deploy.ros_bridge_client import ROS_PYTHON, RosBridgeBus
from harness.deploy.trial_file import RobotTrial, read_trials
from harness.jobs.output_directory import claim_output_directory
from harness.task.episodes import derive_seed
from harness.versions import get_versions
from reports import failures, run_format
from reports.page import PAGE_FILE, write_report
from scenes.cache import hash_values
from scenes.common.atomic_io import write_atomically, write_json
from scenes.common.errors import require
from scenes.robot.frames import to_world

_REDO = "redo"
_RESULT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class TrialsConfig:
    """Run an experiment on a robot whose bundle is launched, and write a run directory."""

    trials: tyro.conf.Positional[Path]
    """A YAML list of starts, goal photos and time limits."""
    agent: tuple[str, ...] = ()
    """By default all that the robot has: its bundle's, and those in its parameter `agents`."""
    success_radius: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Metres, along the floor."""
    seed: int = 0
    """Seeds the order of the drives, and the agents' noise."""
    ros_python: str = ROS_PYTHON
    """The interpreter that imports rclpy."""
    out: Path | None = None
    """By default named after the settings. The same command again resumes."""


def run_experiment(config: TrialsConfig) -> None:
    """Run the trials over ROS with the operator at this terminal, and write their report."""
    trials = read_trials(config.trials)
    with contextlib.closing(RosBridgeBus("navwam_trials", config.ros_python)) as bus:
        client = OperatorClient(bus)
        with open_operator_input(client) as operator:
            directory = run_trials(client, operator, trials, config)
    print("", write_report([directory], directory), f"\nReport: {directory / PAGE_FILE}", sep="\n")


def run_trials(
    client: OperatorClient, operator: OperatorInput, trials: list[RobotTrial], config: TrialsConfig
) -> Path:
    names, radius_m, seed = config.agent, config.success_radius, config.seed
    client.connect()
    available = client.metadata["agents"]
    for name in names:
        require(
            name in available,
            f"The robot has no agent {name}. Use {' '.join(available)}, or add it to the bundle's "
            "parameter `agents`.",
        )
    specs = {name: decode_spec(available[name]) for name in names or available}
    settings = {
        "simulator": "robot",
        "robot": client.metadata["robot"],
        "protocol": {"name": "operator", "radius_m": radius_m},
        "seed": seed,
        "episodes": len(trials),
        "tiers": list(dict.fromkeys(trial.tier for trial in trials)),
        "plan": hash_values([trial.get_identity() for trial in trials]),
        "agents": [(name, spec.fingerprint) for name, spec in specs.items()],
    }
    record = {
        "format_version": run_format.FORMAT_VERSION,
        "complete": False,
        "versions": get_versions(),
        "agents": {name: spec.to_record(OTHER_DOMAIN) for name, spec in specs.items()},
        "settings": settings,
    }
    directory = config.out or Path("runs", f"trials-{hash_values(settings)[:8]}")
    with claim_output_directory(directory / run_format.METADATA_FILE, record):
        (directory / run_format.TRACES).mkdir(exist_ok=True)
        drives = schedule_drives(trials, list(specs), seed)
        for index, (trial, agent) in enumerate(drives):
            path = directory / run_format.TRACES / f"{index:06}.parquet"
            while not path.exists():
                # The agent's name is hidden, so that the verdict is blinded.
                print(f"\nDrive {index + 1} of {len(drives)}: {trial.name}")
                result = _run_drive(client, operator, trial, agent, derive_seed(seed, trial.name))
                if result and (verdict := _read_verdict(operator, radius_m)):
                    trace = _create_trace(trial, agent, result, *verdict)
                    with write_atomically(path) as temporary_path:
                        run_format.write_traces(temporary_path, [trace])
        write_json(directory / run_format.METADATA_FILE, {**record, "complete": True})
    return directory


def schedule_drives(
    trials: Sequence[RobotTrial], agents: list[str], seed: int
) -> list[tuple[RobotTrial, str]]:
    """Return a randomized block order, so that light and battery drift affect agents equally."""
    rng = random.Random(seed)
    order = rng.sample(list(trials), len(trials))
    return [(trial, agent) for trial in order for agent in rng.sample(agents, len(agents))]


def _run_drive(
    client: OperatorClient, operator: OperatorInput, trial: RobotTrial, agent: str, seed: int
) -> Message | None:
    operator.read_line(f"Put the robot at: {trial.start}. Enter starts it, and Enter stops it.")
    fields = {"trial": trial.name, "agent": agent, "seed": seed, "time_limit_s": trial.time_limit_s}
    mission_id = client.send_mission(trial.goal.read_bytes(), **fields)

    def has_ended() -> bool:
        return client.result.get("mission") == mission_id

    try:
        if not operator.has_input() and client.arm():
            client.wait_until(lambda: operator.has_input() or has_ended() or not client.active)
            if operator.has_input():
                client.disarm()
            client.wait_until(has_ended, _RESULT_TIMEOUT_S)
    finally:
        client.disarm()
    if not (has_ended() and client.result["end"]):
        status = {**client.policy_status, **client.watchdog_status}
        print(f"Nothing was recorded ({format_status(status)}).")
        return None
    print(f"It stopped after {client.result['end']['time_s']:.0f} s: {client.result['reason']}")
    return dict(client.result)


def _read_verdict(operator: OperatorInput, radius_m: float) -> tuple[str, float] | None:
    """Return the outcome and the remaining distance in metres, or None to repeat the drive."""
    choices = (*failures.OUTCOMES, _REDO)
    while True:
        prefix = operator.read_line(f"Verdict ({', '.join(choices)}):").replace(" ", "_")
        matches = [choice for choice in choices if choice.startswith(prefix)]
        if matches == [_REDO]:
            return None
        if len(matches) != 1:
            print("Type one of those, or a unique prefix of one.")
            continue
        remaining_m = _read_distance_m(operator)
        if matches != ["success"] or remaining_m <= radius_m:
            return matches[0], remaining_m
        print(f"Success needs {radius_m:g} m or less. Correct the verdict or the distance.")


def _read_distance_m(operator: OperatorInput) -> float:
    while True:
        with contextlib.suppress(ValueError):
            if 0 <= (distance_m := float(operator.read_line("Metres left to the goal:"))) < 1e4:
                return distance_m
        print("Give a plain number, such as 0.8")


def _create_trace(
    trial: RobotTrial, agent: str, result: Message, verdict: str, remaining_m: float
) -> dict[str, Any]:
    steps = result["steps"]
    states = [*(steps or [{"time_s": 0.0, "pose": (0, 0, 0)}]), result["end"]]
    poses = np.array([to_world(np.zeros(4), state["pose"]) for state in states])
    values, latencies_s = ([step[key] for step in steps] for key in ("value", "latency_s"))
    return {
        "agent": agent,
        "episode_id": trial.name,
        "scene": trial.scene,
        "tier": trial.tier,
        "outcome": verdict if verdict in run_format.TERMINATION_REASONS else "timeout",
        "verdict": verdict,
        "error": result["reason"] if result["fault"] else None,
        "path_m": np.linalg.norm(np.diff(poses[:, :3], axis=0), axis=1).sum(),
        "latency_ms": 1000 * np.median(latencies_s) if steps else None,
        "time_limit_s": trial.time_limit_s,
        "contacts": int(verdict == "collision"),
        "poses": poses.tolist(),
        "distances_m": [trial.distance_m, remaining_m],
        "times_s": [state["time_s"] for state in states],
        "waypoints": [step["waypoints"] for step in steps],
        "values": None if None in values else values,
    }
