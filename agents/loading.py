"""`agents.load_agent`: create an agent from the values that --agent and its flags take."""

import os
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from agents.core.protocol import Agent
from agents.live import ROBOT_ATTRIBUTE
from agents.process_state import preserve_random_state
from agents.registry import AgentConfig, get_option_names
from scenes.common.constraints import check_constraints
from scenes.common.errors import require
from scenes.robot_file import load_robot


def load_agent(name: str, *, robot: Any = "diablo", **options: Any) -> Agent:
    """Return the agent that `--agent name` runs. Raise UserError if it cannot be loaded.

    `options` are its flags, such as `checkpoint`, `device` and `sampler_steps`. `robot` is a
    profile's name, a YAML file or a `Robot`.
    """
    option_names = get_option_names(name)
    values = {key: value for key, value in options.items() if value is not None}
    for key, value in values.items():
        require(key in option_names, f"{name} takes no {key}. Use: {', '.join(option_names)}.")
        values[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    profile = load_robot(robot)
    unchecked = AgentConfig(name, profile, **values).select_options()
    check_constraints(unchecked)
    converted = TypeAdapter(type(unchecked)).validate_python(vars(unchecked))
    with preserve_random_state():  # a network is initialized randomly before its weights load
        agent = AgentConfig(name, profile, **asdict(converted)).create_agent()
    setattr(agent, ROBOT_ATTRIBUTE, profile)
    return agent
