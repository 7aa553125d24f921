"""Resolve `--scenes` and `--split` to a list of scenes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from scenes.cache import hash_file, hash_values
from scenes.common.errors import UserError, require
from scenes.files.dataset_config import DATASET_SUFFIX, read_stage_attributes
from scenes.files.discovery import find_scene_files
from scenes.files.hm3d import find_stored_navmesh, get_scene_name, list_hm3d_files
from scenes.files.placement import NO_OVERRIDES, PlacementOverrides
from scenes.files.scene_file import hash_scene_content
from scenes.houses import benchmark_files
from scenes.houses.house import GENERATOR_VERSION, SPLITS, format_house_name, get_house_file
from scenes.houses.realistic.house import RealisticHouse, list_realistic_houses
from scenes.houses.realistic.specification import is_house_specification
from scenes.landmarks import get_landmarks_path
from scenes.robot.profiles import Robot
from scenes.scene import Scene


@dataclass(frozen=True)
class SceneRef:
    """A picklable reference to a scene, which need not have been generated yet."""

    name: str
    source: Path | tuple[str, int] | RealisticHouse  # a tuple is a house's split and index
    overrides: PlacementOverrides = NO_OVERRIDES

    def get_path(self) -> Path:
        if isinstance(self.source, RealisticHouse):
            return self.source.get_file()
        return self.source if isinstance(self.source, Path) else get_house_file(*self.source)

    def load(self, robot: Robot) -> Scene:
        return Scene(self.get_path(), robot, self.overrides)

    def get_fingerprint(self) -> str:
        if isinstance(self.source, RealisticHouse):
            return self.source.fingerprint
        if not isinstance(self.source, Path):
            return get_house_fingerprint(self.name)
        try:
            return hash_scene_content(self.source, self.overrides.config)
        except UserError, OSError:  # the worker that opens the scene reports the error
            return hash_values(self.name, "unreadable")

    def hash_settings(self) -> str:
        """Return a hash of all inputs, other than the scene file, that affect its episodes."""
        if not isinstance(self.source, Path):
            return ""
        try:
            attributes = read_stage_attributes(self.source, self.overrides.config)
        except UserError:
            return ""
        files = [find_stored_navmesh(self.source, attributes), get_landmarks_path(self.source)]
        file_hashes = [hash_file(file) for file in files if file and file.is_file()]
        attributes = {**attributes, "nav_asset": None}
        return hash_values(file_hashes, attributes, self.overrides.up, self.overrides.scale)

    def to_json(self) -> dict[str, Any]:
        source: object = str(self.source) if isinstance(self.source, Path) else self.source
        if isinstance(self.source, RealisticHouse):
            source = asdict(self.source)
        config = self.overrides.config and str(self.overrides.config)
        return {"source": source, **asdict(self.overrides), "config": config}

    @classmethod
    def from_json(cls, name: str, fields: dict[str, Any]) -> SceneRef:
        source, config = fields["source"], fields["config"]
        overrides = PlacementOverrides(fields["up"], fields["scale"], config and Path(config))
        if isinstance(source, dict):
            return cls(name, RealisticHouse.from_json(source), overrides)
        return cls(name, Path(source) if isinstance(source, str) else tuple(source), overrides)


def get_house_fingerprint(name: str) -> str:
    return hash_values(name, GENERATOR_VERSION)


def is_house_name(name: str) -> bool:
    """Return whether `name` is a generated house's. Copies of its file keep the name."""
    return bool(re.fullmatch(rf"house-({'|'.join(SPLITS)})-\d{{5,}}", name))


def list_scenes(
    scenes: str | os.PathLike[str],
    split: str,
    house_count: int,
    hm3d_root: str | os.PathLike[str] | None = None,
    overrides: PlacementOverrides = NO_OVERRIDES,
) -> list[SceneRef]:
    """Resolve `scenes`: "houses", "hm3d", a scene file, a directory, a scene dataset config, or
    the YAML specification of realistic houses."""
    if (name := str(scenes).lower()) == benchmark_files.NAME:
        require(split == benchmark_files.SPLIT, f"{name} is for scoring only. Use --scenes houses.")
        name, house_count = "houses", min(house_count, benchmark_files.HOUSE_COUNT)
    if name == "houses" or is_house_specification(scenes):
        require(split in SPLITS, f"Houses have no split '{split}'. Use {', '.join(SPLITS)}.")
        require(overrides == NO_OVERRIDES, "--up, --scale and --scene-config need a --scenes path.")
        if name == "houses":
            return [SceneRef(format_house_name(split, i), (split, i)) for i in range(house_count)]
        houses = list_realistic_houses(Path(scenes).expanduser(), split, house_count)
        return [SceneRef(house.name, house) for house in houses]
    if name == "hm3d":
        return create_scene_refs(list_hm3d_files(hm3d_root, split), overrides)
    path = Path(scenes).expanduser()
    if path.name.endswith(DATASET_SUFFIX):
        overrides = replace(overrides, config=path.absolute())
    files = find_scene_files(path)
    require(
        files,
        f"No scene at {path}. Give --scenes houses, hm3d, a .glb, .gltf, .obj, .ply or "
        ".scene_instance.json file, a directory, a scene dataset config or a house specification.",
    )
    return create_scene_refs(files, overrides)


def find_realistic_house(specification: str | os.PathLike[str], name: str) -> list[SceneRef]:
    """Return the house `name` of `specification`, or nothing if no realistic house has it."""
    if not (match := re.fullmatch(rf"realistic-({'|'.join(SPLITS)})-(\d+)", name)):
        return []
    return list_scenes(specification, match[1], int(match[2]) + 1)[-1:]


def create_scene_refs(files: Sequence[Path], overrides: PlacementOverrides) -> list[SceneRef]:
    """Return references named by file stem, or by relative path where two stems are equal."""
    names = list(map(get_scene_name, files))
    name_counts, root = Counter(names), os.path.commonpath([file.parent for file in files])
    scene_refs = []
    for name, file in zip(names, files):
        unique_name = name if name_counts[name] == 1 else file.relative_to(root).as_posix()
        scene_refs.append(SceneRef(unique_name, file.absolute(), overrides))
    return scene_refs
