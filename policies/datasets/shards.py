"""The dataset format: `manifest.json` and Parquet shards with one row a frame."""

import itertools
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scenes.common.atomic_io import read_json, write_atomically
from scenes.common.errors import UserError

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
SHARD_TRAJECTORIES = 32
DEPTH_GRID = 16
CLEARANCE_FORWARD_M = np.linspace(-0.16, 1.04, 16)  # the rows and columns of `room_mm`
CLEARANCE_LEFT_M = np.linspace(-0.6, 0.6, 16)

SCHEMA = pa.schema(
    {
        "trajectory_id": pa.int64(),
        "step": pa.int32(),
        "time_s": pa.float64(),
        "scene": pa.string(),
        "tier": pa.string(),
        **dict.fromkeys(["x", "y", "z", "yaw", "geodesic_m", "value"], pa.float64()),
        "image": pa.binary(),
        "action": pa.list_(pa.float32()),  # the teacher's H x (dx, dy, dyaw), flattened
        "perturbed": pa.bool_(),  # the motion that follows this row was not the teacher's
        "depth_mm": pa.list_(pa.uint16()),  # DEPTH_GRID rows of DEPTH_GRID samples; 0 is no hit
        "room_mm": pa.list_(pa.int16()),  # clearance around the robot; negative in obstacles
        # The last two are optional: they may be null, or absent from a shard.
        "goal_text": pa.string(),
        "range_mm": pa.list_(pa.uint16()),  # to the first obstacle in each column of the view
    }
)
_OPTIONAL_COLUMNS = ("goal_text", "range_mm")
_ENCODING = {
    "compression": {  # JPEG data does not compress further
        f"{column.name}.list.element" if pa.types.is_list(column.type) else column.name: "zstd"
        for column in SCHEMA
        if column.name != "image"
    },
    "use_dictionary": ["scene", "tier", "goal_text"],
    "write_statistics": ["trajectory_id"],
}


def compute_value(geodesic_m: np.ndarray, d_max_m: float) -> np.ndarray:
    return np.clip(1 - geodesic_m / d_max_m, 0, 1)


def plan_shards(trajectory_count: int, scene_count: int) -> Iterator[tuple[int, range, str]]:
    """Yield each shard's scene index, trajectory ids and file name. Failed ids stay unused."""
    ends = [trajectory_count * index // scene_count for index in range(scene_count + 1)]
    for scene_index, (start, end) in enumerate(itertools.pairwise(ends)):
        for first in range(start, end, SHARD_TRAJECTORIES):
            ids = range(first, min(first + SHARD_TRAJECTORIES, end))
            yield scene_index, ids, f"shard-{first:08d}.parquet"


def write_shard(
    path: Path, trajectories: Iterable[Mapping[str, Any]], rejected: Mapping[str, int]
) -> None:
    """Write `trajectories`, each a mapping of column to values. Optional columns may be absent."""
    tables = []
    for rows in trajectories:
        nulls = dict.fromkeys(_OPTIONAL_COLUMNS, [None] * len(rows["step"]))
        tables.append(pa.Table.from_pydict({**nulls, **rows}, SCHEMA))
    counts = {"kept": len(tables), "frames": sum(map(len, tables)), "rejected": rejected}
    schema = SCHEMA.with_metadata({"counts": json.dumps(counts)})
    with write_atomically(path) as target, pq.ParquetWriter(target, schema, **_ENCODING) as writer:
        for table in tables:  # a row group each, so that one can be read alone
            writer.write_table(table)


def read_shard_counts(path: Path) -> dict[str, Any]:
    try:
        return json.loads(pq.read_schema(path).metadata[b"counts"])
    except (pa.ArrowException, KeyError, TypeError) as error:
        raise _make_damage_error(path, error) from error


def read_shard(
    path: Path, columns: Sequence[str] = SCHEMA.names, only: Container[str] | None = None
) -> dict[str, np.ndarray]:
    """Return an array for each of `columns`. List columns have a second axis.

    `only` names the required trajectories. Others may be included; {} means that none is present.
    """
    try:
        with pq.ParquetFile(path) as file:
            groups = [i for i in range(file.num_row_groups) if _may_contain(file, i, only)]
            if not groups:
                return {}
            table = file.read_row_groups(groups, columns, use_threads=False)
        for name in set(_OPTIONAL_COLUMNS) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), SCHEMA.field(name).type))
        table = table.select(columns)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise _make_damage_error(path, error) from error
    return {
        name: column.combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        if pa.types.is_list(column.type)
        else column.to_numpy()
        for name, column in zip(table.column_names, table.columns)
    }


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.parquet"))


def read_manifest(directory: Path) -> dict[str, Any]:
    return read_json(directory / MANIFEST_FILE, FORMAT_VERSION)


def _may_contain(file: pq.ParquetFile, group: int, only: Container[str] | None) -> bool:
    if only is None:
        return True
    first = file.metadata.row_group(group).column(0)
    ids = first.statistics if first.path_in_schema == "trajectory_id" else None
    return not (ids and ids.has_min_max and ids.min == ids.max) or str(ids.min) in only


def _make_damage_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged ({error}). Delete it and run harness.generate again.")
