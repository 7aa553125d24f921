"""People and moved furniture in a closed-loop run's traces, CSV files and tables."""

import numpy as np
import pandas as pd
import pytest

from harness import closed_loop
from reports.run_format import STRESS, list_trace_files, read_traces

pytestmark = pytest.mark.usefixtures("in_process_pool")


def test_run_reports_obstacle_contacts_and_resumes_exactly(box_room, tmp_path, monkeypatch):
    flags = closed_loop.Flags(
        scenes=str(box_room(3, 7)),
        sim="embedded",
        agent=("forward", "oracle"),
        tiers=("ahead",),
        episodes=8,
        stress=("people=8", "moved_furniture=1"),
        workers=1,
        out=tmp_path,
    )
    closed_loop.main(flags)
    episodes = pd.read_csv(tmp_path / "stress.csv")
    assert episodes.loc[episodes.agent == "oracle", "success"].all()
    people = episodes[episodes.stress == "people"]
    hits = people[people.obstacle == "person"]
    assert len(hits) and (hits.outcome == "collision").all() and (hits.closest_person_m == 0).all()
    assert (hits.contact_bearing_deg.abs() <= 90).all() and (people.obstacle_count == 8).all()
    assert (people.closest_person_m[people.success == 1] > 0).all()
    assert set(episodes.stress[episodes.obstacle == "furniture"]) == {"moved_furniture"}
    assert pd.read_csv(tmp_path / "stress_summary.csv").obstacle_person_count.sum() == len(hits)
    summary = (tmp_path / "tables.md").read_text()
    assert "Closest person (m)" in summary and "Hit: person" in summary

    columns = ["stress", "poses", "obstacle_poses", "obstacle_shapes", "obstacle", "last_views"]
    traces = read_traces(tmp_path, columns, STRESS)
    for row in traces[traces.stress == "people"].itertuples():
        assert np.stack(row.obstacle_poses).shape == (len(row.poses), 8 * 4)
    for path in list_trace_files(tmp_path, STRESS)[::2]:
        path.unlink()
    monkeypatch.setattr("reports.page.write_report", lambda *_: "")
    closed_loop.main(flags)
    pd.testing.assert_frame_equal(read_traces(tmp_path, columns, STRESS), traces, check_exact=True)
