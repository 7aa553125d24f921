"""Write the inspection of a scene: its facts as text, and its picture."""

from pathlib import Path

import numpy as np

from harness.diagnostics.scene_inspection.picture import draw_picture
from harness.diagnostics.scene_inspection.survey import EPISODES_PER_TIER, SceneSurvey, survey_scene
from harness.jobs.memory import WORKER_MEMORY_BYTES
from harness.jobs.placements import describe_camera_height, describe_placement
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import require
from scenes.files.hm3d import get_scene_name
from scenes.files.placement import PlacementOverrides
from scenes.memory import estimate_scene_bytes
from scenes.navmesh.navmesh import Navmesh
from scenes.robot.profiles import Robot
from scenes.simulators.view_probe import ViewQuality

_LISTED_ISLAND_COUNT = 5


def write_inspection(
    path: Path, robot: Robot, overrides: PlacementOverrides, output_path: Path | None
) -> tuple[str, list[str]]:
    """Write the picture. Return the facts, and the problems that would stop a run."""
    output_path = output_path or Path("runs", "inspect")
    if output_path.is_dir() or not output_path.suffix:
        output_path /= f"{get_scene_name(path)}.png"
    require(output_path.suffix.lower() == ".png", f"--out is {output_path}. Give a .png path.")
    survey = survey_scene(path.expanduser(), robot, overrides)
    facts, scene_bytes = (
        list_facts(survey),
        estimate_scene_bytes(survey.scene.path, overrides.config),
    )
    facts["Memory"] = (
        f"about {scene_bytes / 1e6:,.0f} MB for the scene. A worker is budgeted "
        f"{(scene_bytes + WORKER_MEMORY_BYTES) / 1e9:.1f} GB"
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_path) as temporary_path:
        draw_picture(survey, facts).savefig(temporary_path, format="png")
    facts["Picture"] = str(output_path)
    return "\n".join(f"{name:11}{text}" for name, text in facts.items()), survey.problems


def list_facts(survey: SceneSurvey) -> dict[str, str]:
    """Return one phrase per fact, by name."""
    scene, (width_m, height_m, depth_m) = survey.scene, np.ptp(survey.bounds_m, axis=0)
    placement = describe_placement(scene.placement.to_json())
    if survey.is_guessed:
        placement = f"UNDETERMINED. Shown as if with {placement}"
    facts = {
        "Scene": str(scene.path),
        "Placement": placement,
        "Size": f"{width_m:,.1f} by {depth_m:,.1f} m, and {height_m:,.1f} m high. "
        f"Triangles: {len(scene.mesh.triangles):,}. Textures: {len(scene.mesh.textures):,}",
        "Navmesh": "none",
    }
    if survey.navmesh:
        facts |= _list_navmesh_facts(survey, survey.navmesh)
    if qualities := survey.random_qualities:
        facts["Camera"] = describe_camera_height([scene.camera_height_m], scene.robot)
        shares = [
            f"{qualities.count(quality) / len(qualities):.0%} {quality.name.lower()}"
            for quality in reversed(ViewQuality)
        ]
        facts["Views"] = f"{', '.join(shares)}, of {len(qualities)} at random poses"
    counts = [f"{tier} {len(e)}/{EPISODES_PER_TIER}" for tier, e in survey.episodes.items() if e]
    facts["Tiers"] = f"{', '.join(counts)} episodes found" if counts else "none fits"
    if counts and (missing := [tier for tier, episodes in survey.episodes.items() if not episodes]):
        facts["Tiers"] += f". None for {', '.join(missing)}"
    return facts


def _list_navmesh_facts(survey: SceneSurvey, navmesh: Navmesh) -> dict[str, str]:
    scene, islands = survey.scene, navmesh.polygons.islands
    areas_m2 = np.bincount(islands[scene.floor_mask], navmesh.areas_m2[scene.floor_mask])
    floors_m2 = np.sort(areas_m2[areas_m2 > 0])[::-1]
    listed = [f"{area_m2:,.1f}" for area_m2 in floors_m2[:_LISTED_ISLAND_COUNT]]
    listed += ["..."] * (len(floors_m2) > _LISTED_ISLAND_COUNT)
    is_other = (islands >= 0) & ~scene.floor_mask
    origin = "stored" if scene.navmesh_path == scene.placement.navmesh else "built"
    return {
        "Navmesh": f"{origin}, for the {scene.robot.name} robot, with {floors_m2.sum():,.1f} "
        "square metres of floor",
        "Islands": f"{len(floors_m2)} of floor ({', '.join(listed) or 0} square metres), and "
        f"{len(set(islands[is_other]))} unused: roofs, furniture or fragments",
    }
