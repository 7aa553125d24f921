"""Find bags, and the storage files of each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import yaml

from scenes.common.errors import require

_METADATA_FILE = "metadata.yaml"
_ROS1_SUFFIX = re.compile(r"\.bag(\.active)?$", re.IGNORECASE)
_ROS2_SUFFIX = re.compile(r"\.(mcap|db3)(\.zstd?)?$", re.IGNORECASE)


def find_bags(paths: Sequence[Path]) -> list[Path]:
    """Return the bags in `paths`, each of which is a bag or a directory to search recursively."""
    bags = []
    for path in paths:
        require(path.exists(), f"{path} does not exist. Give a bag, or a directory of bags.")
        if path.is_file() and path.name != _METADATA_FILE:
            bags.append(path)
            continue
        found = _search_directory(path.parent if path.is_file() else path)
        require(found, f"{path} holds no bag: no .bag, .mcap or .db3 file.")
        bags += found
    return list({bag.resolve(): bag for bag in bags}.values())


def list_storage_files(bag: Path) -> list[Path]:
    """Return the files of `bag` in recording order, including listed files that are missing."""
    if not bag.is_dir():
        return [bag]
    files = {_remove_compression_suffix(file.name): file for file in _list_ros2_files(bag)}
    listed = [_remove_compression_suffix(name) for name in _read_listed_names(bag)]
    if files.keys() & listed:
        prefixes = {_get_split_key(name)[0] for name in listed}
        names = {*listed, *(name for name in files if _get_split_key(name)[0] in prefixes)}
    else:
        names = set(files)
    return [files.get(name, bag / name) for name in sorted(names, key=_get_split_key)]


def get_bag_name(bag: Path) -> str:
    """Return the name of `bag` without its suffixes."""
    if bag.is_dir():
        return bag.resolve().name
    return _ROS1_SUFFIX.sub("", _ROS2_SUFFIX.sub("", bag.name))


def _search_directory(root: Path) -> list[Path]:
    bags, ros2_files = [], defaultdict(list)
    for file in sorted(root.rglob("[!.]*")):
        # `rosbag reindex` and `rosbag compress` keep the original beside their output.
        is_backup = (
            ".orig." in file.name and file.with_name(file.name.replace(".orig", "")).exists()
        )
        if _ROS1_SUFFIX.search(file.name) and file.is_file() and not is_backup:
            bags.append(file)
        elif _ROS2_SUFFIX.search(file.name) and file.is_file():
            ros2_files[file.parent].append(file)
    for directory, files in ros2_files.items():
        # rosbag2 names its files DIRECTORY_0, DIRECTORY_1 and so on.
        is_split = {_get_split_key(file.name)[0] for file in files} == {directory.resolve().name}
        if is_split or _read_listed_names(directory):
            bags.append(directory)
        else:
            bags += {_remove_compression_suffix(file.name): file for file in files[::-1]}.values()
    return sorted(bags)


def _list_ros2_files(directory: Path) -> list[Path]:
    """Return the storage files. A decompressed copy sorts before its original."""
    return sorted(file for file in directory.glob("[!.]*") if _ROS2_SUFFIX.search(file.name))


def _read_listed_names(directory: Path) -> list[str]:
    """Return the file names in the metadata, or none if it is absent or corrupt."""
    try:
        metadata = yaml.safe_load((directory / _METADATA_FILE).read_bytes())
        paths = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        return [PureWindowsPath(path).name for path in paths]  # accepts both separators
    except OSError, yaml.YAMLError, KeyError, TypeError, ValueError:
        return []


def _remove_compression_suffix(name: str) -> str:
    return re.sub(r"\.zstd?$", "", name)


def _get_split_key(name: str) -> tuple[str, int, str]:
    """Return the prefix and the split index of the file `name`, and `name` to break ties."""
    stem = _ROS2_SUFFIX.sub("", name)
    prefix, _, index = stem.rpartition("_")
    return (prefix, int(index), name) if index.isdecimal() else (stem, 0, name)
