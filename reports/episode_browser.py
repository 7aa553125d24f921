"""Pack episodes, floors and images for the page's episode browser, within a size budget.

The index is JSON. All numeric arrays go into one block, delta-encoded in integer hundredths
(centimetres), and the index refers to an array by its offset, row count and column count.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from reports import browser_images, causes, conclusions, run_format
from reports.browser_images import ImageStore, IndexEntry, LastViews, Replay
from reports.embedded_files import EmbeddedFiles
from reports.failures import OUTCOME_RULES, OUTCOMES
from reports.formatting import format_agent
from reports.run_format import STRESS, TRACES, Trace
from reports.runs import PART_KEYS
from reports.tables import SetupResults
from reports.tiers import describe_tiers

MAX_RESULTS = 40_000
_MAX_PATH_POINTS = 1_500_000  # over all paths, which are subsampled to fit
_STRESS_BUDGET_FRACTION = 0.25  # of the two limits above, in addition to them
_MAX_FLOOR_POINTS = 1_500_000
_MAX_PAGE_BYTES = 24_000_000  # with the last views of failures
_MAX_REPLAY_PAGE_BYTES = 18_000_000  # with replays: 25 MB as an email attachment
_MAX_ERROR_LENGTH = 200
_NAN_SENTINEL = -(2**20)
_TRACK_COLUMNS = ["agent", "episode_id", "goal", "shortest_path", "values", "goal_view"]
_TRACK_COLUMNS += ["goal_thumbnail", "last_views", "route", "subgoal_indices"]
_TRACK_COLUMNS += ["obstacle_poses", "obstacle_shapes"]


def pack_browser_data(
    all_results: Sequence[SetupResults], files: EmbeddedFiles, text_bytes: int
) -> list[str]:
    """Add the index and the array block to `files`, and return the JSON entries of the images.

    `text_bytes` is the size of the page apart from `files` and the images.
    """
    block, store = _ArrayBlock(), ImageStore()
    packers = [_SetupPacker(results, block, 1 / len(all_results)) for results in all_results]
    index = {
        "nanSentinel": _NAN_SENTINEL,
        "outcomeRules": OUTCOME_RULES,
        "obstacles": {
            key: {"label": label, "rule": causes.OBSTACLE_RULES[key]}
            for key, label in causes.OBSTACLE_LABELS.items()
        },
        "setups": [packer.pack_setup() for packer in packers],
    }
    files.add_file("browser-arrays", block.to_bytes())
    files.add_file("browser-index", json.dumps(index).encode())  # counts towards the budget
    used_bytes = text_bytes + files.size_bytes
    failures = _interleave_agents([packer.last_views[TRACES] for packer in packers])
    browser_images.attach_last_views(store, failures, _MAX_PAGE_BYTES - used_bytes)
    replays = _interleave_agents([list(packer.iter_replays()) for packer in packers])
    browser_images.attach_replays(store, replays, _MAX_REPLAY_PAGE_BYTES - used_bytes)
    failures = _interleave_agents([packer.last_views[STRESS] for packer in packers])
    browser_images.attach_last_views(store, failures, _MAX_PAGE_BYTES - used_bytes)
    files.add_file("browser-index", json.dumps(index).encode())  # now with the images' ids
    return store.entries


def _interleave_agents[T: (LastViews, Replay)](items_by_setup: Sequence[Sequence[T]]) -> list[T]:
    """Return the items round-robin over set-ups and agents, so that none uses up a budget."""
    groups: dict[tuple[int, int], list[T]] = {}
    for setup_index, items in enumerate(items_by_setup):
        for item in items:
            groups.setdefault((setup_index, item.result["agentIndex"]), []).append(item)
    ranked = [entry for group in groups.values() for entry in enumerate(group)]
    return [item for _, item in sorted(ranked, key=lambda entry: entry[0])]


class _ArrayBlock:
    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = [np.empty(0, "<i4")]
        self._size = 0

    def add_array(self, rows: np.ndarray) -> list[int]:
        hundredths = np.where(np.isfinite(rows.T), rows.T * 100, _NAN_SENTINEL)
        columns = np.rint(hundredths.clip(_NAN_SENTINEL, -_NAN_SENTINEL)).astype("<i4")
        columns[:, 1:] -= columns[:, :-1].copy()
        self._arrays.append(columns.ravel())
        self._size += columns.size
        return [self._size - columns.size, *rows.shape]

    def to_bytes(self) -> bytes:
        # Byte planes, lowest first: the high bytes are nearly constant and compress well.
        return np.concatenate(self._arrays).view(np.uint8).reshape(-1, 4).T.tobytes()


class _SetupPacker:
    """Packs one set-up's results into `budget_fraction` of each limit."""

    def __init__(self, results: SetupResults, block: _ArrayBlock, budget_fraction: float) -> None:
        self._results, self._block, self._budget_fraction = results, block, budget_fraction
        self._agent_indices = {name: index for index, name in enumerate(results.agents)}
        self._episodes: dict[str, IndexEntry] = {}
        self._is_sampled = False
        self.last_views: dict[str, list[LastViews]] = {TRACES: [], STRESS: []}

    def pack_setup(self) -> dict[str, Any]:
        """Return the set-up's entry in the index, and collect `last_views`."""
        results, setup = self._results, self._results.setup
        self._pack_part(TRACES, results.episodes, self._budget_fraction)
        stress = setup.collect_episodes(STRESS)
        is_listed = stress["episode_id"].isin(self._episodes) & stress["agent"].isin(results.agents)
        self._pack_part(STRESS, stress[is_listed], self._budget_fraction * _STRESS_BUDGET_FRACTION)
        conditions = stress[is_listed][PART_KEYS[STRESS]].drop_duplicates()
        entries = [result for episode in self._episodes.values() for result in episode["results"]]
        outcomes, obstacles = ({r.get(key) for r in entries} for key in ("outcome", "obstacle"))
        tier_definitions, models = describe_tiers(results.episodes), setup.models
        return {
            "agents": [
                {"name": name, "title": format_agent(name, models[name])}
                | setup.styles[name]._asdict()
                for name in results.agents
            ],
            "tiers": list(tier_definitions),
            "tierDefinitions": list(tier_definitions.items()),
            "outcomes": [name for name in OUTCOMES if name in outcomes],
            "obstacles": [key for key in causes.OBSTACLE_LABELS if key in obstacles],
            "hasGoalSeen": any("goalSeen" in result for result in entries),
            "stressConditions": [
                [_format_stress_key(**row), conclusions.describe_severity(results, row)]
                for row in conditions.sort_values(PART_KEYS[STRESS]).to_dict("records")
            ],
            "episodes": list(self._episodes.values()),
            "isSampled": self._is_sampled,
            "floors": self._pack_floors(),
            "radiusM": setup.settings["protocol"]["radius_m"],
            "robot": setup.settings["robot"],
        }

    def iter_replays(self) -> Iterator[Replay]:
        """Yield each listed result that has a stored replay, once."""
        pending = {
            (result["agentIndex"], episode["id"]): (result, episode)
            for episode in self._episodes.values()
            for result in episode["results"]
            if "stress" not in result
        }
        for run in self._results.setup.runs:
            for trace in browser_images.iter_replay_traces(run):
                agent_index = self._agent_indices.get(run.labels.get(trace["agent"], ""))
                if entries := pending.pop((agent_index, trace["episode_id"]), None):
                    yield Replay(*entries, trace)

    def _pack_part(self, part: str, table: pd.DataFrame, budget_fraction: float) -> None:
        stride = max(math.ceil(len(table) / budget_fraction / MAX_RESULTS), 1)
        self._is_sampled |= stride > 1
        table = table[table["episode_id"].isin(table["episode_id"].unique()[::stride])]
        point_budget = budget_fraction * _MAX_PATH_POINTS
        max_points = _fit_path_length(table["steps"].to_numpy() + 1, point_budget)
        keys = ["episode_id", *PART_KEYS[part]]
        rows = dict(zip(table[["agent", *keys]].itertuples(False, None), table.itertuples()))
        for run in self._results.setup.runs if rows else []:
            for trace in run_format.iter_traces(run.directory, [*_TRACK_COLUMNS, *keys], part):
                label = run.labels.get(trace["agent"])
                if row := rows.pop((label, *(trace[key] for key in keys)), None):
                    self._pack_result(part, row, trace, max_points)

    def _pack_result(self, part: str, row: Any, trace: Trace, max_points: int) -> None:
        if row.episode_id not in self._episodes:
            self._episodes[row.episode_id] = {
                "id": row.episode_id,
                "scene": row.scene,
                "tier": row.tier,
                "geodesicM": round(row.geodesic_m, 2),
                "goal": trace["goal"].round(2).tolist(),
                "shortestPath": self._block.add_array(trace["shortest_path"]),
                "results": [],
            }
        steps = _select_steps(trace, max_points)
        result = {
            "agentIndex": self._agent_indices[row.agent],
            "outcome": row.outcome,
            "track": self._block.add_array(_build_track(trace)[steps]),
            "pathM": round(row.path_m, 2),
            **self._pack_route(trace, steps),
            **self._pack_obstacles(trace, steps),
        }
        if part == STRESS:
            result["stress"] = _format_stress_key(row.stress, row.severity)
            if row.stress == "field_of_view":
                result["hfovDeg"] = row.severity
        if pd.notna(row.error):
            result["error"] = row.error[:_MAX_ERROR_LENGTH]
        if pd.notna(row.obstacle):
            result["obstacle"] = row.obstacle
        if pd.notna(row.contact_x):
            result["contact"] = [round(row.contact_x, 2), round(row.contact_z, 2)]
        if pd.notna(row.goal_seen):
            result["goalSeen"] = int(row.goal_seen)
        episode = self._episodes[row.episode_id]
        episode["results"].append(result)
        if trace["last_views"]:
            self.last_views[part].append(browser_images.get_last_views(result, episode, trace))

    def _pack_route(self, trace: Trace, steps: np.ndarray) -> dict[str, Any]:
        """Return a route episode's nodes, and the index of the subgoal at each of `steps`."""
        if not len(trace["route"]):
            return {}
        indices = _pad_to_poses(trace, np.array(trace["subgoal_indices"] or [], float))
        return {
            "route": self._block.add_array(trace["route"][:, :3]),
            "subgoalIndices": self._block.add_array(indices[steps, None]),
        }

    def _pack_obstacles(self, trace: Trace, steps: np.ndarray) -> dict[str, Any]:
        """Return the shapes of people or moved furniture, and their poses at `steps`."""
        if not trace["obstacle_shapes"]:
            return {}
        poses = np.array(trace["obstacle_poses"])  # one row if the obstacles are static
        poses_entry = self._block.add_array(poses[steps] if len(poses) > 1 else poses)
        shapes = np.round(trace["obstacle_shapes"], 2).tolist()
        return {"obstacles": {"poses": poses_entry, "shapes": shapes}}

    def _pack_floors(self) -> list[Any]:
        point_budget = self._budget_fraction * _MAX_FLOOR_POINTS
        floors, scenes = {}, {episode["scene"] for episode in self._episodes.values()}
        for run in self._results.setup.runs:
            for scene, polygons in run_format.read_floors(run.directory):
                point_count = polygons.size // 3
                if scene in scenes and scene not in floors and 0 < point_count <= point_budget:
                    point_budget -= point_count
                    corners = self._block.add_array(polygons.reshape(-1, 3))
                    floors[scene] = {"corners": corners, "cornerCount": polygons.shape[1]}
        return list(floors.items())


