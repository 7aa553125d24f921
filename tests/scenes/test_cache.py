import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from scenes import cache

_HOLD_LEASE = """
import sys
from scenes.cache import get_cached_directory
file = get_cached_directory("test", "leased", lambda d: (d / "a").write_bytes(bytes(1000))) / "a"
print(file, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NAVWAM_CACHE", str(tmp_path))
    monkeypatch.setenv("NAVWAM_CACHE_GB", "0.0000045")


def create_entry(key):
    """Return the name of an entry of 1,000 bytes, so that no lease remains."""

    def write_file(directory):
        (directory / "nested").mkdir()
        (directory / "nested" / "a").write_bytes(bytes(1000))

    return str(cache.get_cached_directory("test", key, write_file))


def measure_cache_bytes():
    files = (cache.get_cache_root() / "entries").rglob("*")
    return sum(file.stat().st_size for file in files if file.is_file())


def test_entry_is_built_once_and_a_failed_build_is_retried():
    with pytest.raises(ZeroDivisionError):
        cache.get_cached_directory("test", 0, lambda directory: 1 / 0)
    entry = create_entry(0)
    assert str(cache.get_cached_directory("test", 0, lambda directory: 1 / 0)) == entry


def test_limit_holds_after_each_of_many_new_entries():
    for key in range(150):
        assert os.path.isdir(create_entry(key))
        assert min(key + 1, 4) * 1000 <= measure_cache_bytes() <= 4500


def test_least_recently_used_entry_is_evicted():
    entries = [create_entry(key) for key in range(4)]
    for age_s, entry in enumerate(reversed(entries)):
        os.utime(entry, (0, 1000 - age_s))
    create_entry(0)
    create_entry(4)
    assert list(map(os.path.isdir, entries)) == [True, False, True, True]


def test_paths_and_arrays_hold_their_entries_until_released(monkeypatch):
    monkeypatch.setenv("NAVWAM_CACHE_GB", "0")
    file = cache.get_cached_directory("test", "path", lambda d: (d / "a").write_text("a")) / "a"
    view = cache.get_cached_arrays("arrays", 0, lambda: {"a": np.arange(9)})["a"][2:]
    cache.hash_file(file)
    create_entry(0)
    assert file.read_text() == "a" and any(cache.get_cache_root().glob("entries/arrays-*"))
    unpickled = pickle.loads(pickle.dumps(file))
    assert unpickled == file
    del file, view
    create_entry(1)
    assert not unpickled.exists() and measure_cache_bytes() == 1000


def test_another_process_holds_its_entry_until_it_is_killed(monkeypatch):
    monkeypatch.setenv("NAVWAM_CACHE_GB", "0")
    command = [sys.executable, "-c", _HOLD_LEASE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        file = process.stdout.readline().strip()
        create_entry(0)
        assert os.path.isfile(file)
        process.kill()
    create_entry(1)
    assert not os.path.exists(file)


def test_abandoned_draft_is_evicted_and_a_corrupt_size_record_is_rebuilt(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cache.get_cached_directory("test", "a", lambda d: (d / "a").write_bytes(bytes(9000)) / 0)
    (tmp_path / "size").write_text("12")
    create_entry(0)
    assert measure_cache_bytes() == 1000


@pytest.mark.parametrize(("limit", "is_kept"), [("20GB", True), ("", True), (" 0 gb", False)])
def test_cache_limit_accepts_a_unit_suffix(monkeypatch, limit, is_kept):
    monkeypatch.setenv("NAVWAM_CACHE_GB", limit)
    entry = create_entry(0)
    create_entry(1)
    assert os.path.isdir(entry) == is_kept
