"""Train PPO from stable-baselines3 on the vector environment.

pip install stable-baselines3
python examples/ppo.py --steps 1000000
"""

import argparse
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import harness  # noqa: F401 (registers the environment)


class VecEnvAdapter(VecEnv):
    """Presents a Gymnasium vector environment with same-step autoreset to stable-baselines3."""

    def __init__(self, envs: gymnasium.vector.VectorEnv) -> None:
        self.envs = envs
        # PPO's initial standard deviation is 1, so it expects actions in [-1, 1].
        self.action_limits = envs.single_action_space.high
        action_space = gymnasium.spaces.Box(-1, 1, (self.action_limits.size,))
        super().__init__(envs.num_envs, envs.single_observation_space, action_space)

    def reset(self) -> dict[str, np.ndarray]:
        observations, _ = self.envs.reset(seed=self._seeds)
        self._reset_seeds()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self.waypoints = actions.reshape(self.num_envs, -1, 3) * self.action_limits

    def step_wait(self) -> tuple[Any, ...]:
        observations, rewards, terminated, truncated, info = self.envs.step(self.waypoints)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for index in np.flatnonzero(terminated | truncated):
            infos[index] = {
                "terminal_observation": info["final_obs"][index],
                "TimeLimit.truncated": truncated[index],
                "is_success": info["final_info"]["is_success"][index],
            }
        return observations, rewards, terminated | truncated, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, name) for _ in self._get_indices(indices)]

    def set_attr(self, name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, name, value)

    def env_method(self, name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return [getattr(self.envs, name)(*args, **kwargs)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def train_policy(steps: int, num_envs: int, houses: int, out: str) -> PPO:
    """Return a policy after at least `steps` environment steps, and save it to `out`."""
    envs = gymnasium.make_vec(
        "NavWAM/ImageNav-v0",
        num_envs=num_envs,
        autoreset_mode="SameStep",
        sim="embedded",
        houses=houses,
        tiers=["ahead"],
        image_px=64,
        reward_weights={"success": 2.5, "collision": -0.5, "step": -0.01},
    )
    model = PPO("MultiInputPolicy", VecMonitor(VecEnvAdapter(envs)), n_steps=32, seed=0, verbose=1)
    model.learn(steps).save(out)
    envs.close()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--houses", type=int, default=20)
    parser.add_argument("--out", default="runs/ppo.zip")
    train_policy(**vars(parser.parse_args()))
