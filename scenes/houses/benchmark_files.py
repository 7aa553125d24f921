"""The `houses-v1` scenes, shipped as files so that generator changes cannot alter them."""

import functools
from pathlib import Path

from scenes.cache import hash_file, hash_values
from scenes.common.errors import require

NAME = "houses-v1"
SPLIT, HOUSE_COUNT = "val", 20
DIRECTORY = Path(__file__).with_name("v1")
HASH = "78690154afce87b1de62"  # different files require a new NAME

_SUFFIXES = (".glb", ".navmesh", ".jpg", ".json", ".gz")


def hash_directory(directory: Path) -> str:
    files = [p for p in directory.rglob("[!.]*") if p.suffix in _SUFFIXES]
    return hash_values({path.relative_to(directory).as_posix(): hash_file(path) for path in files})


@functools.cache
def get_verified_directory() -> Path:
    require(
        hash_directory(DIRECTORY) == HASH,
        f"The {NAME} files in {DIRECTORY} have changed. Restore them, or reinstall navwam-harness.",
    )
    return DIRECTORY
