"""Detect a dataset's format and open it."""

import hashlib
from pathlib import Path
from typing import Any

from policies.datasets import gnm, shards, sit
from policies.datasets.dataset import Dataset
from policies.datasets.index_files import read_names
from policies.datasets.metadata import read_metadata
from policies.datasets.simulated import SimulatedDataset
from scenes.common.errors import UserError, require

_SPLITS = ("train", "test")
_TEST_MODULUS = 24  # leaves about 3,544 of GO Stanford's 3,696 for training, as in the paper


def open_dataset(source: str | Path, names: list[str] | None = None, **metadata: Any) -> Dataset:
    """Return the dataset at `source`: DIR, DIR@train, DIR@test or DIR@LIST (a file of names).

    `names` selects trajectories instead, and `metadata` overrides the directory's dataset.yaml.
    """
    directory, selector = split_source(source)
    split = selector.lower() if selector.lower() in _SPLITS else None
    if selector and not split and names is None:
        names = read_names(Path(selector).expanduser())
    if (directory / shards.MANIFEST_FILE).is_file() and shards.list_shard_paths(directory):
        require(
            not split,
            f"{directory} is simulated, and its trajectories share scenes. For held-out data, run "
            "python -m harness.generate --split val",
        )
        require(not metadata, f"{directory} stores its own {', '.join(metadata)}. Do not set it.")
        return SimulatedDataset(directory, names)
    if all_names := gnm.list_trajectory_names(directory):
        names = names or _select_split(all_names, _select_test_names(all_names), split, directory)
        return gnm.GnmDataset(directory, names, {**read_metadata(directory), **metadata})
    if all_names := sit.list_trajectory_names(directory):
        names = names or _select_split(all_names, sit.TEST_SCENES, split, directory)
        return sit.SitDataset(directory, names, {**read_metadata(directory), **metadata})
    raise UserError(_describe_missing_dataset(directory))


def split_source(source: str | Path) -> tuple[Path, str]:
    """Return the directory of `source` and the selector after its @. Either may contain an @."""
    text = str(source)
    offsets = [offset for offset, character in enumerate(text) if character == "@" and offset]
    for offset in reversed([*offsets, len(text)]):
        if Path(text[:offset]).is_dir():
            return Path(text[:offset]), text[offset + 1 :]
    return Path(text), ""


def _select_test_names(names: list[str]) -> list[str]:
    """Return at least one of `names`, by a hash of each name, so that copies of a dataset agree."""
    hashes = {name: hashlib.sha256(name.encode(errors="replace")).digest() for name in names}
    selected = [name for name in names if int.from_bytes(hashes[name]) % _TEST_MODULUS == 0]
    return selected or [min(names, key=hashes.__getitem__)]


def _select_split(names: list[str], test: list[str], split: str | None, path: Path) -> list[str]:
    held_out = {name.rpartition("/")[2] for name in test}
    train = [name for name in names if name.rpartition("/")[2] not in held_out]
    require(
        selected := {None: names, "train": train, "test": test}[split],
        f"None of the {len(names):,} trajectories in {path} is in the {split} split. "
        f"List your own, one name a line: {path}@names.txt",
    )
    return selected


def _describe_missing_dataset(directory: Path) -> str:
    if (directory / gnm.POSES_FILE).exists() or (directory / sit.POSES_DIRECTORY).exists():
        return f"{directory} is one trajectory. Give its parent directory."
    children = sorted({path.parents[1] for path in directory.glob(f"*/*/{gnm.POSES_FILE}")})
    children += sorted(path.parent for path in directory.glob(f"*/{shards.MANIFEST_FILE}"))
    if children:
        return f"{directory} holds datasets. Choose from: {' '.join(map(str, children))}"
    return (
        f"There is no dataset in {directory}: no {shards.MANIFEST_FILE} with shards, no "
        f"*/{gnm.POSES_FILE} (GNM) and no */*/{sit.POSES_DIRECTORY} (SiT). "
        f"Make one: python -m harness.generate --out {directory}"
    )
