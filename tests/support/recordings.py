"""Small recordings in the real-robot formats. Frame n's image is grey level 8 * n."""

import math
import pickle
from pathlib import Path

import numpy as np
from PIL import Image

RELEASED_DATASET = Path(__file__).parents[1] / "policies" / "dataset1"  # written by release 0.1.0


def make_arc_poses(frame_count=16, step_m=0.2, turn_rad=0.1, start=(3.0, -2.0, 2.9)):
    """Return odometry (x, y, yaw) that alternates translation and rotation, with wrapped yaw."""
    poses = [start]
    for _ in range(frame_count - 1):
        x, y, yaw = poses[-1]
        poses.append((x + step_m * math.cos(yaw), y + step_m * math.sin(yaw), yaw + turn_rad))
    poses = np.array(poses)
    poses[:, 2] = np.angle(np.exp(1j * poses[:, 2]))
    return poses


def decode_frame_index(view):
    return round(float(np.mean(view)) / 8)


def write_gnm(directory, poses, protocol=4, **overrides):
    directory.mkdir(parents=True)
    record = {"position": poses[:, :2], "yaw": poses[:, 2], **overrides}
    (directory / "traj_data.pkl").write_bytes(pickle.dumps(record, protocol))
    for frame in range(len(poses)):
        Image.new("RGB", (16, 12), (8 * frame % 256,) * 3).save(directory / f"{frame}.jpg")
    return directory


def write_step_metadata(directory, step_s=0.25):
    (directory / "dataset.yaml").write_text(f"step_s: {step_s}\n")
    return directory


def write_sit(directory, poses, camera=4):
    image_directory = directory / "cam_img" / str(camera) / "data_undist"
    for path in (image_directory, directory / "ego_trajectory"):
        path.mkdir(parents=True)
    for frame, (x, y, yaw) in enumerate(poses):
        cos, sin = math.cos(yaw), math.sin(yaw)
        matrix = [cos, -sin, 0, x, sin, cos, 0, y, 0, 0, 1, 0.4, 0, 0, 0, 1]
        (directory / "ego_trajectory" / f"{frame}.txt").write_text(",".join(map(str, matrix)))
        Image.new("RGB", (16, 10), (8 * frame % 256,) * 3).save(image_directory / f"{frame}.png")
    return directory
