"""Drive real habitat-lab with a noisy path follower, and record its actions and metrics.

Usage: replay_in_habitat_lab.py EPISODES.json.gz ANSWERS.json COUNT DEVICE
"""

import json
import sys
from pathlib import Path

import habitat
import numpy as np
from habitat.config import default_structured_configs as structured
from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower


def create_config(path, sliding, device):
    config = habitat.get_config("benchmark/nav/pointnav/pointnav_habitat_test.yaml")
    with habitat.config.read_write(config):
        settings = config.habitat
        settings.dataset.data_path, settings.dataset.scenes_dir = str(path), str(path.parent)
        settings.environment.iterator_options.shuffle = False
        settings.environment.max_episode_steps = 1000
        settings.simulator.habitat_sim_v0.allow_sliding = sliding
        settings.simulator.habitat_sim_v0.gpu_device_id = device
        settings.simulator.default_agent_navmesh = False  # keep the navmesh beside the scene
        cameras = settings.simulator.agents.main_agent.sim_sensors
        del cameras["depth_sensor"]
        cameras.rgb_sensor.height = cameras.rgb_sensor.width = 16
        settings.task.measurements.success.success_distance = 1.0
        settings.task.measurements["soft_spl"] = structured.SoftSPLMeasurementConfig()
        settings.task.measurements["collisions"] = structured.CollisionsMeasurementConfig()
        settings.task.lab_sensors["gps"] = structured.GPSSensorConfig()
        settings.task.lab_sensors["compass"] = structured.CompassSensorConfig()
    return config


def run_episode(env, rng):
    env.reset()
    episode, actions = env.current_episode, []
    follower = ShortestPathFollower(env.sim, 0.6, return_one_hot=False)
    noise, limit = rng.choice([0.1, 0.4, 0.9]), rng.integers(20, 60)
    while not env.episode_over:
        action = follower.get_next_action(episode.goals[0].position)
        if action and rng.random() < noise:
            action = rng.choice([1, 1, 1, 2, 3])
        actions.append(int(action) if len(actions) < limit else 0)
        observation = env.step(actions[-1])
    metrics, scene = env.get_metrics(), Path(episode.scene_id).name.split(".")[0]
    return {
        "episode_id": f"{scene}/{episode.episode_id}",
        "actions": "".join(map(str, actions)),
        **{key: round(float(metrics[key]), 7) for key in ("success", "spl", "soft_spl")},
        "collisions": metrics["collisions"]["count"],
        **{key: observation[key].astype(float).round(5).tolist() for key in ("gps", "compass")},
    }


def main(path, out, count, device):
    results, rng = [], np.random.default_rng(0)
    for sliding in (False, True):
        with habitat.Env(create_config(Path(path).absolute(), sliding, int(device))) as env:
            results += [{**run_episode(env, rng), "sliding": sliding} for _ in range(int(count))]
    Path(out).write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
