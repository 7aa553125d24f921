"""One of several processes that share a job and its output directory, as in a Slurm array."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scenes.common.atomic_io import write_json
from scenes.common.errors import require

_MAX_SHARDS = 100_000


def get_scene_name(unit: Any) -> str | None:
    return unit.scene.name if hasattr(unit, "scene") else None


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str | None) -> Shard:
        if text is None:
            return UNSHARDED
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        index, count = map(int, match.groups()) if match else (0, 0)
        require(
            0 < count <= _MAX_SHARDS and index <= count,
            f"--shard is '{text}'. Write it as I/N, such as 3/8, with I from 0 to N - 1 or from "
            f"1 to N, and N up to {_MAX_SHARDS:,}.",
        )
        return cls(index % count, count)  # so that arrays counted from 0 and from 1 both work

    @property
    def suffix(self) -> str:
        """The suffix of this shard's file names."""
        return f"-{self.index}-of-{self.count}" if self.count > 1 else ""

    def select_units(self, units: Sequence[Any]) -> list[Any]:
        """Return this shard's part of `units`, in order. A scene spans the fewest shards."""
        indices_by_scene: dict[Any, list[int]] = {}
        for index, unit in enumerate(units):
            indices_by_scene.setdefault(get_scene_name(unit), []).append(index)
        start, end = (len(units) * n // self.count for n in (self.index, self.index + 1))
        indices = list(itertools.chain.from_iterable(indices_by_scene.values()))
        return [units[index] for index in sorted(indices[start:end])]

    def merge_failed_scenes(self, directory: Path, failed_scenes: dict[str, str]) -> dict[str, str]:
        """Store `failed_scenes`, and return them merged with those of the other finished shards."""
        if self == UNSHARDED:
            return failed_scenes
        write_json(directory / f".failed{self.suffix}", failed_scenes)
        paths = directory.glob(f".failed-*-of-{self.count}")
        return dict(sorted(item for p in paths for item in json.loads(p.read_bytes()).items()))


UNSHARDED = Shard(0, 1)
