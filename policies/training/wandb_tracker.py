"""Start accelerate's Weights & Biases tracker for a training directory."""

import importlib.util
import uuid
from pathlib import Path
from typing import Any

from accelerate.tracking import WandBTracker

from scenes.common.atomic_io import write_atomically
from scenes.common.errors import UserError, require

_RUN_ID_FILE = "wandb_run_id.txt"


def require_wandb() -> None:
    require(
        importlib.util.find_spec("wandb"),
        "--wandb needs the wandb package. In the project directory, run: pip install '.[wandb]'",
    )


def start_wandb_tracker(project: str, directory: Path, settings: dict[str, Any]) -> WandBTracker:
    """Return the started tracker. `project` is PROJECT or ENTITY/PROJECT.

    The run's id is stored in `directory`, so resumed training continues the same run.
    """
    import wandb

    id_path = directory / _RUN_ID_FILE
    if not id_path.exists():
        with write_atomically(id_path) as temporary_path:
            temporary_path.write_text(uuid.uuid4().hex)
    entity, _, project_name = project.rpartition("/")
    run = {"id": id_path.read_text().strip(), "name": directory.resolve().name, "resume": "allow"}
    tracker = WandBTracker(
        project_name, entity=entity or None, dir=directory, config=settings, **run
    )
    try:
        tracker.start()
    except (wandb.Error, ValueError) as error:
        raise UserError(
            f"Weights & Biases did not start a run in '{project}' ({error}). Check --wandb, and "
            "run `wandb login`, or set WANDB_MODE=offline and upload later with `wandb sync`."
        ) from error
    return tracker
