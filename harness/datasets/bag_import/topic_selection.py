"""Choose the image, calibration and pose topics of a bag."""

import re
from collections.abc import Sequence

from harness.datasets.bag_import import contents
from harness.datasets.bag_import.contents import Topic
from harness.datasets.bag_import.tracks import MIN_FRAMES
from harness.deploy.onboard.image_decoding import VIDEO_REMEDY, describe_non_colour
from scenes.common.errors import UserError, require

_NON_COLOUR_TOPIC = re.compile("depth|infra|navwam/goal", re.IGNORECASE)
_VIDEO_TYPE = re.compile("FFMPEGPacket|theora_image_transport|CompressedVideo|H264")
_COMMANDED_POSE_TOPIC = re.compile("goal|initial_?pose|setpoint|target|waypoint", re.IGNORECASE)


def select_image_topic(topics: Sequence[Topic], requested: str | None) -> Topic:
    """Return the `requested` topic, or else the only colour topic."""
    available = [topic for topic in topics if topic.image_values]
    matching = _filter_by_name(topics, requested) if requested else topics
    reasons = {topic.name: _describe_unusable_images(topic) for topic in matching}
    usable = [topic for topic in matching if topic.image_values and not reasons[topic.name]]
    if not usable and any(reasons.values()):
        raise UserError(" ".join(f"{name}: {text}" for name, text in reasons.items() if text))
    _require_available(available, topics, contents.IMAGE_TYPES)
    if not requested:
        usable = [topic for topic in usable if not _NON_COLOUR_TOPIC.search(topic.name)]
        usable = _prefer_streams(usable)
        duplicates = [f"{topic.name}/compressed" for topic in usable]
        usable = [topic for topic in usable if topic.name not in duplicates]
    return _require_one(usable, available, "--image-topic")


def select_camera_info_topic(
    topics: Sequence[Topic], images: Topic, requested: str | None
) -> Topic | None:
    """Return the `requested` topic, or else the one that describes `images`, if any."""
    available = [topic for topic in topics if topic.calibrations]
    if requested == "":
        return None
    if requested:
        return _require_one(_filter_by_name(available, requested), available, "--camera-info-topic")
    base_name = images.name.removesuffix("/compressed")
    for namespace in (base_name.rpartition("/")[0], base_name):
        if siblings := _filter_by_name(available, f"{namespace}/camera_info"):
            return siblings[0]
    # A topic in the namespace of other images describes those, such as aligned depth.
    paired_names = {
        topic.name.partition("/compressed")[0].rpartition("/")[0] + "/camera_info"
        for topic in topics
        if topic.image_values
    }
    same_frame = [
        topic
        for topic in available
        if topic.frame_id == images.frame_id and topic.name not in paired_names
    ]
    return _require_one(same_frame, available, "--camera-info-topic") if same_frame else None


def select_pose_topic(topics: Sequence[Topic], requested: str | None, odom_frame: str) -> Topic:
    """Return the `requested` topic, or else by preference Odometry, /tf or a pose topic."""
    available = [topic for topic in topics if topic.pose_values]
    _require_available(available, topics, (contents.ODOMETRY_TYPE, *contents.POSE_TYPES, "/tf"))
    if requested:
        return _require_one(_filter_by_name(available, requested), available, "--odometry-topic")
    streams = [topic for topic in _prefer_streams(available) if "tf_static" not in topic.name]
    odometry = [topic for topic in streams if topic.message_type == contents.ODOMETRY_TYPE]
    transforms = [topic for topic in streams if topic.message_type in contents.TF_TYPES]
    odometry_transforms = [
        topic
        for topic in transforms
        if any(odom_frame.strip("/") in parent for parent, _ in topic.pose_values)
    ]
    poses = [
        topic
        for topic in streams
        if topic.message_type in contents.POSE_TYPES
        and not _COMMANDED_POSE_TOPIC.search(topic.name)
    ]
    candidates = odometry or odometry_transforms or poses or transforms
    return _require_one(candidates, available, "--odometry-topic")


def _describe_unusable_images(topic: Topic) -> str | None:
    if _VIDEO_TYPE.search(topic.message_type):
        return f"{topic.message_type} holds the packets of a video codec. {VIDEO_REMEDY}."
    if (
        topic.message_type in contents.IMAGE_TYPES
        and topic.invalid_count
        and not topic.image_values
    ):
        return f"All {topic.invalid_count:,} messages are empty or corrupt. Check its driver."
    if not topic.image_encodings:
        return None
    encoding = topic.image_encodings.most_common(1)[0][0]
    if encoding.startswith("mono16") and "depth" in topic.name.lower():
        return f"The image's encoding is '{encoding}', which is depth. Choose a colour topic."
    return describe_non_colour(encoding)


def _prefer_streams(topics: Sequence[Topic]) -> list[Topic]:
    """Return the `topics` with enough messages for a trajectory, or all if there is none."""
    return [topic for topic in topics if topic.message_count >= MIN_FRAMES] or list(topics)


def _filter_by_name(topics: Sequence[Topic], name: str) -> list[Topic]:
    return [topic for topic in topics if topic.name.strip("/") == name.strip("/")]


def _require_available(
    available: Sequence[Topic], topics: Sequence[Topic], types: Sequence[str]
) -> None:
    listing = ", ".join(f"{t.name} ({t.message_type}, {t.encoding})" for t in topics[:30])
    require(
        available,
        f"it has no valid {' or '.join(types)} messages, serialized as ros1 or cdr. Record or "
        f"convert such a topic. It has: {listing}",
    )


def _require_one(candidates: Sequence[Topic], available: Sequence[Topic], flag: str) -> Topic:
    names = " ".join(sorted(topic.name for topic in available)) or "it has none"
    require(len(candidates) == 1, f"choose one of its topics with {flag}: {names}")
    return candidates[0]
