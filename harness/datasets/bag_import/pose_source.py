"""Extract the robot's poses from a topic, moved to its base frame where /tf allows."""

import re
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import RigidTransform

from harness.datasets.bag_import.contents import TF_TYPES, Topic
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.transforms import TransformTree, replace_poses, to_transforms
from scenes.common.errors import UserError, require

BASE_FRAME = re.compile(r"(^|[/_])base(_link|_footprint)?$")
_MIN_MAJORITY = 0.9  # of a topic's messages; the remainder have stray frame IDs


class PoseSource(NamedTuple):
    rows: np.ndarray  # (N, 10), with the columns in contents.py
    world_frame: str
    child_frame: str
    camera_rotation: np.ndarray | None  # (3, 3): the camera's optical frame in the child frame


def read_pose_source(
    topic: Topic, tree: TransformTree, camera_frame: str, options: BagOptions, log: ImportLog
) -> PoseSource:
    """Return the poses on `topic`. `camera_frame` is the frame ID of the images."""
    base_frame = (options.base_frame or "").strip("/")
    if topic.message_type in TF_TYPES:
        world, child, rows = _select_tf_link(topic, tree, options.odom_frame.strip("/"), base_frame)
    else:
        world, child, rows = _select_frames(topic, options.odom_frame.strip("/"), base_frame, log)
    # --pose-axes describes the frame that the user sees in the messages.
    if base_frame or not (options.pose_axes or BASE_FRAME.search(child)):
        bases = [base_frame] if base_frame else filter(BASE_FRAME.search, tree.list_frames())
        for base in sorted(bases, key=lambda frame: not frame.endswith("base_link")):
            if base != child and (mount := tree.find_rigid_transform(child, base)) is not None:
                log.notes.append(f"Transformed the poses of {child} to {base} with /tf")
                rows, child = replace_poses(rows, to_transforms(rows) * mount), base
                break
    camera: RigidTransform | None = None
    if "optical" in camera_frame.lower():  # other frames of a camera have no reliable convention
        camera = tree.find_rigid_transform(child, camera_frame)
    return PoseSource(rows, world, child, None if camera is None else camera.rotation.as_matrix())


def _select_tf_link(
    topic: Topic, tree: TransformTree, odom_frame: str, base_frame: str
) -> tuple[str, str, np.ndarray]:
    links = list(topic.pose_values)
    worlds = {odom_frame} & set(tree.list_frames())
    worlds = worlds or {parent for parent, _ in links if odom_frame in parent}  # robot1/odom
    if base_frame:
        candidates = [(world, base_frame) for world in worlds]
    else:
        candidates = [link for link in links if link[0] in worlds]
        candidates = [link for link in candidates if BASE_FRAME.search(link[1])] or candidates
        if len(candidates) == 1 and "odom" in candidates[0][1]:  # map to odom: follow the chain
            world, odom = candidates[0]
            candidates = [(world, child) for parent, child in links if parent == odom] or candidates
    rows = tree.compose_rows(*candidates[0]) if len(candidates) == 1 else None
    if rows is None:
        raise UserError(
            "choose the robot's transform with --odom-frame and --base-frame. "
            f"{topic.name} has: {', '.join(map(' to '.join, links))}"
        )
    return *candidates[0], rows


def _select_frames(
    topic: Topic, odom_frame: str, base_frame: str, log: ImportLog
) -> tuple[str, str, np.ndarray]:
    """Return the frames and rows of one publisher, since several may share a topic."""
    groups = topic.get_pose_rows()
    total_count = sum(map(len, groups.values()))
    candidates = [key for key, rows in groups.items() if len(rows) >= _MIN_MAJORITY * total_count]
    candidates = candidates or [key for key in groups if key[1] == base_frame] or list(groups)
    if len(candidates) > 1 and len({child for _, child in candidates}) == 1:
        candidates = [key for key in candidates if key[0] == odom_frame]
    require(
        len(candidates) == 1,
        f"{topic.name} mixes frames. Choose with --odom-frame and --base-frame: "
        f"{', '.join(map(' to '.join, groups))}",
    )
    rows = groups[candidates[0]]
    log.count_skipped(f"message with other frame IDs on {topic.name}", total_count - len(rows))
    return *candidates[0], rows
