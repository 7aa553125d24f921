"""Select offline episodes: a recorded start frame, with the following poses as ground truth."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.task.episodes import derive_seed
from policies.datasets import Dataset, Trajectory, UnreadableTrajectory
from policies.datasets.index_files import IndexRow
from scenes.catalog import get_house_fingerprint, is_house_name
from scenes.robot.frames import to_body

# Reserved before a start, as history. A simulated trajectory begins at rest and needs none.
_CONTEXT_FRAMES = 3
_MIN_STEP_M = 0.005


class EpisodePreset(NamedTuple):
    """The paper's episode count on a dataset's test split. The paper does not list the episodes."""

    kind: str
    episode_count: int


EPISODE_PRESETS = {"go_stanford": EpisodePreset("gnm", 30), "sit": EpisodePreset("sit", 1400)}


@dataclass(frozen=True)
class OfflineEpisode:
    trajectory: str
    frame: int
    partition_index: int
    scene: str | None
    fingerprints: tuple[str | None, ...]  # training on any of these counts as data leakage
    path: np.ndarray  # (lookahead, 3) the poses after the start, in its body frame

    @property
    def episode_id(self) -> str:
        return f"{self.trajectory}/{self.frame}"


@dataclass
class EpisodeSelection:
    episodes: list[OfflineEpisode] = field(default_factory=list)  # by partition, name and frame
    unreadable: list[UnreadableTrajectory] = field(default_factory=list)
    too_short: list[str] = field(default_factory=list)

    def compute_median_step_m(self) -> float:
        """Return the median length of the steps in which the robot moved."""
        paths = np.stack([episode.path[:, :2] for episode in self.episodes])
        steps_m = np.linalg.norm(np.diff(paths, axis=1, prepend=0), axis=-1)
        return (
            float(np.median(steps_m[steps_m > _MIN_STEP_M])) if steps_m.max() > _MIN_STEP_M else 0.0
        )


def sample_offline_episodes(
    dataset: Dataset, count: int, lookahead: int, seed: int
) -> EpisodeSelection:
    """Return up to `count` episodes of `lookahead` frames, spread evenly over trajectories."""
    selection = EpisodeSelection()

    def iter_candidates() -> Iterator[tuple[int, str, int]]:
        for _, trajectory in _iter_trajectories(dataset, selection):
            if start_count := len(_list_start_frames(trajectory, lookahead)):
                yield derive_seed(seed, trajectory.name), trajectory.name, start_count
            else:
                selection.too_short.append(trajectory.name)

    candidates = heapq.nsmallest(count, iter_candidates())
    quotas: Counter[str] = Counter()
    while candidates and count:
        quotas.update(name for _, name, _ in candidates[:count])
        count = max(count - len(candidates), 0)
        candidates = [entry for entry in candidates if entry[2] > quotas[entry[1]]]
    for partition_index, trajectory in _iter_trajectories(dataset, EpisodeSelection(), quotas):
        rng = np.random.default_rng(derive_seed(seed, trajectory.name, "frames"))
        frames = sorted(
            rng.permutation(_list_start_frames(trajectory, lookahead))[: quotas[trajectory.name]]
        )
        selection.episodes += [
            _create_episode(trajectory, int(frame), partition_index, lookahead) for frame in frames
        ]
    return selection


def select_indexed_episodes(
    dataset: Dataset, rows: Sequence[IndexRow], lookahead: int
) -> EpisodeSelection:
    """Return the episodes in an NWM index's `rows` that are followed by `lookahead` frames."""
    selection, frames = EpisodeSelection(), dict[str, set[int]]()
    for row in rows:
        frames.setdefault(row.trajectory, set()).add(row.frame)
    for partition_index, trajectory in _iter_trajectories(dataset, selection):
        for frame in sorted(frames.get(trajectory.name, ())):
            if 0 <= frame < len(trajectory) - lookahead:
                selection.episodes.append(
                    _create_episode(trajectory, frame, partition_index, lookahead)
                )
            else:
                selection.too_short.append(f"{trajectory.name}/{frame}")
    return selection


def _iter_trajectories(
    dataset: Dataset, selection: EpisodeSelection, only: Counter[str] | None = None
) -> Iterator[tuple[int, Trajectory]]:
    for index in range(dataset.piece_count):
        partition = dataset.read(index, images=False, only=only)
        selection.unreadable += partition.unreadable
        yield from ((index, trajectory) for trajectory in partition.trajectories)


def _list_start_frames(trajectory: Trajectory, lookahead: int) -> np.ndarray:
    """Return the frames whose next `lookahead` steps have no (unpredictable) perturbation."""
    starts = np.arange(len(trajectory) - lookahead)
    if "perturbed" in trajectory.labels:
        perturbation_counts = np.concatenate([[0], np.cumsum(trajectory.labels["perturbed"])])
        starts = starts[perturbation_counts[starts + lookahead] == perturbation_counts[starts]]
    if "geodesic_m" in trajectory.labels:  # simulated
        return starts
    return starts[starts >= min(_CONTEXT_FRAMES, int(starts.max(initial=0)))]


def _create_episode(
    trajectory: Trajectory, frame: int, partition_index: int, lookahead: int
) -> OfflineEpisode:
    path = to_body(trajectory.poses[frame], trajectory.poses[frame + 1 : frame + lookahead + 1])
    scene = trajectory.scene or ""  # an exported house keeps its name, but not its fingerprint
    house_fingerprint = get_house_fingerprint(scene) if is_house_name(scene) else None
    fingerprints = trajectory.fingerprint, trajectory.scene_fingerprint, house_fingerprint
    return OfflineEpisode(
        trajectory.name, frame, partition_index, trajectory.scene, fingerprints, path
    )
