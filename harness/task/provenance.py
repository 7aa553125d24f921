"""Where a scene came from, so that a copy of a training scene is recognised as one.

Checkpoints identify a generated house by its name and a scene file by its content. An export turns
the first into a file, and may convert the second, so one scene can have several fingerprints.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agents.core.protocol import OTHER_DOMAIN
from harness.task.episode_file import FORMAT_VERSION
from scenes.catalog import SceneRef, get_house_fingerprint, is_house_name
from scenes.common.atomic_io import read_json
from scenes.common.errors import UserError
from scenes.files.hm3d import get_scene_name
from scenes.files.placement import find_placement
from scenes.files.scene_file import hash_scene_content, is_habitat_compatible
from scenes.robot.profiles import Robot

EXPORT_RECORD_FILE = "export.json"


@dataclass(frozen=True)
class SceneProvenance:
    fingerprints: frozenset[str]  # of the scene, and of every scene that it was exported from
    domains: frozenset[str]  # more than one if its domain is uncertain

    def to_json(self) -> dict[str, list[str]]:
        return {"fingerprints": sorted(self.fingerprints), "domains": sorted(self.domains)}


def get_exported_path(name: str) -> str:
    """Return the path of scene `name`, relative to an export's directory."""
    return re.sub(r"\.glb$", "", name, flags=re.IGNORECASE) + ".glb"


def find_provenance(scene: SceneRef) -> SceneProvenance:
    fingerprints = frozenset([scene.get_fingerprint()])
    if not isinstance(scene.source, Path):
        return SceneProvenance(fingerprints, frozenset(["houses"]))
    if exported := _find_export_provenance(scene.source):
        fingerprints |= exported.fingerprints
    if is_house_name(name := get_scene_name(scene.source)):
        return SceneProvenance(fingerprints | {get_house_fingerprint(name)}, frozenset(["houses"]))
    if exported:
        return SceneProvenance(fingerprints, exported.domains)
    directories = [part.lower() for part in scene.source.parent.parts]
    is_numbered = re.fullmatch(rf"\d{{5}}-{re.escape(name.lower())}", directories[-1])
    domain = "hm3d" if is_numbered or "hm3d" in directories else OTHER_DOMAIN
    return SceneProvenance(fingerprints, frozenset([domain]))


def find_domains(scenes: Iterable[SceneRef]) -> set[str]:
    return {domain for scene in scenes for domain in find_provenance(scene).domains}


def get_domain(scenes: Iterable[SceneRef]) -> str:
    """Return `houses` or `hm3d` if all `scenes` have that domain, and otherwise `other`."""
    domains = find_domains(scenes)
    return domains.pop() if len(domains) == 1 else OTHER_DOMAIN


def compute_export_fingerprint(scene: SceneRef, robot: Robot) -> str:
    """Return the fingerprint of an export of `scene`. This may generate or convert the scene."""
    path = scene.get_path()
    placement = find_placement(path, scene.overrides)
    is_copied = placement.is_habitat_default and is_habitat_compatible(path)
    return hash_scene_content(path if is_copied else scene.load(robot).habitat_path)


def _find_export_provenance(path: Path) -> SceneProvenance | None:
    for directory in path.parents:
        if (record_path := directory / EXPORT_RECORD_FILE).is_file():
            scenes = _read_export_record(record_path, record_path.stat().st_mtime_ns)
            if provenance := scenes.get(path.relative_to(directory).as_posix()):
                return provenance
    return None


@functools.lru_cache(maxsize=16)
def _read_export_record(path: Path, _modified_ns: int) -> dict[str, SceneProvenance]:
    """Return the provenance by relative path, or {} if `path` is another program's file."""
    try:
        record: dict[str, Any] = read_json(path, FORMAT_VERSION)
        scenes = {}
        for name, fingerprint in record["settings"]["scenes"].items():
            # Release 0.4.0 and earlier recorded only the fingerprint.
            fields = record.get("provenance", {}).get(name, {})
            scenes[get_exported_path(name)] = SceneProvenance(
                frozenset(fields.get("fingerprints", [fingerprint])),
                frozenset(fields.get("domains", ["hm3d", OTHER_DOMAIN])),
            )
    except UserError, OSError, KeyError, TypeError, AttributeError:
        return {}
    return scenes
