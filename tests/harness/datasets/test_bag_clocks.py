import numpy as np
import pytest

from tests.support import bags
from tests.support.bags import EPOCH_S


def create_clock(offset_s=EPOCH_S, rate=1, jump_s=0):
    """Return a clock that jumps by `jump_s` after 3 s."""
    return lambda time_s: offset_s + rate * time_s + jump_s * (time_s > 3.01)


def create_glitch(stamp_s):
    """Return a clock that gives `stamp_s` for the one message at 3 s."""
    return lambda time_s: stamp_s if time_s == 3 else EPOCH_S + time_s


def read_drive(tmp_path, records, **options):
    return bags.read_trajectories(bags.write_mcap(tmp_path / "drive.mcap", records), **options)


UNSET, SIMULATED, HALF_SPEED = create_clock(0, 0), create_clock(0), create_clock(rate=2)
CONTINUOUS_CLOCKS = {
    "latency": {"image_latency_s": 0.4},
    "simulation": {"image_stamp": SIMULATED, "pose_stamp": SIMULATED, "recording_time": HALF_SPEED},
    "unstamped images": {"image_stamp": UNSET},
    "unstamped poses": {"pose_stamp": UNSET, "image_latency_s": 0.3},
    "no stamps": {"image_stamp": UNSET, "pose_stamp": UNSET},
    "frozen stamps": {"image_stamp": create_clock(rate=0)},
    "whole seconds": {"image_stamp": lambda time_s: EPOCH_S + int(time_s)},
    "camera uptime": {"image_stamp": create_clock(500)},
    "camera ahead": {"image_stamp": create_clock(EPOCH_S + 0.6)},
    "unstamped images in simulation": {
        "image_stamp": UNSET,
        "pose_stamp": SIMULATED,
        "recording_time": HALF_SPEED,
    },
    "simulated poses only": {
        "image_stamp": HALF_SPEED,
        "pose_stamp": SIMULATED,
        "recording_time": HALF_SPEED,
    },
    "simulated images only": {
        "image_stamp": SIMULATED,
        "pose_stamp": HALF_SPEED,
        "recording_time": HALF_SPEED,
    },
    "constant recording time": {"recording_time": UNSET},
    "fast conversion": {"recording_time": create_clock(rate=0.01)},
    "recorder jumps forwards": {"recording_time": create_clock(jump_s=100)},
}


@pytest.mark.parametrize("name", CONTINUOUS_CLOCKS)
def test_images_get_the_pose_of_their_capture_time(tmp_path, name):
    trajectories, _ = read_drive(tmp_path, bags.generate_drive(**CONTINUOUS_CLOCKS[name]))
    bags.assert_matches_drive(trajectories)


@pytest.mark.parametrize("clock", ["image_stamp", "pose_stamp"])
@pytest.mark.parametrize("stamp_s", [0, 5, EPOCH_S + 2.5, EPOCH_S + 3.4, 2e9])
def test_one_wrong_stamp_costs_one_message(tmp_path, clock, stamp_s):
    trajectories, log = read_drive(tmp_path, bags.generate_drive(**{clock: create_glitch(stamp_s)}))
    bags.assert_matches_drive(trajectories, 25)
    assert log.count("Skipped") == 1 and "Skipped 1 x " in log


@pytest.mark.parametrize("jump_s", [-1000, -2, -0.4, 0.5, 1000])
@pytest.mark.parametrize(
    "clocks",
    [
        ["image_stamp"],
        ["pose_stamp"],
        ["image_stamp", "pose_stamp"],
        ["image_stamp", "pose_stamp", "recording_time"],
    ],
    ids="+".join,
)
def test_clock_jump_splits_the_trajectory(tmp_path, clocks, jump_s):
    records = bags.generate_drive(**dict.fromkeys(clocks, create_clock(jump_s=jump_s)))
    bags.assert_matches_drive(read_drive(tmp_path, records)[0], count=2)


@pytest.mark.parametrize("jump_s", [-100, -2])
def test_backwards_jump_of_the_recorder_splits_the_trajectory(tmp_path, jump_s):
    records = bags.generate_drive(recording_time=create_clock(jump_s=jump_s))
    bags.assert_matches_drive(read_drive(tmp_path, records)[0], count=2)


def test_duplicate_messages_are_counted(tmp_path):
    records = [record for record in bags.generate_drive() for _ in range(2)]
    trajectories, log = read_drive(tmp_path, records)
    bags.assert_matches_drive(trajectories)
    assert "Skipped 121 x repeated stamp on /odom" in log


@pytest.mark.parametrize("order", ["by topic", "shuffled"])
def test_file_order_does_not_matter(tmp_path, order):
    records = sorted(bags.generate_drive(), key=lambda record: record.topic)
    if order == "shuffled":
        np.random.default_rng(0).shuffle(records)
    bags.assert_matches_drive(read_drive(tmp_path, records)[0])


def test_bursts_of_transport_delay_do_not_move_stamps(tmp_path):
    records = bags.generate_drive(
        recording_time=lambda time_s: EPOCH_S + np.ceil(time_s / 0.7) * 0.7
    )
    trajectories, log = read_drive(tmp_path, records)
    bags.assert_matches_drive(trajectories, 25)
    assert "Skipped" not in log


def test_clock_option_overrides_the_alignment(tmp_path):
    late_records = bags.generate_drive(image_latency_s=1.5)
    assert "--clock header" in read_drive(tmp_path, late_records)[1]
    bags.assert_matches_drive(read_drive(tmp_path, late_records, clock="header")[0])
    offset_records = bags.generate_drive(image_stamp=create_clock(EPOCH_S - 0.6))
    bags.assert_matches_drive(read_drive(tmp_path, offset_records, clock="recording")[0])
