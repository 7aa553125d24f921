import contextlib
import shutil
import sqlite3
import struct
from compression import zstd

import numpy as np
import pytest

from harness.datasets.bag_import.containers import records as record_limits
from harness.datasets.bag_import.discovery import find_bags
from scenes.common.errors import UserError
from tests.support import bags


@pytest.fixture(scope="module")
def records():
    return bags.generate_drive()


def read_only_bag(path):
    (bag,) = find_bags([path])
    return bags.read_trajectories(bag)


def write_file(directory, name, codec, records):
    """Return one storage file with several chunks."""
    if name.endswith(".mcap"):
        return bags.write_mcap(directory / name, records, codec=codec)
    bag = bags.write_bag(directory / name, records, codec, chunk_bytes=8000)
    return next(bag.glob("*.db3*")) if bag.is_dir() else bag


STORAGE_FORMATS = [
    *[("a.bag", codec) for codec in (None, "BZ2", "LZ4")],
    *[("a.mcap", codec) for codec in (None, "", "lz4", "zstd")],
    *[("sqlite", codec) for codec in (None, "MESSAGE")],
]


@pytest.mark.parametrize(("name", "codec"), STORAGE_FORMATS)
def test_storage_file_is_read(tmp_path, records, name, codec):
    trajectories, log = read_only_bag(write_file(tmp_path, name, codec, records))
    bags.assert_matches_drive(trajectories, 25)
    assert "Skipped" not in log


@pytest.mark.parametrize("name", ["sqlite", "mcap"])
@pytest.mark.parametrize("compression", ["FILE", "MESSAGE"])
def test_ros2_bag_is_read_with_any_metadata(tmp_path, records, name, compression):
    bag = bags.write_bag(tmp_path / name, records, compression)
    metadata_path = bag / "metadata.yaml"
    for path in (bag, metadata_path, next(bag.glob(f"{name}*"))):
        bags.assert_matches_drive(read_only_bag(path)[0], 25)
    metadata_path.write_text("{ truncated")
    bags.assert_matches_drive(read_only_bag(bag)[0], 25)
    metadata_path.unlink()
    bags.assert_matches_drive(read_only_bag(bag)[0], 25)


def test_mcap_with_ros1_profile_is_read(tmp_path, records):
    bag = bags.write_mcap(tmp_path / "a.mcap", records, "ros1", "lz4")
    bags.assert_matches_drive(read_only_bag(bag)[0], 25)


def test_split_files_form_one_trajectory_and_a_missing_one_is_reported(tmp_path, records):
    bag = tmp_path / "run"
    bag.mkdir()
    paths = [bags.write_mcap(bag / f"run_{i}.mcap", records[17 * i :][:17]) for i in range(12)]
    paths[3].with_suffix(".mcap.zstd").write_bytes(zstd.compress(paths[3].read_bytes()))
    trajectories, log = read_only_bag(tmp_path)
    bags.assert_matches_drive(trajectories, 25)
    assert "Skipped" not in log
    names = [path.name for path in paths]
    text = f"rosbag2_bagfile_information: {{relative_file_paths: {names}}}"
    (bag / "metadata.yaml").write_text(text)
    paths[-1].unlink()
    assert "run_11.mcap is missing" in read_only_bag(tmp_path)[1]


@pytest.mark.parametrize("codec", [None, "LZ4"])
def test_active_ros1_bag_is_read_including_its_open_chunk(tmp_path, records, codec):
    path = bags.write_bag(tmp_path / "a.bag", records, codec)
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.index(b"index_pos=") + 10, 0)
    size_offset = data.index(b"size=") + 5
    (stored_bytes,) = struct.unpack_from("<I", data, size_offset + 4)
    struct.pack_into("<II", data, size_offset, 0, 0)
    path.rename(tmp_path / "a.bag.active").write_bytes(data[: size_offset + stored_bytes * 9 // 10])
    trajectories, log = read_only_bag(tmp_path)
    bags.assert_matches_drive(trajectories, 10)
    assert "Skipped 1 x corrupt or truncated region" in log


def test_write_ahead_log_is_read_without_modifying_the_bag(tmp_path, records):
    path, copy = write_file(tmp_path, "sqlite", None, records), tmp_path / "interrupted #1"
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT * FROM messages").fetchall()
        database.executescript("DELETE FROM messages; PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        database.commit()
        shutil.copytree(path.parent, copy)
    contents = {file: file.read_bytes() for file in copy.iterdir()}
    bags.assert_matches_drive(read_only_bag(copy)[0], 25)
    assert contents == {file: file.read_bytes() for file in copy.iterdir()}


@pytest.mark.parametrize(("name", "codec"), STORAGE_FORMATS)
def test_reading_resumes_after_a_corrupt_region_and_stops_at_truncation(
    tmp_path, records, name, codec
):
    path = write_file(tmp_path, name, codec, records)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 4 // 5])
    trajectories, log = read_only_bag(path)
    assert sum(map(len, trajectories)) >= 10 and "Skipped" in log
    if (name, codec) != ("a.mcap", None):  # without chunks, there is no header to resume at
        start, size_bytes = len(data) * 3 // 5, 4200 if name == "sqlite" else len(data) // 20
        path.write_bytes(data[:start] + b"\xff" * size_bytes + data[start + size_bytes :])
        trajectories, log = read_only_bag(path)
        assert trajectories[0].view(0).mean() < 2 and "Skipped" in log
        assert trajectories[-1].view(-1).mean() > 5 * bags.LEVELS_PER_S


@pytest.mark.parametrize(("name", "codec"), [*STORAGE_FORMATS, ("sqlite", "FILE")])
def test_random_corruption_gives_finite_poses_or_user_error(tmp_path, records, name, codec):
    path = write_file(tmp_path, name, codec, records[:70])
    original, random = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    imported_count = 0
    for trial in range(8):
        data = original[: random.integers(len(original)) if trial % 4 == 0 else None].copy()
        data[random.integers(len(data), size=trial)] = random.integers(256, size=trial)
        path.write_bytes(data.tobytes())
        with contextlib.suppress(UserError):
            assert all(np.isfinite(t.poses).all() for t in read_only_bag(path)[0])
            imported_count += 1
    assert imported_count or codec


@pytest.mark.parametrize("codec", ["", "lz4", "zstd"])
def test_chunk_over_the_size_limit_is_skipped(tmp_path, records, monkeypatch, codec):
    monkeypatch.setattr(record_limits, "MAX_RECORD_BYTES", 100_000)
    oversized = bags.Record(bags.EPOCH_S, "/cloud", "sensor_msgs/msg/PointCloud2", bytes(100_001))
    bag = bags.write_mcap(tmp_path / "a.mcap", [oversized, *records], codec=codec, chunk_size=1)
    trajectories, log = read_only_bag(bag)
    bags.assert_matches_drive(trajectories, 25)
    assert "Skipped 1 x corrupt" in log


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs", "not a ROS 1 bag"),
        (b"#ROSRECORD V1.2\n", "rosbag fix"),
        (b"#ROSBAG V2.0\n\x24\0\0\0\x20\0\0\0encryptor=rosbag/AesCbcEncryptor", "rosbag decrypt"),
    ],
)
def test_unsupported_file_raises_with_its_remedy(tmp_path, data, message):
    (tmp_path / "a.bag").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_only_bag(tmp_path)
