"""The rules that decide how an episode ends."""

from dataclasses import dataclass, replace

from scenes.common.errors import require


@dataclass(frozen=True)
class TaskProtocol:
    name: str
    agent_stops: bool  # otherwise the environment declares success, and ignores the agent's stop
    contact_fails: bool
    radius_m: float = 1.0
    sliding: bool = False


PROTOCOLS = {
    "paper": TaskProtocol("paper", agent_stops=False, contact_fails=True),
    "habitat": TaskProtocol("habitat", agent_stops=True, contact_fails=False),
}


@dataclass(frozen=True)
class TaskRules:
    """The success radius and sliding that a set of episodes has under the habitat protocol."""

    radius_m: float = 1.0
    sliding: bool = False


DEFAULT_RULES = TaskRules()
# habitat-lab's configurations. ImageNav uses PointNav's files, with the same two settings.
POINT_NAV_RULES = TaskRules(0.2, sliding=True)
INSTANCE_IMAGE_NAV_RULES = TaskRules(0.1, sliding=False)


def make_protocol(
    name: str,
    radius_m: float | None = None,
    sliding: bool | None = None,
    task_rules: TaskRules = DEFAULT_RULES,
) -> TaskProtocol:
    """Return protocol `name`. For `habitat`, `task_rules` supplies arguments that are None."""
    require(name in PROTOCOLS, f"Unknown protocol '{name}'. Use {' or '.join(PROTOCOLS)}.")
    defaults = task_rules if name == "habitat" else DEFAULT_RULES
    radius_m = defaults.radius_m if radius_m is None else radius_m
    sliding = defaults.sliding if sliding is None else sliding
    require(0 < radius_m < 2, f"The success radius is {radius_m} m. Use more than 0 and under 2.")
    require(
        not (sliding and PROTOCOLS[name].contact_fails),
        f"Contact ends an episode under the {name} protocol, so nothing can slide. "
        "Drop --sliding or use --protocol habitat.",
    )
    return replace(PROTOCOLS[name], radius_m=radius_m, sliding=sliding)
