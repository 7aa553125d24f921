"""Select and encode the episode browser's camera images within a size budget, failures first.

The budget goes to each failure's goal image and final view, then to its earlier last views, then to
the replays of failures, and last to the replays of successes.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps
from PIL import Image

from reports import causes, run_format
from reports.run_format import STEP_S, Trace
from reports.runs import Run
from reports.style import to_data_uri

_ELEMENT_OVERHEAD_BYTES = 64  # the script element around an entry, and its id in the index
_SMALL_THUMBNAIL_PX, _SMALL_THUMBNAIL_QUALITY = 64, 40
_BLACK_LEVEL = 12  # of 255
_MAX_BLACK_FRACTION = 0.97  # above it, a notice replaces the future view
_BLACK_VIEW_NOTICE = "The view from this pose is black, as inside a wall or outside the scene."
_REPLAY_COLUMNS = ["agent", "episode_id", "goal_view", "frames", "replay", "waypoints"]

type IndexEntry = dict[str, Any]  # an episode or a result in the browser's index


@dataclass(frozen=True)
class LastViews:
    """A failure's stored images, and its entries in the browser's index."""

    result: IndexEntry
    episode: IndexEntry
    goal: bytes
    frames: list[dict[str, Any]]  # oldest first, each with a WebP `view`

    @property
    def goal_key(self) -> tuple[str, bytes]:
        """Equal for the agents of one episode, unless a stress condition changes the goal image."""
        return self.episode["id"], self.goal


@dataclass(frozen=True)
class Replay:
    result: IndexEntry
    episode: IndexEntry
    trace: Trace


class ImageStore:
    """JSON entries that the page parses on demand, by their 1-based index."""

    def __init__(self) -> None:
        self.entries: list[str] = []
        self.size_bytes = 0

    def add_entry(self, entry: str) -> int:
        self.entries.append(entry)
        self.size_bytes += _measure_entry(entry)
        return len(self.entries)

    def replace_entry(self, entry_id: int, entry: str) -> None:
        self.size_bytes += len(entry) - len(self.entries[entry_id - 1])
        self.entries[entry_id - 1] = entry


def get_last_views(result: IndexEntry, episode: IndexEntry, trace: Trace) -> LastViews:
    frames = [
        {**_describe_step(trace, frame["step"]), "view": frame["view"]}
        for frame in trace["last_views"]
    ]
    return LastViews(result, episode, trace["goal_thumbnail"], frames)


def attach_last_views(store: ImageStore, failures: Sequence[LastViews], max_bytes: float) -> None:
    """Add the images of `failures` until `store` holds `max_bytes`.

    If the goal images and final views alone exceed that, as many as necessary are downscaled.
    """
    goal_ids = dict.fromkeys((failure.goal_key for failure in failures), 0)
    excess_bytes = store.size_bytes - max_bytes
    excess_bytes += sum(_measure_entry(_encode_image(goal)) for _, goal in goal_ids)
    excess_bytes += sum(_measure_entry(_encode_frames(f.frames[-1:])) for f in failures)
    has_spare_budget = excess_bytes < 0

    def fit_image(image: bytes) -> bytes:
        nonlocal excess_bytes
        fitted = _downscale_image(image) if excess_bytes > 0 else image
        excess_bytes -= len(to_data_uri(image, "webp")) - len(to_data_uri(fitted, "webp"))
        return fitted

    for failure in failures:
        if store.size_bytes > max_bytes:
            failure.result["hasOmittedViews"] = True
            continue
        if not goal_ids[failure.goal_key]:
            goal_ids[failure.goal_key] = store.add_entry(_encode_image(fit_image(failure.goal)))
        failure.result["goalImage"] = goal_ids[failure.goal_key]
        final_frame = {**failure.frames[-1], "view": fit_image(failure.frames[-1]["view"])}
        failure.result["lastViews"] = store.add_entry(_encode_frames([final_frame]))
    for failure in failures if has_spare_budget else []:
        entry = _encode_frames(failure.frames)
        if store.size_bytes + len(entry) <= max_bytes:
            store.replace_entry(failure.result["lastViews"], entry)


def attach_replays(store: ImageStore, replays: Sequence[Replay], max_bytes: float) -> None:
    """Add each of `replays` that fits before `store` holds `max_bytes`.

    Successes come last, and first among them those that can be compared with a replayed failure.
    """
    failed_episodes = {id(r.episode) for r in replays if r.result["outcome"] != "success"}
    for replay in sorted(
        replays,
        key=lambda r: (r.result["outcome"] == "success", id(r.episode) not in failed_episodes),
    ):
        entry = _encode_replay(replay.trace) if store.size_bytes < max_bytes else None
        if entry and store.size_bytes + _measure_entry(entry) <= max_bytes:
            replay.result["replay"] = store.add_entry(entry)
        else:
            replay.result["hasOmittedViews"] = True


def iter_replay_traces(run: Run) -> Iterator[Trace]:
    """Yield the traces of `run` that have a replay."""
    for path in run_format.list_trace_files(run.directory):
        columns = run_format.read_trace_file(path, ["goal_view", "replay"]).columns
        if any(column.null_count < len(column) for column in columns):
            has_goal_view, has_animation = (column.is_valid().to_numpy() for column in columns)
            table = run_format.read_trace_file(path, [*_REPLAY_COLUMNS, "poses", "times_s"])
            for trace in table.filter(has_goal_view | has_animation).to_pylist():
                times_s = trace["times_s"] or np.arange(len(trace["poses"])) * STEP_S
                yield trace | {"times_s": times_s}


def _measure_entry(entry: str) -> int:
    return len(entry) + _ELEMENT_OVERHEAD_BYTES


def _describe_step(trace: Trace, step: int) -> dict[str, Any]:
    time_s = round(float(trace["times_s"][step]), 2)
    return {"timeS": time_s, "pose": np.round(trace["poses"][step], 2).tolist()}


def _encode_json(value: object) -> str:
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def _encode_image(image: bytes) -> str:
    return _encode_json(to_data_uri(image, "webp"))


def _encode_frames(frames: Sequence[dict[str, Any]]) -> str:
    return _encode_json([frame | {"view": to_data_uri(frame["view"], "webp")} for frame in frames])


def _downscale_image(webp: bytes) -> bytes:
    image, buffer = Image.open(io.BytesIO(webp)), io.BytesIO()
    image.thumbnail((_SMALL_THUMBNAIL_PX, _SMALL_THUMBNAIL_PX), Image.Resampling.BILINEAR)
    image.save(buffer, "WEBP", quality=_SMALL_THUMBNAIL_QUALITY, method=0)
    return buffer.getvalue()


def _encode_replay(trace: Trace) -> str:
    if not trace["frames"]:
        return _encode_json({"animation": to_data_uri(trace["replay"], "webp")})
    frames, chunks = [], dict(enumerate(trace["waypoints"] or []))
    for frame in trace["frames"]:
        chunk = np.array(chunks.get(frame["step"]) or [], float)
        is_valid = chunk.size % 3 == 0 and np.isfinite(chunk).all()
        frames.append(
            {
                **_describe_step(trace, frame["step"]),
                "waypoints": chunk.round(3).reshape(-1, 3).tolist() if is_valid else [],
                "view": to_data_uri(frame["view"], "webp"),
                "subgoal": to_data_uri(frame["subgoal"], "webp"),
                **(_encode_prediction(frame) if frame["predicted"] else {}),
            }
        )
    return _encode_json({"goal": to_data_uri(trace["goal_view"], "webp"), "frames": frames})


def _encode_prediction(frame: dict[str, Any]) -> dict[str, str]:
    """Return the predicted and future views of `frame`. A black future view becomes a notice."""
    future, notice = frame["future"], causes.describe_future_view(frame)
    pixels = np.asarray(Image.open(io.BytesIO(future)).convert("L"))
    if (pixels < _BLACK_LEVEL).mean() > _MAX_BLACK_FRACTION:
        future, notice = None, _BLACK_VIEW_NOTICE
    return {
        "predicted": to_data_uri(frame["predicted"], "webp"),
        "future": to_data_uri(future, "webp"),
        "futureNotice": notice,
    }
