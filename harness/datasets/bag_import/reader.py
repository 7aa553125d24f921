"""Read trajectories from a ROS 1, ROS 2 or MCAP bag, without ROS."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.datasets.bag_import import clocks, topic_selection
from harness.datasets.bag_import.containers.storage import stage_files
from harness.datasets.bag_import.contents import SEQUENCE, read_topic, scan_bag
from harness.datasets.bag_import.conventions import (
    get_image_rotation_deg,
    mirror_axes_name,
    name_axes,
    to_planar_poses,
)
from harness.datasets.bag_import.discovery import list_storage_files
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.pose_source import read_pose_source
from harness.datasets.bag_import.tracks import BagTrack, find_pose_outliers, find_tracks
from harness.datasets.bag_import.transforms import TransformTree
from harness.datasets.bag_import.turn_check import TurnCheck
from harness.datasets.bag_import.views import ViewDecoder, decode_tracks
from policies.datasets.trajectory import Trajectory, to_world_poses
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot


def read_bag(
    path: Path, name: str, options: BagOptions, robot: Robot, log: ImportLog
) -> Iterator[Trajectory]:
    """Yield the bag's trajectories. If UserError follows, those already yielded are invalid."""
    try:
        listed_files = list_storage_files(path)
        log.notes += [f"{file.name} is missing" for file in listed_files if not file.exists()]
        with stage_files([file for file in listed_files if file.exists()]) as files:
            yield from _read_files(files, name, options, robot, log)
    except OSError as error:
        raise UserError(f"it cannot be read ({error}).") from error


def _read_files(
    files: Sequence[Path], name: str, options: BagOptions, robot: Robot, log: ImportLog
) -> Iterator[Trajectory]:
    topics, corrupt_count = scan_bag(files)
    require(
        topics,
        "it cannot be read: it is empty, corrupt from its start, or not a ROS 1 bag, an MCAP "
        "file or a rosbag2 database. Copy or record it again.",
    )
    log.count_skipped("corrupt or truncated region of the file", corrupt_count)
    images = topic_selection.select_image_topic(topics, options.image_topic)
    info = topic_selection.select_camera_info_topic(topics, images, options.camera_info_topic)
    poses = topic_selection.select_pose_topic(topics, options.odometry_topic, options.odom_frame)
    for topic in filter(None, (images, info, poses)):
        log.count_skipped(f"empty or invalid message on {topic.name}", topic.invalid_count)
    source = read_pose_source(poses, TransformTree(topics), images.frame_id, options, log)
    image_rows, pose_rows = clocks.select_times(images.get_image_rows(), source.rows, options.clock)
    image_stream = clocks.clean_stream(image_rows, images.name, log)
    pose_stream = clocks.clean_stream(pose_rows, poses.name, log)
    require(
        image_stream.epochs and pose_stream.epochs,
        f"{images.name} or {poses.name} has too few messages with increasing times.",
    )
    source = source._replace(rows=pose_stream.rows)
    planar, axes = to_planar_poses(source, pose_stream.period_s, options, log)
    tracks = _plan_tracks(image_stream, pose_stream, planar, options, log)
    require(
        tracks,
        f"{images.name} and {poses.name} do not overlap for enough steps of motion. If the "
        f"camera is slower than {1 / options.step:g} Hz, raise --step; if the robot is faster "
        f"than {options.max_speed:g} m/s, raise --max-speed.",
    )
    rotation_deg: int | None = options.image_rotation
    if rotation_deg is None:
        rotation_deg = get_image_rotation_deg(source, axes)
    decoder = ViewDecoder(images, info, rotation_deg, options, robot, log)
    turn_check, trajectory_count = TurnCheck(robot), 0
    for track_poses, jpegs in decode_tracks(tracks, read_topic(files, images), decoder):
        turn_check.add_trajectory(track_poses, jpegs)
        yield Trajectory(f"{name}_{trajectory_count}", to_world_poses(track_poses), jpegs)
        trajectory_count += 1
    require(trajectory_count, f"{images.name} has too few usable images. {decoder.first_error}")
    decoder.validate_bit_depth()
    require(
        not turn_check.is_mirrored,
        f"the images turn opposite to {poses.name} in {turn_check.mirrored_count} of "
        f"{turn_check.mirrored_count + turn_check.agreeing_count} sampled turns. If the poses "
        f"have an inverted vertical axis, as in NED, give --pose-axes "
        f"{mirror_axes_name(name_axes(axes))}. If the images are upside down, give "
        f"--image-rotation {(rotation_deg + 180) % 360}.",
    )


def _plan_tracks(
    images: clocks.Stream,
    poses: clocks.Stream,
    planar: np.ndarray,
    options: BagOptions,
    log: ImportLog,
) -> list[BagTrack]:
    """Return tracks whose images are sequence numbers. `planar` has a pose for each of `poses`."""
    tracks = []
    for segment in clocks.align_streams(images, poses, log):
        times_s, segment_poses = segment.pose_times_s, planar[segment.pose_indices]
        is_valid = ~find_pose_outliers(times_s, segment_poses, options.max_speed)
        log.count_skipped("outlying pose", (~is_valid).sum())
        order = segment.image_times_s.argsort()
        sequences = images.rows[segment.image_indices[order], SEQUENCE].astype(int)
        for track in find_tracks(
            segment.image_times_s[order],
            times_s[is_valid],
            segment_poses[is_valid],
            options.step,
            options.max_speed,
        ):
            tracks.append(track._replace(images=sequences[track.images]))
    return tracks
