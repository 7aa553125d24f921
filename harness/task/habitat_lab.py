"""habitat-lab's actions and observations, so that agents written for it run here."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from harness.task.env import ImageNavEnv, InstantMove, Transition
from harness.task.env_batch import Arrays
from scenes.common.errors import require

ACTION_NAMES = ("stop", "move_forward", "turn_left", "turn_right")  # in habitat-lab's order


class DiscreteActions(gymnasium.Wrapper, RecordConstructorArgs):
    """Applies each action instantly, as habitat-lab does, bypassing the controller."""

    def __init__(self, env: gymnasium.Env, forward_m: float = 0.25, turn_deg: float = 10.0) -> None:
        RecordConstructorArgs.__init__(self, forward_m=forward_m, turn_deg=turn_deg)
        gymnasium.Wrapper.__init__(self, env)
        assert isinstance(env.unwrapped, ImageNavEnv)
        require(
            0 < forward_m <= 2 and 0 < turn_deg <= 180,
            f"Got {forward_m=} and {turn_deg=}. Use (0, 2] m and (0, 180] degrees.",
        )
        turn_rad = math.radians(turn_deg)
        stop = {"waypoints": np.zeros((1, 3)), "stop": True}
        moves = (forward_m, 0.0), (0.0, turn_rad), (0.0, -turn_rad)
        self._actions = [stop, *(InstantMove(*move) for move in moves)]
        self.action_space = spaces.Discrete(len(ACTION_NAMES))
        assert isinstance(env.observation_space, spaces.Dict)
        image, gps = env.observation_space["view"], spaces.Box(-1e6, 1e6, (2,), np.float32)
        images = dict.fromkeys(("rgb", "imagegoal", "instance_imagegoal"), image)
        compass = spaces.Box(-math.pi, math.pi, (1,), np.float32)
        depth = [item for item in env.observation_space.items() if item[0] == "depth"]
        self.observation_space = spaces.Dict(
            [*images.items(), ("gps", gps), ("compass", compass), *depth]
        )

    def reset(self, **options: Any) -> tuple[Arrays, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return _convert_observation(observation), info

    def step(self, action: Any) -> Transition:
        """Apply `action`: an index, a name, or either as `{"action": ...}`."""
        value = action["action"] if isinstance(action, dict) else action
        value = value.lower() if isinstance(value, str) else np.asarray(value).item()
        if value not in (*ACTION_NAMES, *range(len(ACTION_NAMES))):
            raise ValueError(f"An action is 0 to 3, or one of {ACTION_NAMES}; got {action!r}.")
        index = ACTION_NAMES.index(value) if isinstance(value, str) else int(value)
        observation, reward, terminated, truncated, info = self.env.step(self._actions[index])
        return _convert_observation(observation), float(reward), terminated, truncated, info


def _convert_observation(observation: Arrays) -> Arrays:
    odometry = observation["odometry"]
    gps = -odometry[:2]  # habitat-lab's y points right
    gps[0] = odometry[0]
    return {
        **({"depth": observation["depth"]} if "depth" in observation else {}),
        "rgb": observation["view"],
        "imagegoal": observation["goal"],
        "instance_imagegoal": observation["goal"],
        "gps": gps,
        "compass": odometry[2:],
    }
