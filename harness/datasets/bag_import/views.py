"""The second pass over a bag: decode the images that its tracks need."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.datasets.bag_import.containers.records import SerializedMessage
from harness.datasets.bag_import.contents import Topic, deserialize_message
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.options import BagOptions
from harness.datasets.bag_import.tracks import MIN_FRAMES, BagTrack
from harness.deploy.onboard.camera_model import CameraModel, crop_to_view, read_camera_model
from harness.deploy.onboard.image_decoding import decode_pixels
from scenes.common.errors import UserError, require
from scenes.robot.bit_depth import reduce_to_8_bits
from scenes.robot.images import encode_jpeg
from scenes.robot.profiles import Robot

_MAX_UNSCALED_BITS = 14  # 16-bit images that never exceed it come from a sensor with fewer bits

type _Frame = tuple[np.ndarray, bytes]  # a planar pose and a JPEG


class ViewDecoder:
    def __init__(
        self,
        images: Topic,
        info: Topic | None,
        rotation_deg: int,
        options: BagOptions,
        robot: Robot,
        log: ImportLog,
    ) -> None:
        self._quarter_turns = rotation_deg // 90
        if self._quarter_turns % 2:
            robot = replace(robot, hfov_deg=robot.vfov_deg, vfov_deg=robot.hfov_deg)
        if rotation_deg:
            log.notes.append(f"Rotated the images by {rotation_deg} degrees, anticlockwise")
        self._topic_name, self._options, self._robot, self._log = images.name, options, robot, log
        self._cameras = [
            (sequence, camera)
            for sequence, message in (info.calibrations if info else [])
            if (camera := read_camera_model(message, images.name))
        ]
        if not self._cameras:
            log.notes.append(
                f"{images.name} has no calibration: assumed the robot's field of view, undistorted"
            )
        self._peak_level = 0  # of 16-bit images
        self.first_error = ""

    def decode_view(self, serialized: SerializedMessage) -> bytes | None:
        """Return the image as a JPEG of the robot's view, or None if invalid."""
        try:
            pixels = decode_pixels(deserialize_message(serialized))
            if pixels.dtype == np.uint16:
                self._peak_level = max(self._peak_level, int(pixels.max()))
            image = reduce_to_8_bits(pixels, self._options.bit_depth or 16)
            view = crop_to_view(
                image, self._get_camera(serialized.sequence), self._robot, self._options.image_fit
            )
        except UserError as error:
            self.first_error = self.first_error or str(error)
            self._log.count_skipped(f"unusable image on {self._topic_name} ({self.first_error})")
            return None
        return encode_jpeg(np.rot90(view, self._quarter_turns))

    def validate_bit_depth(self) -> None:
        bit_count = self._peak_level.bit_length()
        require(
            self._options.bit_depth or not 0 < bit_count <= _MAX_UNSCALED_BITS,
            f"the 16-bit images on {self._topic_name} never exceed {self._peak_level}, and would "
            f"be nearly black. Give the sensor's --bit-depth, probably "
            f"{max(bit_count + bit_count % 2, 8)}, or --bit-depth 16 if the scene was dark.",
        )

    def _get_camera(self, sequence: int) -> CameraModel | None:
        """Return the last calibration before the message `sequence`, or else the first."""
        count = bisect.bisect(self._cameras, sequence, key=lambda entry: entry[0])
        return self._cameras[max(count - 1, 0)][1] if self._cameras else None


def decode_tracks(
    tracks: Sequence[BagTrack], messages: Iterable[SerializedMessage], decoder: ViewDecoder
) -> Iterator[tuple[np.ndarray, list[bytes]]]:
    """Yield planar poses and JPEGs. A track is split at a frame with no valid candidate."""
    decoded: dict[int, dict[int, _Frame | None]] = {}
    for track_index, frame, candidates in _group_candidates(tracks, messages):
        track = tracks[track_index]
        poses = dict(zip(track.images[frame].tolist(), track.poses[frame], strict=True))
        views = ((poses[message.sequence], decoder.decode_view(message)) for message in candidates)
        frames = decoded.setdefault(track_index, {})
        frames[frame] = next(((pose, jpeg) for pose, jpeg in views if jpeg), None)
        if len(frames) == len(track.images):
            del decoded[track_index]
            yield from _split_at_missing([frames[key] for key in sorted(frames)])


def _group_candidates(
    tracks: Sequence[BagTrack], messages: Iterable[SerializedMessage]
) -> Iterator[tuple[int, int, list[SerializedMessage]]]:
    """Yield each track index and frame with its candidate messages, once the last has been read."""
    pending = deque(
        sorted(
            (max(sequences), track_index, frame, sequences)
            for track_index, track in enumerate(tracks)
            for frame, sequences in enumerate(track.images.tolist())
        )
    )
    required = {sequence for *_, sequences in pending for sequence in sequences}
    buffered: dict[int, SerializedMessage] = {}
    for message in itertools.chain(messages, [None]):
        if message and message.sequence in required:
            buffered[message.sequence] = message
        while pending and (not message or pending[0][0] <= message.sequence):
            _, track_index, frame, sequences = pending.popleft()
            yield track_index, frame, [buffered.pop(key) for key in sequences if key in buffered]


def _split_at_missing(frames: list[_Frame | None]) -> Iterator[tuple[np.ndarray, list[bytes]]]:
    for _, group in itertools.groupby(frames, bool):
        if len(run := list(filter(None, group))) >= MIN_FRAMES:
            yield np.array([pose for pose, _ in run]), [jpeg for _, jpeg in run]
