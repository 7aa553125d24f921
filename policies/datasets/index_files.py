"""Files that select from a dataset: lists of trajectory names, and NWM's index pickles."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from policies.datasets.pickles import read_pickle
from scenes.common.errors import UserError, require

_MAX_FILE_BYTES = 256 << 20


class IndexRow(NamedTuple):
    trajectory: str
    frame: int
    min_goal_offset: int  # in frames from `frame`
    max_goal_offset: int


def read_index(path: Path) -> list[IndexRow]:
    """Return the rows of an index such as navigation_eval.pkl, or of a (rows, goals) cache."""
    rows = read_pickle(path)
    if isinstance(rows, list) and len(rows) == 2 and _is_list_of_rows(rows[0]):
        rows = rows[0]
    require(
        _is_list_of_rows(rows),
        f"{path} is not an NWM index, which lists (trajectory, frame, min goal offset, max "
        "goal offset). Give a file such as data_splits/recon/test/navigation_eval.pkl.",
    )
    return [IndexRow(_validate_name(name, path), *numbers) for name, *numbers in rows]


def read_names(path: Path) -> list[str]:
    """Return the names in `path`, one a line. SiT's `place*scene*frame` lines name a scene."""
    if path.suffix.lower() == ".pkl":
        return list(dict.fromkeys(row.trajectory for row in read_index(path)))
    require(path.is_file(), f"There is no file {path}. Give a list of names, one a line.")
    require(path.stat().st_size <= _MAX_FILE_BYTES, f"{path} is over 256 MB: not a list of names.")
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    names = ["/".join(line.split("*")[:2]) for line in lines if line and line[0] != "#"]
    require(names, f"{path} names no trajectory. Give one name a line.")
    return list(dict.fromkeys(_validate_name(name, path) for name in names))


def _is_list_of_rows(rows: object) -> bool:
    if not (isinstance(rows, list) and rows):
        return False
    return all(isinstance(row, list) and [*map(type, row)] == [str, int, int, int] for row in rows)


def _validate_name(name: str, path: Path) -> str:
    relative = PurePosixPath(name.replace("\\", "/"))
    is_inside = relative.parts and not relative.is_absolute() and ".." not in relative.parts
    require(
        is_inside and name.isprintable(),
        f"{path} names {name!r}. Give names of directories inside the dataset, in UTF-8.",
    )
    return relative.as_posix()
