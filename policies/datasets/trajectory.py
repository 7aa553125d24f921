"""One trajectory, independent of its storage format."""

import hashlib
import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from scenes.common.errors import UserError
from scenes.robot.bit_depth import convert_to_rgb
from scenes.robot.frames import to_body

VIEW_PX = 224
CAMERA_ASPECT = 4 / 3


class UnreadableTrajectory(NamedTuple):
    """A trajectory that was skipped. The caller that reads a dataset reports these."""

    name: str
    reason: str


class UnreadableError(UserError):
    """One trajectory is corrupt; the rest of its dataset may be valid."""


@dataclass(frozen=True, eq=False)
class Trajectory:
    name: str  # unique in its dataset
    poses: np.ndarray  # (T, 4) float64 in the world frame: x, y, z, yaw
    images: Sequence[bytes | str]  # encoded, or a camera's files; may be empty with images=False
    goal_text: str | None = None  # describes the last frame
    scene: str | None = None  # this and scene_fingerprint: simulated data only
    scene_fingerprint: str | None = None
    # Simulated data only. (T, ...) each: geodesic_m, action (T, H, 3), perturbed, depth_mm,
    # room_mm, and range_mm where the dataset has it. A GNM export of it has only perturbed.
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.poses)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the path, which survives renaming, resized images and our own exports."""
        path = self.poses[:, [0, 2]].astype("<f4") + np.float32(0)  # -0.0 becomes 0.0
        return hashlib.sha256(path.tobytes()).hexdigest()[:16]

    @property
    def training_fingerprint(self) -> str:
        """What a checkpoint records as trained on: the scene if it is known, else the path."""
        return self.scene_fingerprint or self.fingerprint

    def compute_distance_m(self, frames: np.ndarray | int, goals: np.ndarray | int) -> np.ndarray:
        """Return distances from `frames` to `goals`: geodesic if labelled, else Euclidean."""
        if "geodesic_m" in self.labels:
            return np.abs(self.labels["geodesic_m"][frames] - self.labels["geodesic_m"][goals])
        return np.linalg.norm(self.poses[frames, :3] - self.poses[goals, :3], axis=-1)

    def find_segments(self) -> list[range]:
        """Return frame ranges split after each perturbed frame, so none spans a perturbation."""
        perturbed = self.labels.get("perturbed", np.zeros(len(self), bool))
        starts = (np.flatnonzero(perturbed[:-1]) + 1).tolist()
        return [range(*bounds) for bounds in itertools.pairwise([0, *starts, len(self)])]

    def slice_frames(self, frames: range) -> Trajectory:
        """Return the slice `frames`, with the goal text only if it includes the last frame."""
        rows = slice(frames.start, frames.stop)
        return replace(
            self,
            poses=self.poses[rows],
            images=self.images[rows],
            goal_text=self.goal_text if frames.stop == len(self) else None,
            labels={name: label[rows] for name, label in self.labels.items()},
        )

    def view(self, frame: int, size_px: int | None = None) -> np.ndarray:
        """Return (size_px, size_px, 3) uint8. Defaults: as stored if simulated, else 224."""
        image = self.decode_frame(frame)
        if size_px or isinstance(self.images[frame], str):
            image = image.resize((size_px or VIEW_PX,) * 2, Image.Resampling.BILINEAR)
        return np.asarray(image)

    def decode_frame(self, frame: int) -> Image.Image:
        """Return `frame` at its stored resolution. Files are centre-cropped to 4:3, as in NWM."""
        source = self.images[frame]
        try:
            file = source if isinstance(source, str) else io.BytesIO(source)
            with Image.open(file, formats=["JPEG", "PNG", "WEBP"]) as stored:
                image = convert_to_rgb(stored)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            description = source if isinstance(source, str) else f"the image of frame {frame}"
            raise UnreadableError(f"{description} cannot be decoded ({error})") from error
        if not isinstance(source, str):
            return image
        width = min(image.width, round(image.height * CAMERA_ASPECT))
        height = min(image.height, round(image.width / CAMERA_ASPECT))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def motion(self) -> np.ndarray:
        """Return the (T, 3) body-frame increment after each frame. The last is zero."""
        return to_body(self.poses, np.concatenate([self.poses[1:], self.poses[-1:]]))


def to_world_poses(planar: np.ndarray) -> np.ndarray:
    """Return world poses (T, 4) for `planar` odometry (T, 3): x forward, y left and yaw."""
    return np.column_stack([-planar[:, 1], np.zeros(len(planar)), -planar[:, 0], planar[:, 2]])


def to_odometry(poses: np.ndarray) -> np.ndarray:
    """Return planar odometry (T, 3) for world `poses`, discarding the height."""
    return np.column_stack([-poses[:, 2], -poses[:, 0], poses[:, 3]])
