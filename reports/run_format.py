"""The run directory format: `run.json`, and Parquet traces with one row per episode.

Format 2 only adds to format 1, so a column that an older run lacks is read as null.
"""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from reports.task_metrics import ROUTE_COLUMNS, TASK_METRICS

FORMAT_VERSION = 2
METADATA_FILE = "run.json"
FLOORS_DIRECTORY = "floors"
# Separate trace directories keep control and stress episodes out of the main averages.
TRACES = "traces"
CONTROLS = "controls"
STRESS = "stress"

TERMINATION_REASONS = ("success", "collision", "timeout", "wrong_stop", "agent_error")
WRONG_GOAL = "wrong_goal"  # the control in which an agent receives another episode's goal

Trace = dict[str, Any]

STEP_S = 0.5
_FILES_PER_BATCH = 32
_REQUIRED_COLUMNS = {"agent", "episode_id", "outcome", "poses", "distances_m"}
_ELEMENT_SHAPES = {  # of the columns that are read as arrays
    **dict.fromkeys(["goal", "distances_m", "times_s", "values", "delays_s"], ()),
    "contact_point": (),
    **dict.fromkeys(["progress_m", "subgoal_errors_m"], ()),
    **dict.fromkeys(["poses", "route"], (4,)),
    "shortest_path": (3,),
}
_VIEW_PX, _PREDICTION_PX, _THUMBNAIL_PX = 224, 128, 112
_WEBP_QUALITY = 60
_FLOAT_LIST = pa.list_(pa.float64())
_FRAME = pa.struct(
    {
        "step": pa.int32(),
        **dict.fromkeys(["view", "predicted", "future", "subgoal"], pa.binary()),
        "future_blocked": pa.bool_(),  # the planned path hits an obstacle
        "future_void": pa.float32(),  # the fraction of the pixels of `future` with no surface
    }
)
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["agent", "episode_id", "scene", "tier"], pa.string()),
        "outcome": pa.string(),  # one of TERMINATION_REASONS; reports.failures refines it
        "verdict": pa.string(),  # on a real robot: the outcome that the operator chose
        "error": pa.string(),  # the message of an agent_error
        "control": pa.string(),  # in CONTROLS: random, forward, oracle or WRONG_GOAL
        "stress": pa.string(),  # in STRESS: a key of "stress" in run.json
        "severity": pa.float64(),
        **dict.fromkeys(["path_m", "latency_ms", "time_limit_s"], pa.float64()),
        "contacts": pa.int32(),
        "blank_goal": pa.int8(),  # 1 if the goal image is void, occluded or textureless
        "goal_seen": pa.int8(),  # see reports.causes.GOAL_SEEN_RULE
        **dict.fromkeys(TASK_METRICS, pa.float64()),
        # For a failure that ended in contact:
        "obstacle": pa.string(),  # a key of reports.causes.OBSTACLE_RULES
        "contact_bearing_deg": pa.float64(),  # from the heading, positive to the left
        "contact_point": _FLOAT_LIST,  # x, y, z
        # The episode:
        "goal": _FLOAT_LIST,  # x, y, z, yaw
        "shortest_path": pa.list_(_FLOAT_LIST),
        # At the start and after every step:
        "poses": pa.list_(_FLOAT_LIST),
        "distances_m": _FLOAT_LIST,  # on a real robot, only at the start and the end
        "times_s": _FLOAT_LIST,  # null if every step took STEP_S
        # With N people, at the same times; with N pieces of furniture, once:
        "obstacle_poses": pa.list_(pa.list_(pa.float32())),  # x, y, z, yaw, N times
        "obstacle_shapes": pa.list_(pa.list_(pa.float32())),  # N of half width, half depth, radius
        # For every step:
        "waypoints": pa.list_(pa.list_(pa.float32())),
        "values": pa.list_(pa.float32()),
        "delays_s": _FLOAT_LIST,  # in real-time mode: the simulated inference latency
        # For every failure, except in CONTROLS:
        "goal_thumbnail": pa.binary(),
        "last_views": pa.list_(pa.struct({"step": pa.int32(), "view": pa.binary()})),
        # In the route task, where distances_m is measured along the route:
        "route": pa.list_(_FLOAT_LIST),  # the pose of each image
        **dict.fromkeys(ROUTE_COLUMNS, pa.float64()),
        "progress_m": _FLOAT_LIST,  # along the route, for each pose
        "subgoal_indices": pa.list_(pa.int32()),  # for each step: an index of `route`
        "subgoal_errors_m": _FLOAT_LIST,  # by how much it is behind (negative) or too far ahead
        # For a few episodes:
        "goal_view": pa.binary(),
        "frames": pa.list_(_FRAME),
        "replay": pa.binary(),  # format 1 has one animated WebP instead of the two columns above
    }
)


class RunFormatError(Exception):
    """A run directory cannot be read. The message names the cause and the remedy."""


def encode_view(view: np.ndarray, max_size_px: int = _VIEW_PX) -> bytes:
    """Return the (H, W, 3) uint8 `view` as WebP, downscaled to at most `max_size_px`."""
    image, buffer = Image.fromarray(view), io.BytesIO()
    image.thumbnail((max_size_px, max_size_px), reducing_gap=1)  # a box filter where it suffices
    image.save(buffer, "WEBP", quality=_WEBP_QUALITY, method=2)
    return buffer.getvalue()


