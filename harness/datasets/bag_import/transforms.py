"""Look up transforms in a bag's /tf and /tf_static."""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

from harness.datasets.bag_import.contents import (
    POSITION,
    QUATERNION,
    RECORDING_TIME,
    TF_TYPES,
    Topic,
)

_RIGID_TOLERANCE_M, _RIGID_TOLERANCE_RAD = 0.02, 0.05

type _Link = tuple[np.ndarray, bool]  # rows, and whether the path traverses the link backwards


class TransformTree:
    def __init__(self, topics: Sequence[Topic]) -> None:
        self._links: dict[str, dict[str, _Link]] = defaultdict(dict)
        for topic in topics:
            if topic.message_type in TF_TYPES:
                for (parent, child), rows in topic.get_pose_rows().items():
                    self._links[parent][child] = rows, False
                    self._links[child][parent] = rows, True

    def list_frames(self) -> list[str]:
        return list(self._links)

    def find_rigid_transform(self, parent: str, child: str) -> RigidTransform | None:
        """Return the pose of `child` in `parent` if only constant links join them, else None."""
        path = self._find_path(parent, child)
        if path is None or not all(_is_constant(rows) for rows, _ in path):
            return None
        transform = RigidTransform.identity()
        for rows, is_inverse in path:
            link = to_transforms(rows[-1])
            transform = transform * (link.inv() if is_inverse else link)
        return transform

    def compose_rows(self, parent: str, child: str) -> np.ndarray | None:
        """Return the poses of `child` in `parent`, or None if the frames are not connected.

        The times are those of the link that moves most often. Other links hold their last value.
        """
        path = self._find_path(parent, child)
        if not path:
            return None
        clock_rows = max((rows for rows, _ in path), key=_count_translations)
        transform = RigidTransform.identity()
        for rows, is_inverse in path:
            if rows is not clock_rows:
                rows = rows[np.argsort(rows[:, RECORDING_TIME], kind="stable")]
                latest = rows[:, RECORDING_TIME].searchsorted(
                    clock_rows[:, RECORDING_TIME], "right"
                )
                rows = rows[np.maximum(latest - 1, 0)]
            link = to_transforms(rows)
            transform = transform * (link.inv() if is_inverse else link)
        return replace_poses(clock_rows, transform)

    def _find_path(self, source: str, target: str) -> list[_Link] | None:
        paths: dict[str, list[_Link]] = {source: []}
        queue = deque([source])
        while queue and target not in paths:
            frame = queue.popleft()
            for neighbour, link in self._links.get(frame, {}).items():
                if neighbour not in paths:
                    paths[neighbour] = [*paths[frame], link]
                    queue.append(neighbour)
        return paths.get(target)


def to_transforms(rows: np.ndarray) -> RigidTransform:
    rotations = Rotation.from_quat(rows[..., QUATERNION])
    return RigidTransform.from_components(rows[..., POSITION], rotations)


def replace_poses(rows: np.ndarray, transforms: RigidTransform) -> np.ndarray:
    """Return a copy of `rows` with the poses `transforms`."""
    times = rows[:, : POSITION.start]
    return np.column_stack([times, transforms.translation, transforms.rotation.as_quat()])


def _is_constant(rows: np.ndarray) -> bool:
    cosines = np.abs(rows[:, QUATERNION] @ rows[0, QUATERNION])
    norms = np.linalg.norm(rows[:, QUATERNION], axis=1)
    is_rotating = (cosines / norms / norms[0]).min() < np.cos(_RIGID_TOLERANCE_RAD / 2)
    return not is_rotating and np.ptp(rows[:, POSITION], axis=0).max() < _RIGID_TOLERANCE_M


def _count_translations(rows: np.ndarray) -> tuple[int, int]:
    """Return the number of position changes, and the row count to break ties."""
    return int(np.diff(rows[:, POSITION], axis=0).any(1).sum()), len(rows)
