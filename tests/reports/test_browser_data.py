"""What the page embeds when a run exceeds the size budgets."""

import base64
import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

from reports import embedded_files, episode_browser, run_format
from reports.embedded_files import EmbeddedFiles
from reports.runs import read_setups
from reports.tables import analyse_setup

FAILURE_COUNT = 20


def _pack_results(results):
    """Return the set-up's index, its results, the image entries and the embedded size."""
    files = EmbeddedFiles()
    entries = episode_browser.pack_browser_data([results], files, text_bytes=0)
    index = json.loads(zlib.decompress(base64.b64decode(files.contents["browser-index"])))
    (setup,) = index["setups"]
    rows = [result for episode in setup["episodes"] for result in episode["results"]]
    return setup, rows, list(map(json.loads, entries)), files.size_bytes + len("".join(entries))


@pytest.fixture(scope="module")
def results(make_run):
    """Two agents that alternate success and failure. The first two episodes have replays."""
    run_directory, rng = make_run({"a": [1, 0] * 10, "b": [1, 0] * 10}), np.random.default_rng(0)
    view = run_format.encode_thumbnail(rng.integers(0, 256, (112, 112, 3), np.uint8))
    frames = [{"step": step, "view": view} for step in range(5)]
    for path in run_format.list_trace_files(run_directory):
        traces = run_format.read_trace_file(path).to_pylist()
        for trace in traces[:2]:
            trace.update(goal_view=view, frames=frames)
        for trace in traces[1::2]:
            trace.update(goal_thumbnail=view, last_views=frames[2:])
        run_format.write_traces(path, traces)
    return analyse_setup(*read_setups([run_directory])), 4 * len(view) / 3 + 200


@pytest.mark.parametrize(
    ("budget_images", "view_counts", "widths_px", "replayed_outcomes"),
    [
        (100, {3}, {112}, ["collision", "collision", "success", "success"]),
        (84, {3}, {112}, ["collision", "collision"]),
        (50, {1, 3}, {112}, []),
        (8, {1}, {64, 112}, []),
    ],
)
def test_budget_goes_to_failures_first(
    results, monkeypatch, budget_images, view_counts, widths_px, replayed_outcomes
):
    results, image_bytes = results
    for name in ("_MAX_PAGE_BYTES", "_MAX_REPLAY_PAGE_BYTES"):
        monkeypatch.setattr(episode_browser, name, budget_images * image_bytes)
    _, rows, entries, size_bytes = _pack_results(results)
    failures = [row for row in rows if row["outcome"] != "success"]
    assert len(failures) == FAILURE_COUNT and size_bytes <= budget_images * image_bytes
    assert {len(entries[row["lastViews"] - 1]) for row in failures} == view_counts
    goals = [base64.b64decode(entries[row["goalImage"] - 1].partition(",")[2]) for row in failures]
    assert {Image.open(io.BytesIO(goal)).width for goal in goals} == widths_px
    assert sorted(row["outcome"] for row in rows if "replay" in row) == replayed_outcomes


def test_results_and_paths_are_subsampled_to_budgets(results, monkeypatch):
    limits = {"MAX_RESULTS": 20, "_MAX_PATH_POINTS": 100}
    for name, limit in (limits | {"_MAX_PAGE_BYTES": 0, "_MAX_REPLAY_PAGE_BYTES": 0}).items():
        monkeypatch.setattr(episode_browser, name, limit)
    setup, rows, entries, _ = _pack_results(results[0])
    assert (len(setup["episodes"]), setup["isSampled"], entries) == (10, True, [])
    expected_tracks = [(10, True)] * 2 + [(8, False)] * 18  # a replayed result keeps every pose
    assert [(row["track"][1], "hasOmittedViews" in row) for row in rows] == expected_tracks


def test_oversized_download_is_not_embedded(monkeypatch):
    monkeypatch.setattr(embedded_files, "_MAX_DOWNLOAD_BYTES", 100)
    files, content = EmbeddedFiles(), np.random.default_rng(0).bytes(200)
    assert not files.add_download("large.csv", content).is_embedded
    assert files.add_download("small.csv", content[:10]).is_embedded
    assert list(files.contents) == ["small.csv"]
