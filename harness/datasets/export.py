"""Export a dataset to the GNM or LeRobot format."""

from pathlib import Path

from harness.jobs.output_directory import claim_output_directory
from harness.jobs.pool import get_default_worker_count
from harness.jobs.progress import show_progress
from policies.datasets import describe_unreadable, open_dataset
from policies.datasets.export_gnm import export_gnm
from policies.datasets.export_lerobot import export_lerobot
from scenes.common.atomic_io import read_json, write_json
from scenes.common.errors import require

_FORMAT_VERSION = 1
_EXPORTERS = {"gnm": export_gnm, "lerobot": export_lerobot}


def export_dataset(source: str, format_name: str, directory: Path | None, split: bool) -> str:
    """Export `source` to `directory`, split at perturbations if `split`, and return a summary."""
    dataset = open_dataset(source)
    settings: dict[str, object] = {"data": dataset.fingerprint, "format": format_name}
    name = f"{dataset.directory.resolve().name}-{format_name}-{dataset.fingerprint[:8]}"
    trajectories = dataset.stream([], images=False)
    if split := split and any(len(trajectory.find_segments()) > 1 for trajectory in trajectories):
        settings["split_at_pushes"] = True
    directory = directory or Path("data", name + "-split" * split)
    require(
        dataset.directory.resolve() not in directory.resolve().parents,
        f"--out {directory} is inside the dataset. Give a directory outside it.",
    )
    record = {"format_version": _FORMAT_VERSION, "complete": False, "settings": settings}
    with claim_output_directory(record_path := directory / "export.json", record):
        # A GNM export adds only what is missing, but a LeRobot export would overwrite every file.
        if format_name == "lerobot" and read_json(record_path, _FORMAT_VERSION)["complete"]:
            return f"{directory} is already complete. To export again, change --out."
        with show_progress("Trajectories", len(dataset)) as advance:
            thread_count = get_default_worker_count()
            unreadable = _EXPORTERS[format_name](dataset, directory, advance, thread_count, split)
        report = describe_unreadable(unreadable, len(dataset)) if unreadable else ""
        require(len(unreadable) < len(dataset), f"Nothing could be exported. {report}")
        write_json(record_path, {**record, "complete": True, "unreadable": dict(unreadable)})
    count, note = len(dataset) - len(unreadable), ", split at perturbations," * split
    return f"Exported {count:,} trajectories{note} to {directory}\n{report}".strip()
