"""Load `--agent navwam`, `direct` and `scout`, and reject a checkpoint of another method."""

from dataclasses import replace

from agents.mini import MiniAgent
from agents.names import check_policy_name
from agents.navwam import NavwamAgent
from agents.options import NavwamOptions, SamplerOptions
from agents.scout import ScoutAgent
from policies.navwam.checkpoint import read_config
from policies.weights import find_checkpoint, select_checkpoint
from scenes.common.errors import require
from scenes.robot.profiles import PROFILES, Robot

_AGENT_CLASSES = {"mini": MiniAgent, "scout": ScoutAgent}


def load_policy_agent(name: str, options: SamplerOptions, robot: Robot) -> NavwamAgent:
    """Return the agent for `--agent name`. Raise UserError if its checkpoint is another agent's."""
    checkpoint = select_checkpoint(name, options.checkpoint)
    config = read_config(find_checkpoint(checkpoint))
    check_policy_name(name, checkpoint, config.name, is_scout=config.backbone == "scout")
    require(
        name != "direct" or config.targets == ("action",),
        f"{checkpoint} is {config.name}, which has foresight. Use --agent navwam.",
    )
    return load_checkpoint_agent(checkpoint, NavwamOptions(**options.to_dict()), robot)


def load_checkpoint_agent(
    checkpoint: str, options: NavwamOptions | None = None, robot: Robot = PROFILES["diablo"]
) -> NavwamAgent:
    """Return an instance of the agent class that the backbone of `checkpoint` needs."""
    options = replace(options or NavwamOptions(), checkpoint=checkpoint)
    agent_class = _AGENT_CLASSES.get(read_config(find_checkpoint(checkpoint)).backbone)
    return agent_class(options, robot) if agent_class else NavwamAgent(options)
