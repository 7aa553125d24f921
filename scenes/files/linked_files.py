"""Find the material libraries and textures that OBJ and PLY files name."""

import os
from pathlib import Path, PureWindowsPath

from scenes.common.errors import UserError
from scenes.files.images import check_image_header
from scenes.files.limits import check_file_size

_TEXTURE_DIRECTORIES = ("textures", "texture", "images", "maps")


def find_linked_file(name: str, *directories: Path) -> Path | None:
    """Return the file `name` under one of `directories`, or None.

    Exporters write Windows separators, another letter case, and absolute paths of their own
    machine. So ever shorter tails of `name` are tried, and none leaves the directories.
    """
    path = PureWindowsPath(name.strip().strip('"'))
    parts = [part for part in path.parts[bool(path.anchor) :] if part != ".."]
    tails = [parts[start:] for start in range(len(parts))]
    tails += [[directory, *parts[-1:]] for directory in _TEXTURE_DIRECTORIES]
    candidates = (_match_case(directory, tail) for tail in tails for directory in directories)
    return next(filter(os.path.isfile, candidates), None)


def read_linked_image(owner: Path, name: str, *directories: Path) -> bytes:
    """Return the texture `name`, which the file `owner` references."""
    if not (path := find_linked_file(name, *directories)):
        raise UserError(f"{owner} needs the texture {name}. Copy it into {owner.parent}.")
    check_file_size(path)
    try:
        return check_image_header(path.read_bytes(), owner)
    except ValueError as error:
        raise UserError(f"{owner} needs {path}, but {error}. Save it as PNG or JPEG.") from error


def _match_case(path: Path, parts: list[str]) -> Path:
    for part in parts:
        if os.path.isdir(path) and not os.path.exists(path / part):
            part = next((n for n in sorted(os.listdir(path)) if n.lower() == part.lower()), part)
        path /= part
    return path
