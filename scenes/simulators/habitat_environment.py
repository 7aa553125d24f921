"""Find the Python environment that holds habitat-sim."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from scenes.common.errors import require
from scenes.interpreters import find_python

PYTHON_VARIABLE = "NAVWAM_HABITAT_PYTHON"
ENVIRONMENT_NAME = "navwam-habitat"  # as in environment.yml
INSTALL_ADVICE = (
    "Run 'conda env create -f environment.yml' in the project's directory, or name an environment "
    "that has habitat-sim with --habitat-python."
)


def find_habitat_python() -> str | None:
    """Return the interpreter that the user named, else that of environment.yml, else None."""
    if location := os.environ.get(PYTHON_VARIABLE):
        python = find_python(location)
        require(
            python,
            f"--habitat-python or ${PYTHON_VARIABLE} is '{location}', which is neither an "
            "interpreter nor an environment's directory. In that environment, 'which python' "
            "prints the path.",
        )
        return python
    prefixes = (prefix for prefix in _list_conda_prefixes() if prefix.name == ENVIRONMENT_NAME)
    return next(filter(None, map(find_python, prefixes)), None)


def select_habitat_python(location: str | None) -> None:
    """Make `location`, if it is given, the interpreter of this process and of its workers."""
    if location:
        os.environ[PYTHON_VARIABLE] = location
    if os.environ.get(PYTHON_VARIABLE):
        os.environ[PYTHON_VARIABLE] = str(find_habitat_python())


def _list_conda_prefixes() -> Iterator[Path]:
    """Yield the environments that conda, mamba and micromamba register in one shared file. Their
    variables are read too, since a container or batch job may have another home directory.
    """
    with contextlib.suppress(OSError):
        registry = Path("~/.conda/environments.txt").expanduser()
        yield from map(Path, os.fsdecode(registry.read_bytes()).splitlines())
    if root := os.environ.get("MAMBA_ROOT_PREFIX"):
        yield Path(root, "envs", ENVIRONMENT_NAME)
    if conda := os.environ.get("CONDA_EXE"):
        yield Path(conda).parent.parent / "envs" / ENVIRONMENT_NAME
