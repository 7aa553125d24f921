"""Repeat a run of live agents in the same output directory, and keep the earlier results."""

import itertools
import logging
from pathlib import Path
from typing import Any

from agents.live import FINGERPRINT_PREFIX
from harness.evaluation.replay_video import GOAL_CAMERAS_FILE
from harness.jobs.output_directory import claim_output_directory, describe_changed_settings
from harness.jobs.placements import PLACEMENTS_DIRECTORY
from harness.jobs.renderers import RENDERERS_DIRECTORY
from reports import run_format
from scenes.common.atomic_io import read_json, write_json

ARCHIVE_DIRECTORY = ".superseded"
_DATA_NAMES = (
    *(run_format.TRACES, run_format.CONTROLS, run_format.STRESS, run_format.FLOORS_DIRECTORY),
    *(RENDERERS_DIRECTORY, PLACEMENTS_DIRECTORY, GOAL_CAMERAS_FILE),
)


def archive_superseded_run(directory: Path, record: dict[str, Any]) -> None:
    """Archive the run in `directory`, if it differs from `record` only in its live objects."""
    from reports.page import REPORT_FILES  # imports matplotlib, which no worker needs

    path = directory / run_format.METADATA_FILE
    if not path.exists():
        return
    stored = read_json(path, record["format_version"])
    stored_settings = stored.get("settings", {})
    settings = map(_mask_live_fingerprints, (stored_settings, record["settings"]))
    if not describe_changed_settings(stored_settings, record["settings"]):
        return
    if describe_changed_settings(*settings):
        return  # the job runner reports the difference
    with claim_output_directory(path, stored):
        candidates = (directory / ARCHIVE_DIRECTORY / str(n) for n in itertools.count(1))
        archive = next(itertools.filterfalse(Path.exists, candidates))
        archive.mkdir(parents=True)
        write_json(archive / path.name, stored)
        for file in filter(Path.exists, map(directory.joinpath, (*_DATA_NAMES, *REPORT_FILES))):
            file.rename(archive / file.name)
        write_json(path, record)
    logging.getLogger("harness").warning("The earlier run in %s is now in %s.", directory, archive)


def _mask_live_fingerprints(settings: dict[str, Any]) -> dict[str, Any]:
    agents = [
        [name, None if fingerprint.startswith(FINGERPRINT_PREFIX) else fingerprint]
        for name, fingerprint in settings.get("agents", ())
    ]
    return {**settings, "agents": agents}