def encode_thumbnail(view: np.ndarray) -> bytes:
    """Return `view` as a WebP for the `goal_thumbnail` and `last_views` columns."""
    return encode_view(view, _THUMBNAIL_PX)


def encode_replay_frame(
    step: int,
    view: np.ndarray,
    predicted: np.ndarray | None = None,
    future: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return an element of a trace's `frames`: the `view` at `poses[step]`, and the `predicted`
    and true (`future`) views at the agent's last waypoint."""
    views = {"predicted": predicted, "future": future}
    encoded = {key: encode_view(v, _PREDICTION_PX) for key, v in views.items() if v is not None}
    return {"step": step, "view": encode_view(view), **encoded}


def write_traces(path: Path, episodes: Sequence[Mapping[str, Any]]) -> None:
    pq.write_table(pa.Table.from_pylist(episodes, _SCHEMA), path, compression="zstd")


def list_trace_files(run_directory: Path, part: str = TRACES) -> list[Path]:
    """Return the committed trace files of `part`, in the order of the episode plan."""
    return sorted((run_directory / part).glob("[!.]*.parquet"))


def read_trace_file(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    schema = _select_schema(columns)
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(schema.names, use_threads=False)
        stored = dict(zip(table.column_names, table.columns))
        if missing := _REQUIRED_COLUMNS.intersection(schema.names).difference(stored):
            raise pa.ArrowInvalid(f"it has no {min(missing)} column")
        arrays = [
            stored[f.name] if f.name in stored else pa.nulls(len(table), f.type) for f in schema
        ]
        return pa.Table.from_arrays(arrays, schema=schema)
    except (pa.ArrowException, OSError) as error:
        raise RunFormatError(
            f"{path} is damaged ({error}). Delete it and rerun the command that wrote it."
        ) from error


def read_traces(
    run_directory: Path, columns: Sequence[str] | None = None, part: str = TRACES
) -> pd.DataFrame:
    """Return `columns` for every finished episode in `part`."""
    tables = [read_trace_file(path, columns) for path in list_trace_files(run_directory, part)]
    return pa.concat_tables(tables or [_select_schema(columns).empty_table()]).to_pandas()


def iter_traces(run_directory: Path, columns: Sequence[str], part: str = TRACES) -> Iterator[Trace]:
    """Yield each episode in `part`. Numeric list `columns` become arrays, empty where null."""
    columns = [*dict.fromkeys([*columns, "poses", "distances_m", "times_s"])]
    paths = list_trace_files(run_directory, part)
    for start in range(0, len(paths), _FILES_PER_BATCH):
        batch = paths[start : start + _FILES_PER_BATCH]
        table = pa.concat_tables([read_trace_file(path, columns) for path in batch])
        cells = [_split_column(name, table[name].combine_chunks()) for name in table.column_names]
        for row in zip(*cells):
            trace = dict(zip(table.column_names, row))
            if not len(trace["times_s"]):
                trace["times_s"] = np.arange(len(trace["poses"])) * STEP_S
            yield trace


def read_floors(run_directory: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each scene's name and the (polygons, corners, 3) area open to the robot's centre."""
    for path in sorted((run_directory / FLOORS_DIRECTORY).glob("[!.]*.json")):
        try:
            floor = json.loads(path.read_bytes())
            yield floor["scene"], np.array(floor["polygons"], float)
        except (ValueError, KeyError, TypeError) as error:
            raise RunFormatError(f"{path} is damaged ({error}). Restore or delete it.") from error


def read_run_metadata(run_directory: Path) -> dict[str, Any]:
    path = run_directory / METADATA_FILE
    if not path.is_file():
        raise RunFormatError(
            f"{run_directory} is not a run: it has no {METADATA_FILE}. Give an output directory "
            "of harness.closed_loop."
        )
    try:
        metadata = json.loads(path.read_bytes())
        if (version := metadata["format_version"]) > FORMAT_VERSION:
            raise RunFormatError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade navwam-harness."
            )
        if not (metadata["agents"] and metadata["settings"]["protocol"]["radius_m"] > 0):
            raise ValueError("it has no agent or no success radius")
    except (ValueError, KeyError, TypeError) as error:
        raise RunFormatError(
            f"{path} is damaged, or not a closed-loop run's ({error}). Restore it."
        ) from error
    return {"complete": False, "notes": [], "stress": {}, "failed_scenes": {}, **metadata}


def _select_schema(columns: Sequence[str] | None) -> pa.Schema:
    return pa.schema([_SCHEMA.field(name) for name in columns or _SCHEMA.names])


def _split_column(name: str, column: pa.Array) -> list[Any]:
    """Return the cells as views of one array: an object per pose would dominate report time."""
    if name not in _ELEMENT_SHAPES:
        return column.to_pylist()
    values = column.flatten()
    ends = column.value_lengths().fill_null(0).to_numpy().cumsum().tolist()
    if shape := _ELEMENT_SHAPES[name]:
        values = values.flatten()
    elements = values.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    return [elements[start:end] for start, end in zip([0, *ends], ends)]
