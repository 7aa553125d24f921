"""python -m harness.closed_loop"""

import os
import sys
import webbrowser
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field
from tyro.conf import DisallowNone

from agents.core.subgoal_selection import SelectionName
from agents.route_agents import configure_route_agent
from harness.cli.agent_flags import AgentFlags
from harness.cli.command import run_command
from harness.cli.episode_flags import EpisodeFlags
from harness.cli.flags import ClusterFlags
from harness.evaluation.closed_loop.job import EvaluationJob, run_evaluation
from harness.evaluation.closed_loop.work_units import EvaluationConfig, EvaluationOptions
from harness.jobs.execution_config import ExecutionConfig
from harness.task.protocols import make_protocol
from harness.task.query_latency import create_latency_models
from harness.task.routes import DEFAULT_SPACING_M, SubgoalSpacing, TaskName
from harness.task.stress import parse_sweep
from scenes.common.errors import require
from scenes.simulators.factory import select_backend

_SWEEP_EPISODES = 200


@dataclass(frozen=True)
class Flags(ClusterFlags, EpisodeFlags, AgentFlags):
    """Evaluate agents in closed loop, and write a run directory with a report."""

    task: TaskName = "goal"
    """goal: reach the position of one image. route: follow the images of a demonstrated drive."""
    subgoal_spacing: SubgoalSpacing | None = None
    """Metres between a route's images. By default 0.5."""
    subgoal_selection: SelectionName | None = None
    """How an image-goal agent's subgoal is selected. By default auto: from its own estimates, else
    from image features. oracle uses the true position, and is marked as privileged."""
    protocol: str = "paper"
    """paper: arriving is enough and contact fails. habitat: the agent must stop."""
    success_radius: float | None = None
    """Geodesic metres. By default 1. Under the habitat protocol, a PointNav or ImageNav
    file has 0.2 and an InstanceImageNav file 0.1."""
    sliding: DisallowNone[bool | None] = None
    """Slide along walls, under the habitat protocol. By default only for a PointNav or ImageNav
    file."""
    controls: bool = False
    """Also run random, forward and oracle, and each agent with another episode's goal."""
    stress: tuple[str, ...] | None = None
    """Sweep all perturbations, or any of: over_rotation wheel_slip latency odometry_drift
    camera_height field_of_view blur exposure goal_camera; for routes, subgoal_spacing start_offset
    route_light route_camera. blur=1,2,4 chooses the severities."""
    stress_episodes: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """The number of episodes at each severity. By default 200."""
    realtime: bool = False
    """Simulate the measured inference latency. Uses one worker, so no other work slows a query."""
    thinking: tuple[str, ...] = ()
    """Simulate a fixed inference latency, given as SECONDS or AGENT=SECONDS."""
    thinking_from: Path | None = None
    """Simulate the latencies that this real-time run recorded, which reproduces it."""
    keep_going: bool = False
    """Continue when an agent fails in many consecutive episodes."""
    allow_training_scenes: bool = False
    open: bool = False
    """Open the report in a browser, if there is a desktop."""


def create_job(
    flags: Flags, sources: Mapping[str, object] | None = None
) -> tuple[EvaluationJob, ExecutionConfig]:
    """Return the job that `flags` describe, and where it runs. `sources` replaces --agent."""
    if flags.stress_episodes is not None:
        require(flags.stress is not None, "--stress-episodes needs --stress.")
    execution_config = flags.create_execution_config(flags.workers)
    if flags.task == "route":
        plan = flags.create_route_plan(flags.subgoal_spacing or DEFAULT_SPACING_M)
    else:
        require(flags.subgoal_spacing is None, "--subgoal-spacing needs --task route.")
        require(flags.subgoal_selection is None, "--subgoal-selection needs --task route.")
        plan = flags.create_plan()
    protocol = make_protocol(flags.protocol, flags.success_radius, flags.sliding, plan.rules)
    agents = flags.create_agent_configs(plan.robot, sources)
    if flags.task == "route":
        agents = [configure_route_agent(a, flags.subgoal_selection or "auto") for a in agents]
    names = [agent.name for agent in agents]
    is_realtime = flags.realtime or flags.thinking or flags.thinking_from
    options = EvaluationOptions(
        flags.controls,
        ()
        if flags.stress is None
        else parse_sweep(flags.stress, plan.robot, plan.subgoal_spacing_m),
        flags.stress_episodes or _SWEEP_EPISODES,
        create_latency_models(names, flags.thinking, flags.thinking_from) if is_realtime else {},
        flags.keep_going,
        flags.allow_training_scenes,
    )
    config = EvaluationConfig(select_backend(flags.sim), plan.robot, protocol, flags.seed)
    return EvaluationJob(config, plan, agents, options, flags.out), execution_config


def open_report(path: Path) -> None:
    # Without a desktop, Linux would take over the terminal with a text browser.
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        webbrowser.open(path.resolve().as_uri())


def main(flags: Flags) -> None:
    if result := run_evaluation(*create_job(flags)):
        report_path, summary = result
        print(f"{summary}\nReport: {report_path}")
        if flags.open:
            open_report(report_path)


if __name__ == "__main__":
    run_command(Flags, main)
