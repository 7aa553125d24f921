"""An agent's query at batch size 1, on the views of one episode. See baseline/timing.py."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import scenes
from agents.core.protocol import Observation
from agents.oracle import Oracle
from agents.registry import AgentConfig
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from scenes.houses.house import get_house_file
from scenes.robot.frames import to_body
from scenes.robot.profiles import PROFILES

_PAPER_STEPS = 5


def prepare_query(setup: dict[str, Any]) -> Iterator[Callable[[int], int]]:
    """With `full_canvas` in `setup`, NavWAM denoises its whole canvas as in the paper."""
    robot, full_canvas = PROFILES["diablo"], setup["full_canvas"]
    with scenes.open_simulator(get_house_file("dev", 0), "embedded", robot) as sim:
        episode = EpisodeSampler(sim.scene, "house").sample("far", 0, 0)
        assert episode
        (rollout,) = run_episodes(sim, Oracle(robot), [episode], PROTOCOLS["paper"], 0)
        poses = np.array(rollout.state.poses)
        views, goal = sim.render(poses), episode.render_goal_image(sim)
    sampler_steps = _PAPER_STEPS if full_canvas else None
    agent: Any = AgentConfig(
        setup["agent"], robot, setup["checkpoint"], sampler_steps
    ).create_agent()
    if full_canvas:
        _disable_context_cache(agent.network)

    def run_workload(count: int) -> int:
        for step in np.arange(count) % len(views):
            if not step:
                agent.reset(0, 0)
            history = views[np.maximum(step - np.arange(agent.spec.history)[::-1], 0)]
            odometry = to_body(poses[0], poses[step])
            agent.act({0: Observation(history, goal, odometry, int(step), full_canvas)})
        return count

    yield run_workload


def _disable_context_cache(network: Any) -> None:
    """Make each denoiser call of `network` process all nine frames, and not only the last five."""
    condition, forward = network.build_context, network.forward
    network.build_context = lambda known, text: ((known,), None)
    network.forward = lambda context, *rest: forward(condition(context[0], None)[0], *rest)