def _format_stress_key(stress: str, severity: float) -> str:
    return f"{stress}:{severity:g}"


def _fit_path_length(lengths: np.ndarray, point_budget: float) -> int:
    """Return a limit on the points per path that keeps the sum of `lengths` in `point_budget`."""
    max_points = int(lengths.max(initial=2))
    while max_points > 8 and np.minimum(lengths, max_points).sum() > point_budget:
        max_points = int(max_points * 0.9)
    return max_points


def _select_steps(trace: Trace, max_points: int) -> np.ndarray:
    """Return about `max_points` evenly spaced pose indices, and every index that has a view."""
    pose_count = len(trace["poses"])
    if pose_count <= max_points or trace["goal_view"]:  # a replay has views throughout
        return np.arange(pose_count)
    view_steps = [frame["step"] for frame in trace["last_views"] or []]
    return np.union1d(np.linspace(0, pose_count - 1, max_points).round(), view_steps).astype(int)


def _pad_to_poses(trace: Trace, step_values: np.ndarray) -> np.ndarray:
    """Return `step_values` with one element per pose, NaN where a pose has no step."""
    values = np.full(len(trace["poses"]), np.nan)
    values[: len(step_values)] = step_values[: len(values)]
    return values


def _build_track(trace: Trace) -> np.ndarray:
    """Return a row of x, y, z, yaw, time, distance to the goal and value for each pose."""
    count, values = len(trace["poses"]), _pad_to_poses(trace, trace["values"])
    if len(distances_m := trace["distances_m"]) != count:
        distances_m = [distances_m[0], *[np.nan] * (count - 2), distances_m[-1]]
    return np.column_stack([trace["poses"], trace["times_s"], distances_m, values])
