"""Resolve `--robot`: a profile name or a YAML file."""

import dataclasses
import os
from pathlib import Path

from scenes.common.errors import UserError, require
from scenes.common.yaml_file import parse_fields, read_yaml_node
from scenes.robot.profiles import PROFILES, Robot

_MAX_FILE_BYTES = 100_000


def load_robot(robot: str | os.PathLike[str] | Robot) -> Robot:
    """Return the profile for `robot`. Fields that a file omits default to the Diablo's."""
    if isinstance(robot, Robot):
        return robot
    if str(robot).lower() in PROFILES:
        return PROFILES[str(robot).lower()]
    path = Path(robot).expanduser()
    require(path.is_file(), f"Unknown robot '{robot}'. Use {', '.join(PROFILES)} or a YAML file.")
    known_names = [field.name for field in dataclasses.fields(Robot)]
    root, fields = read_yaml_node(path, _MAX_FILE_BYTES), {}
    for name, (text, location) in parse_fields(root, path, known_names, "radius_m: 0.2").items():
        try:
            fields[name] = {"name": str, "image_px": int}.get(name, float)(text)
        except ValueError:
            raise UserError(
                f"{location}: {name} is '{text}'. Give a plain number, such as "
                f"{getattr(Robot, name)}, with no unit."
            ) from None
    return Robot(**{"name": path.stem, **fields})
