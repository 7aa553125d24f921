"""Compare a run's scenes with its agents' training scenes."""

from collections.abc import Mapping

from agents.core.protocol import AgentSpec
from harness.jobs.errors import SceneError, attribute_errors_to_scene
from harness.jobs.pool import JobStage, WorkerPool
from harness.task.episode_plan import EpisodePlan
from harness.task.provenance import compute_export_fingerprint, find_provenance
from scenes.catalog import SceneRef, is_house_name
from scenes.robot.profiles import Robot

_MAX_SERIAL_SCENES = 20


def find_training_scenes(
    pool: WorkerPool, plan: EpisodePlan, specs: Mapping[str, AgentSpec]
) -> dict[str, list[str]]:
    """Return by agent name the scenes of `plan` that it was trained on, or on a copy of."""
    fingerprints = {scene: set(find_provenance(scene).fingerprints) for scene in plan.scenes}
    trained = [spec for spec in specs.values() if spec.training_scenes]
    # An agent may have been trained on an export. Exporting a scene file can be slow, and the
    # result cannot match an agent that was trained only on generated houses.
    has_seen_files = any(spec.training_domains != ("houses",) for spec in trained)
    scenes = [s for s in plan.scenes if trained and (has_seen_files or is_house_name(s.name))]
    units = [(scene, plan.robot) for scene in scenes]
    if len(units) > _MAX_SERIAL_SCENES:  # fills the cache on every worker; `map` uses only one
        pool.run_stage(JobStage("Scenes", _fingerprint_export, units, is_complete=lambda _: False))
    for scene, fingerprint in zip(scenes, pool.map(_fingerprint_export, units)):
        fingerprints[scene].update(filter(None, [fingerprint]))
    return {
        name: [scene.name for scene, known in fingerprints.items() if known & spec.training_scenes]
        for name, spec in specs.items()
    }


def _fingerprint_export(unit: tuple[SceneRef, Robot]) -> str | None:
    """Return None for an unreadable scene. The units that open it report the error."""
    scene, robot = unit
    try:
        with attribute_errors_to_scene(scene.name):
            return compute_export_fingerprint(scene, robot)
    except SceneError:
        return None


def get_standing(spec: AgentSpec, domains: set[str], has_seen_scenes: bool) -> str:
    """Return the standing of `spec` that holds in all `domains`, else "unknown"."""
    if has_seen_scenes:
        return "in-domain"
    standings = set(map(spec.get_standing, domains))
    return standings.pop() if len(standings) == 1 else "unknown"
