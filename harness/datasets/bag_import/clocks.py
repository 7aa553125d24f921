"""Put images and poses on one timeline, although stamps are missing, jump or use other clocks.

Header stamps give the capture times. Recording times, which include transport delays, only reveal
which stamps are invalid and how two clocks relate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from harness.datasets.bag_import.contents import RECORDING_TIME, SEQUENCE, STAMP
from harness.datasets.bag_import.import_log import ImportLog
from harness.datasets.bag_import.tracks import MIN_FRAMES

_JITTER_S = 0.05
_MIN_JUMP_S = 0.15
_MIN_RESET_S = 0.5  # of the recording time, backwards
_MAX_STAMP_RESOLUTION_S = 0.5
_MAX_LATENCY_S = 1.0  # a larger offset between two topics is an offset between their clocks
_OUTLIER_WINDOW, _SMOOTHING_WINDOW, _RATE_WINDOW = 9, 31, 200  # messages


class Stream(NamedTuple):
    """The valid messages of a topic."""

    rows: np.ndarray  # stamps increase within an epoch
    epochs: list[np.ndarray]  # row indices between discontinuities of the clock
    is_stamped: bool  # otherwise the stamps are copies of the recording times
    has_resets: bool  # the recording time repeats, as after a simulator's reset

    @property
    def period_s(self) -> float:
        return _measure_period_s(self.rows[:, STAMP])


class Segment(NamedTuple):
    """Row indices of images and poses, with their times on a common clock."""

    image_indices: np.ndarray
    image_times_s: np.ndarray
    pose_indices: np.ndarray
    pose_times_s: np.ndarray


def select_times(
    image_rows: np.ndarray, pose_rows: np.ndarray, clock: str | None
) -> list[np.ndarray]:
    """Return copies of both arrays, in which the column that is not to be used copies the other."""
    tables = [image_rows.copy(), pose_rows.copy()]
    starts_s, ends_s = ([f(rows[:, RECORDING_TIME]) for rows in tables] for f in (np.min, np.max))
    # A converter may write a constant recording time, or write one topic after the other.
    use_stamps = clock == "header" or (not clock and max(starts_s) >= min(ends_s))
    for rows in tables:
        if clock == "recording":
            rows[:, STAMP] = rows[:, RECORDING_TIME]
        elif use_stamps:
            rows[:, RECORDING_TIME] = rows[:, STAMP]
    return tables


def clean_stream(rows: np.ndarray, topic: str, log: ImportLog) -> Stream:
    """Return `rows` without zero, repeated and outlying stamps, split where the clock jumps."""
    has_resets = _has_resets(rows[:, RECORDING_TIME])
    if not has_resets:
        rows = rows[np.argsort(rows[:, RECORDING_TIME], kind="stable")]
    is_stamped = _has_usable_stamps(rows[:, STAMP])
    if is_stamped:
        rows = _drop_rows(rows, rows[:, STAMP] <= 0, f"zero stamp on {topic}", log)
    else:
        log.notes.append(f"The stamps on {topic} are unset or too coarse: used recording times")
        rows[:, STAMP] = rows[:, RECORDING_TIME]
    is_repeated = np.diff(rows[:, STAMP], prepend=-np.inf) == 0
    rows = _drop_rows(rows, is_repeated, f"repeated stamp on {topic}", log)
    period_s, rate = _measure_period_s(rows[:, STAMP]), _measure_rate(rows)
    is_outlier = _find_outliers(rows, period_s, rate)
    rows = _drop_rows(rows, is_outlier, f"out-of-order stamp on {topic}", log)
    gaps_s, recorded_gaps_s = np.diff(rows[:, STAMP]), np.diff(rows[:, RECORDING_TIME])
    is_jump = (gaps_s < -_JITTER_S) | (recorded_gaps_s < -_MIN_RESET_S)
    is_jump |= np.minimum(gaps_s - period_s, gaps_s - rate * recorded_gaps_s) > _MIN_JUMP_S
    if is_jump.any():
        log.notes.append(f"The clock of {topic} jumps {is_jump.sum():,} time(s)")
    epochs = np.split(np.arange(len(rows)), np.flatnonzero(is_jump) + 1)
    epochs = [epoch[np.unique(rows[epoch, STAMP], return_index=True)[1]] for epoch in epochs]
    return Stream(rows, [epoch for epoch in epochs if len(epoch) > 1], is_stamped, has_resets)


def align_streams(images: Stream, poses: Stream, log: ImportLog) -> list[Segment]:
    """Return a segment for each period in which neither clock jumps."""
    pairs = list(_pair_epochs(images, poses))
    offsets_s = [_measure_offset_s(images.rows[i], poses.rows[p]) for i, p in pairs]
    # The smallest offset is the difference in latency, unless the clocks never agree.
    latency_s = min(offsets_s, key=abs, default=0)
    if abs(latency_s) > _MAX_LATENCY_S or not images.is_stamped or _is_ahead(images, poses):
        latency_s = 0
    segments = []
    for (image_indices, pose_indices), offset_s in zip(pairs, offsets_s, strict=True):
        image_rows, pose_rows = images.rows[image_indices], poses.rows[pose_indices]
        image_times_s, pose_times_s = image_rows[:, STAMP], pose_rows[:, STAMP]
        thirds = np.array_split(image_rows, 3)
        drift_s = _measure_offset_s(thirds[2], pose_rows) - _measure_offset_s(thirds[0], pose_rows)
        if abs(offset_s - latency_s) > _MIN_JUMP_S or abs(drift_s) > _MAX_LATENCY_S:
            log.notes.append(
                "Images and poses have different clocks, and were aligned by their recording "
                "times. If one topic was only recorded late, give --clock header"
            )
            # A clock that is faster or slower than the recorder's is a simulator's, and is right.
            if abs(_measure_rate(image_rows) - 1) > abs(_measure_rate(pose_rows) - 1) + 0.1:
                pose_times_s = _convert_stamps(pose_rows, image_rows) - latency_s
            else:
                image_times_s = _convert_stamps(image_rows, pose_rows) + latency_s
        segments.append(Segment(image_indices, image_times_s, pose_indices, pose_times_s))
    return segments


def _drop_rows(rows: np.ndarray, mask: np.ndarray, description: str, log: ImportLog) -> np.ndarray:
    log.count_skipped(description, mask.sum())
    return rows[~mask]


def _measure_period_s(stamps_s: np.ndarray) -> float:
    gaps_s = np.diff(stamps_s)
    return float(np.median(gaps_s[gaps_s > 0])) if (gaps_s > 0).any() else np.inf


def _measure_rate(rows: np.ndarray) -> float:
    """Return the stamps' seconds per second of recording time."""
    span = max(min(len(rows) // 4, _RATE_WINDOW), 1)
    gaps_s = rows[span:] - rows[:-span]
    gaps_s = gaps_s[(gaps_s[:, RECORDING_TIME] > 0) & (gaps_s[:, STAMP] > 0)]
    return float(np.median(gaps_s[:, STAMP] / gaps_s[:, RECORDING_TIME])) if len(gaps_s) else 1.0


def _has_resets(times_s: np.ndarray) -> bool:
    """Return whether two runs of `times_s` overlap, as opposed to being stored out of order."""
    runs = np.split(times_s, np.flatnonzero(np.diff(times_s) < -_JITTER_S) + 1)
    spans = np.array(sorted((run[0], run[-1]) for run in runs if len(run) > _OUTLIER_WINDOW))
    return len(spans) > 1 and bool((spans[1:, 0] < spans[:-1, 1]).any())


def _has_usable_stamps(stamps_s: np.ndarray) -> bool:
    valid_s = stamps_s[stamps_s > 0]
    distinct_s = np.unique(valid_s)
    is_repeating = len(distinct_s) < 0.7 * len(valid_s)
    is_coarse = is_repeating and _measure_period_s(distinct_s) > _MAX_STAMP_RESOLUTION_S
    return len(valid_s) > len(stamps_s) / 2 and not is_coarse


def _find_outliers(rows: np.ndarray, period_s: float, rate: float) -> np.ndarray:
    """Return the mask of stamps that contradict both their neighbours and their recording time."""
    stamps_s = rows[:, STAMP]
    if len(rows) < _OUTLIER_WINDOW:
        return np.zeros(len(rows), bool)
    lags_s = rate * (rows[:, RECORDING_TIME] - rows[0, RECORDING_TIME]) - stamps_s
    stamp_errors_s, lag_errors_s = (
        np.abs(values - median_filter(values, _OUTLIER_WINDOW, mode="mirror"))
        for values in (stamps_s, lags_s)
    )
    tolerance_s, half_window = max(_JITTER_S, period_s / 2), _OUTLIER_WINDOW // 2
    for end in (slice(half_window + 1), slice(-half_window - 1, None)):
        # At either end even regular stamps differ from their median.
        gaps_s = np.diff(stamps_s[end])
        stamp_errors_s[end] *= gaps_s.min() < 0 or gaps_s.max() > period_s + _MAX_LATENCY_S
    return (stamp_errors_s > 0) & (lag_errors_s > tolerance_s)


def _pair_epochs(images: Stream, poses: Stream) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices of each image epoch and pose epoch, where they overlap."""
    column = SEQUENCE if images.has_resets or poses.has_resets else RECORDING_TIME
    margin = int(2 * _MAX_LATENCY_S / poses.period_s) + 2  # covers the images' latency
    pose_keys = [poses.rows[epoch, column] for epoch in poses.epochs]
    starts, ends = (np.array([f(keys) for keys in pose_keys]) for f in (np.min, np.max))
    for image_epoch in images.epochs:
        keys = np.maximum.accumulate(images.rows[image_epoch, column])
        for index in range(ends.searchsorted(keys[0]), starts.searchsorted(keys[-1], "right")):
            # Images that arrive after the last pose may have been captured before it.
            start = keys.searchsorted(starts[index]) if index else 0
            stop = keys.searchsorted(ends[index], "right") if index + 1 < len(ends) else len(keys)
            if stop - start >= MIN_FRAMES:
                pose_epoch = poses.epochs[index]
                first, last = pose_keys[index].searchsorted([keys[start], keys[stop - 1]])
                yield image_epoch[start:stop], pose_epoch[max(first - margin, 0) : last + margin]


def _measure_offset_s(image_rows: np.ndarray, pose_rows: np.ndarray) -> float:
    """Return the median of an image's stamp minus that of a pose recorded at the same time."""
    pose_stamps_s = _interpolate_linearly(
        image_rows[:, RECORDING_TIME], pose_rows[:, RECORDING_TIME], pose_rows[:, STAMP]
    )
    return float(np.median(image_rows[:, STAMP] - pose_stamps_s))


def _is_ahead(images: Stream, poses: Stream) -> bool:
    """Return whether only the images are stamped in the future, which no latency explains."""
    image_lag_s, pose_lag_s = (
        np.median(stream.rows[:, RECORDING_TIME] - stream.rows[:, STAMP])
        for stream in (images, poses)
    )
    return bool(image_lag_s < -_MIN_JUMP_S and pose_lag_s > -_JITTER_S)


def _convert_stamps(rows: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
    """Return the stamps of `rows` on the clock of `reference_rows`."""
    return _interpolate_linearly(
        _smooth_recording_times(rows),
        _smooth_recording_times(reference_rows),
        reference_rows[:, STAMP],
    )


def _smooth_recording_times(rows: np.ndarray) -> np.ndarray:
    """Return the recording times without transport jitter."""
    elapsed_s = (rows[:, STAMP] - rows[0, STAMP]) / _measure_rate(rows)
    window = min(_SMOOTHING_WINDOW, len(rows) - 1) | 1
    return elapsed_s + median_filter(rows[:, RECORDING_TIME] - elapsed_s, window, mode="reflect")


def _interpolate_linearly(x: np.ndarray, known_x: np.ndarray, known_y: np.ndarray) -> np.ndarray:
    """Return np.interp's values, extrapolated with the mean slope."""
    known_x = np.maximum.accumulate(known_x)
    slope = np.ptp(known_y) / max(np.ptp(known_x), 1e-9)
    return np.interp(x, known_x, known_y) + slope * (x - np.clip(x, known_x[0], known_x[-1]))
