"""Keep an agent's name consistent with the model that it runs."""

from scenes.common.errors import require

POLICY_AGENTS = ("navwam", "direct", "scout")  # these load a NavWAM checkpoint or a bundle


def check_policy_name(name: str, checkpoint: str, model_name: str, *, is_scout: bool) -> None:
    """Raise UserError unless `name` is scout exactly when `checkpoint` holds a scout."""
    require(
        name == "scout" or not is_scout,
        f"{checkpoint} holds {model_name}, a modular baseline with a hand-written map and planner, "
        f"whose results cannot be recorded as {name}. Use --agent scout.",
    )
    require(
        name != "scout" or is_scout,
        f"{checkpoint} holds {model_name}, which has no spatial memory. Use --agent navwam.",
    )


def format_agent_label(name: str, model_name: str) -> str:
    """Return `name (model_name)`, or `name` alone if the two are equal."""
    return name if name.lower() == model_name.lower() else f"{name} ({model_name})"
