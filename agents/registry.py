"""The agents that `--agent` names."""

import difflib
import inspect
import pkgutil
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from agents import options, plugins
from agents.core.onnx_agent import PERCEPTION_FILE, OnnxAgent, is_bundle, read_manifest
from agents.core.protocol import Agent
from agents.names import POLICY_AGENTS, check_policy_name
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

_QUERY_TIMEOUT_S, _PLANNER_TIMEOUT_S = 120.0, 7200.0
_POLICY_FACTORY = "agents.policy_loader:load_policy_agent"


@dataclass(frozen=True)
class _AgentType:
    # Imported only on creation, because most agents need torch. A built-in factory receives any
    # of `name`, `url`, `options`, `robot` and `timeout_s` that its signature has.
    factory: str
    options_class: type[options.AgentOptions] = options.AgentOptions
    is_plugin: bool = False


_AGENT_TYPES = {
    "navwam": _AgentType(_POLICY_FACTORY, options.NavwamOptions),
    "direct": _AgentType(_POLICY_FACTORY, options.SamplerOptions),
    "scout": _AgentType(_POLICY_FACTORY, options.NavwamOptions),
    "nwm_cem": _AgentType("agents.nwm_cem:load_nwm_agent", options.NwmOptions),
    "cosmos_cem": _AgentType("agents.cosmos_cem:CosmosCemAgent", options.PlannerOptions),
    **dict.fromkeys(
        ("omnivla", "omnivla_edge", "gnm", "vint", "nomad"),
        _AgentType("agents.upstream:start_upstream_agent", options.UpstreamOptions),
    ),
    "oracle": _AgentType("agents.oracle:Oracle"),
    **dict.fromkeys(("random", "forward", "still"), _AgentType("agents.baselines:BlindAgent")),
}
AGENT_NAMES = tuple(_AGENT_TYPES)


@dataclass(frozen=True)
class _AgentIdentity:
    name: str  # as given to --agent
    robot: Robot
    subgoal_selection: str | None = field(default=None, kw_only=True)  # set in the route task


@dataclass(frozen=True)
class AgentConfig(
    options.UpstreamOptions, options.NwmOptions, options.NavwamOptions, _AgentIdentity
):
    """A name, a robot and every agent's options: enough to create the agent in any process."""

    @property
    def target(self) -> str:
        """The built-in name, plug-in or URL that selects the agent."""
        return self.name

    @property
    def timeout_s(self) -> float:
        """The maximum duration of one query of one episode."""
        is_planner = isinstance(self.select_options(), options.PlannerOptions)
        return self.deadline or (_PLANNER_TIMEOUT_S if is_planner else _QUERY_TIMEOUT_S)

    def select_options(self) -> options.AgentOptions:
        """Return the options that this agent takes, as an instance of its options class."""
        values = {name: getattr(self, name) for name in get_option_names(self.target)}
        return _find_agent_type(self.target).options_class(**values)

    def create_agent(self) -> Agent:
        agent_type, name = _find_agent_type(self.target), strip_label(self.target).lower()
        agent_options = self.select_options()
        if agent_type.is_plugin:
            return plugins.create_plugin_agent(agent_type.factory, self.robot, agent_options)
        if name in POLICY_AGENTS and self.checkpoint and is_bundle(self.checkpoint):
            require(
                self.sampler_steps is None and self.best_of is None,
                "A bundle's sampler is fixed. Drop --sampler-steps and --best-of, or export again.",
            )
            require(not self.acceleration, "A bundle runs in onnxruntime. Drop --acceleration.")
            agent = OnnxAgent(self.checkpoint, self.device)
            file_hashes = read_manifest(Path(self.checkpoint).expanduser())["sha256"]
            is_scout = PERCEPTION_FILE in file_hashes
            check_policy_name(name, self.checkpoint, agent.spec.name, is_scout=is_scout)
            return agent
        factory = pkgutil.resolve_name(agent_type.factory)
        available = {"name": name, "robot": self.robot, "timeout_s": self.timeout_s}
        available |= {"options": agent_options, "url": strip_label(self.target)}
        parameter_names = inspect.signature(factory).parameters.keys() & available.keys()
        return factory(**{key: available[key] for key in parameter_names})


@dataclass(frozen=True, kw_only=True)
class AliasedAgentConfig(AgentConfig):
    """The agent `alias_of`, whose results are recorded under `name`."""

    alias_of: str

    @property
    def target(self) -> str:
        return self.alias_of


def create_agent_from_fields(robot: dict[str, Any], **config_fields: Any) -> Agent:
    """Return the agent for `asdict(config)`, the form in which a subprocess receives a config."""
    return AgentConfig(robot=Robot(**robot), **config_fields).create_agent()


def strip_label(name: str) -> str:
    """Return `name` without its label: `navwam` for `navwam@tuned`."""
    agent_name, separator, label = name.rpartition("@")
    return agent_name if separator and not set(label) & set(":/") else name


def get_option_names(name: str) -> tuple[str, ...]:
    """Return the names of the options that the agent `name` takes. Raise if it is unknown."""
    return tuple(option.name for option in fields(_find_agent_type(name).options_class))


def _find_agent_type(name: str) -> _AgentType:
    target = strip_label(name)
    key = target.lower()
    if key in _AGENT_TYPES:
        return _AGENT_TYPES[key]
    if "://" in target:
        return _AgentType("agents.core.client:RemoteAgent")
    if key.rpartition(":")[2].isdigit() and ":" in key:
        raise UserError(f"'{name}' looks like a server. Write it as ws://{target}")
    if factory := target if ":" in target else plugins.find_entry_points().get(key):
        return _AgentType(factory, options.SamplerOptions, is_plugin=True)
    names = (*AGENT_NAMES, *plugins.find_entry_points())
    hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, names, 1))
    raise UserError(
        f"Unknown agent '{name}'.{hint} The agents are: {' '.join(names)}. "
        "Your own is package.module:Class, file.py:Class or ws://host:port."
    )
