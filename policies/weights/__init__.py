"""The shipped checkpoints, and checkpoint path resolution."""

from pathlib import Path

from scenes.common.errors import require

MODEL_FILE = "model.safetensors"
SCOUT_MODEL = "navwam-nano-scout"
# The shipped checkpoint that each agent loads without --checkpoint.
DEFAULTS = {
    "navwam": "navwam-mini",
    "direct": "direct-mini",
    "scout": SCOUT_MODEL,
    "nwm_cem": "nwm-mini",
}


def select_checkpoint(agent_name: str, checkpoint: str | None) -> str:
    """Return `checkpoint`, or the default of `agent_name` if it is None."""
    require(
        checkpoint or agent_name in DEFAULTS,
        f"{agent_name} has no shipped weights. Train them with python -m harness.train "
        f"--model {agent_name}, and give the output directory as --checkpoint.",
    )
    return checkpoint or DEFAULTS[agent_name]


def find_checkpoint(checkpoint: str | Path) -> Path:
    """Return the file for `checkpoint`: a shipped model's name, a file or a training directory."""
    path = Path(checkpoint).expanduser()
    shipped = {file.stem: file for file in Path(__file__).parent.glob("*.safetensors")}
    path = shipped.get(str(checkpoint), path / MODEL_FILE if path.is_dir() else path)
    require(
        path.is_file(),
        f"There is no checkpoint at {path}. Give a .safetensors file, a harness.train output "
        f"directory, or one of: {', '.join(shipped)}.",
    )
    return path
