"""The flags that select agents, shared by every command that runs one."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args, get_type_hints

import tyro

from agents.live import LiveAgentConfig
from agents.registry import AgentConfig, AliasedAgentConfig, get_option_names, strip_label
from scenes.common.constraints import check_constraints
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot

# Every field after the agent's identity, with --deadline and --device last.
_OPTIONS = sorted(fields(AgentConfig)[3:], key=lambda option: bool(option.kw_only))


def _add_option_flags[T: type](flags_class: T) -> T:
    """Add a multi-valued flag to `flags_class` for each agent option."""
    for option in _OPTIONS:
        help_text = tyro.conf.arg(help=option.doc or "")
        flags_class.__annotations__[option.name] = Annotated[tuple[str, ...], help_text]
        setattr(flags_class, option.name, ())
    return flags_class


@dataclass(frozen=True)
@_add_option_flags
class AgentFlags:
    agent: tuple[str, ...] = ("navwam",)
    """Built-in names, package.module:Class, file.py:Class or ws://host:port. navwam is the
    paper's method, and scout is a modular baseline with a hand-written map and planner.
    NAME@LABEL runs one a second time. Each of the agents' flags takes VALUE for all that have
    the setting, or AGENT=VALUE for one."""

    def create_agent_configs(
        self, robot: Robot, sources: Mapping[str, object] | None = None
    ) -> list[AgentConfig]:
        """Return one config per distinct --agent value, in order, without loading any agent.

        `sources` replaces --agent. It maps each name to a value of --agent or to a live object.
        """
        require(self.agent, "--agent needs at least one name, such as navwam.")
        sources = sources or {name: name for name in self.agent}
        targets = {name: source for name, source in sources.items() if isinstance(source, str)}
        values: dict[str, dict[str, Any]] = {name: {} for name in sources}
        for option in _OPTIONS:
            for name, text in self._assign_values(option.name, list(sources), targets).items():
                values[name][option.name] = _parse_value(option.name, text)
        return [_create_config(name, sources[name], robot, values[name]) for name in sources]

    def _assign_values(
        self, option: str, names: list[str], targets: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the unparsed value of `option` for each agent in `names` that is given one."""
        flag, spellings = _format_flag(option), {name.lower(): name for name in names}
        accepting = [name for name in targets if option in get_option_names(targets[name])]
        assigned: dict[str, str] = {}
        shared = []
        for entry in getattr(self, option):
            prefix, equals, value = entry.partition("=")
            if equals and (name := prefix if prefix in names else spellings.get(prefix.lower())):
                require(name in accepting, f"{name} takes no {flag}. Drop {entry}.")
                require(name not in assigned, f"{flag} names {name} twice. Keep one.")
                assigned[name] = value
            else:
                shared.append(entry)  # a path may also contain "="
        require(
            len(shared) < 2,
            f"{flag} has {len(shared)} values that name none of the agents ({' '.join(names)}). "
            "Write each as AGENT=VALUE.",
        )
        for value in shared:
            rest = [name for name in accepting if name not in assigned]
            require(rest, f"None of these agents needs {flag} {value}. Drop it, or change --agent.")
            require(  # one checkpoint cannot suit two different agents
                option != "checkpoint" or len({strip_label(targets[n]).lower() for n in rest}) == 1,
                f"{flag} {value} could be for {' or '.join(rest)}. "
                f"Say which, as in {flag} {rest[0]}={value}",
            )
            assigned.update(dict.fromkeys(rest, value))
        return assigned


def _create_config(name: str, source: object, robot: Robot, options: dict[str, Any]) -> AgentConfig:
    if not isinstance(source, str):
        return LiveAgentConfig(name, robot, source=source)
    config = AgentConfig(name, robot, **options)
    if source != name:
        config = AliasedAgentConfig(name, robot, alias_of=source, **options)
    check_constraints(config.select_options())
    return config


def _format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _parse_value(option: str, text: str) -> Any:
    flag, value_type = _format_flag(option), get_args(get_type_hints(AgentConfig)[option])[0]
    require(text, f"{flag} has an empty value. Give one, or drop the flag.")
    try:
        return value_type(text)
    except ValueError:
        expected = "a whole number" if value_type is int else "a number"
        raise UserError(
            f"{flag} is '{text}'. Give {expected}, or AGENT=NUMBER with a name from --agent."
        ) from None
