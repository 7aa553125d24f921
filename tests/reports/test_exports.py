import io
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reports import exports, intervals, run_format, text_reports
from reports.display_tables import build_display_tables
from reports.formatting import format_agent_title, format_causes
from reports.runs import read_setups
from reports.tables import analyse_setup
from reports.task_metrics import TASK_METRICS, TaskMetric
from reports.tiers import describe_tiers

FORMAT_1 = Path(__file__).parent / "format1"
MODELS = {"navwam": "navwam-nano-scout", "nwm_cem": "nwm-nano + CEM", "random": "random"}


def analyse_runs(*run_directories):
    return [analyse_setup(setup) for setup in read_setups(run_directories)]


@pytest.fixture(scope="module")
def results(make_run):
    successes = {"navwam": [1] * 20 + [0] * 4, "random": [1, 0] * 12, "nwm_cem": [0] * 24}
    controls = [("random", "random", successes["random"]), ("navwam", "wrong_goal", [0] * 24)]
    run_directory = make_run(
        successes,
        controls=[*controls, ("forward", "forward", [0] * 24)],
        stress=[("navwam", "blur", 2.0, [0] * 24)],
        metadata={"agents": {agent: {"name": model} for agent, model in MODELS.items()}},
        rows={"goal_seen": 0, "time_limit_s": 30},
    )
    for path in run_format.list_trace_files(run_directory):
        rows = run_format.read_trace_file(path).to_pylist()
        failures = [row for row in rows if row["outcome"] == "collision"]
        for row, obstacle in zip(failures, ["side", "in_view", "side", "behind"] * 6):
            row.update(obstacle=obstacle, goal_seen=int(obstacle == "side"))
        run_format.write_traces(path, rows)
    return analyse_runs(run_directory)[0]


def test_every_table_names_the_model(results):
    csv_tables = exports.build_csv_tables([results])
    assert len(csv_tables) == 10
    for table in build_display_tables(results).values():
        assert ["navwam", MODELS["navwam"]] in [row[:2] for row in table.rows]
        csv_tables[table.name] = pd.read_csv(io.StringIO(table.format_csv()))
    for table in csv_tables.values():
        assert list(table.columns[:2]) == ["agent", "model"]
        assert list(table.model) == [MODELS.get(agent, agent) for agent in table.agent]
    pairs = csv_tables["controls_comparisons.csv"].query("agent == 'navwam'")
    assert set(pairs.other_model) == {"random", "forward", MODELS["navwam"]}
    assert re.search(r"\nnavwam +navwam-nano-scout ", text_reports.format_plain_text([results]))


def test_causes_are_summarised_per_agent(results):
    expected = "obstacle to the side 2, in view 1, behind 1; goal never seen in 2 of 4 failures"
    assert f"navwam: collision 4.\n  Causes: {expected}." in text_reports.format_plain_text(
        [results]
    )
    header, first, *_ = build_display_tables(results)["causes"].rows
    assert header[3:] == ["Failures", "In view", "To the side", "Behind", "Goal never seen"]
    assert first[3:] == ["4", "1", "2", "1", "2"]


def test_causes_of_an_earlier_release_are_unknown():
    (old,) = analyse_runs(FORMAT_1)
    assert old.episodes[["obstacle", "goal_seen", "contact_x"]].isna().all(axis=None)
    assert old.summary[["obstacle_side_count", "goal_unseen_failures"]].isna().all(axis=None)
    assert "causes" not in build_display_tables(old) and not any(map(format_causes, old.ranking))


def test_replay_frames_of_an_earlier_release_are_read(make_run):
    (path,) = run_format.list_trace_files(make_run({"a": [0]}))
    (row,) = pq.read_table(path).to_pylist()
    frames = [
        {key: f[key] for key in ("step", "view", "predicted", "future")} for f in row["frames"]
    ]
    pq.write_table(pa.Table.from_pylist([row | {"frames": frames}]), path)
    assert run_format.read_trace_file(path)["frames"].to_pylist() == [row["frames"]]


def test_control_that_also_ran_as_an_agent_has_one_p_value(results):
    main, control = (
        table.set_index(["agent", "other"])
        for table in (results.comparisons, results.control_comparisons)
    )
    pd.testing.assert_series_equal(main.loc["navwam", "random"], control.loc["navwam", "random"])
    ahead, behind = main.loc["random", "nwm_cem"], control.loc["nwm_cem", "random"]
    assert (behind.p_holm, behind.losses) == (ahead.p_holm, ahead.wins)
    assert (behind.gap, behind.gap_low) == (-ahead.gap, -ahead.gap_high)


def test_tiers_are_defined_unless_the_episodes_contradict_the_definition(results):
    assert "- ahead: The goal is 2\N{EN DASH}5 m away" in text_reports.format_markdown([results])
    imported = results.episodes.assign(tier="far")
    assert describe_tiers(imported) == {"far": "Its goals are 3.0\N{EN DASH}3.0 m from the start."}


def test_task_metric_reaches_every_summary(make_run, monkeypatch):
    monkeypatch.setitem(
        TASK_METRICS, "gap_m", TaskMetric("Gap (m)", intervals.compute_mean_interval)
    )
    schema = run_format._SCHEMA.append(pa.field("gap_m", pa.float64()))  # as built at import
    monkeypatch.setattr(run_format, "_SCHEMA", schema)
    all_results = analyse_runs(make_run({"a": [1, 0]}, rows={"gap_m": 1.5}))
    tables = exports.build_csv_tables(all_results)
    assert set(tables["episodes.csv"].gap_m) == set(tables["summary.csv"].gap_m) == {1.5}
    assert "Gap (m): a 1.50" in text_reports.format_plain_text(all_results)
    assert "tab:task-metrics" in text_reports.format_latex(all_results)


def test_latex_has_labels_counts_and_readable_names(results):
    latex = text_reports.format_latex([results, results])
    labels = re.findall(r"\\label\{(.*)\}", latex)
    assert len(set(labels)) == len(labels) == latex.count("24 episodes in 6 scenes, paper") == 16
    assert "NWM + CEM & nwm-nano + CEM" in latex and "ahead (n = 12)" in latex
    assert "Scout, run as navwam & navwam-nano-scout" in latex and r"\_" not in latex


@pytest.mark.parametrize(
    ("label", "expected"),
    [("navwam@2s", "NavWAM 2s"), ("vint (old)", "ViNT (old)"), ("my_agent@1", "my_agent@1")],
)
def test_agent_title_keeps_variant_and_run(label, expected):
    assert format_agent_title(label, "navwam-nano") == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_unusual_names_and_long_tables(results, make_run, tmp_path):
    name = "[1]*" + "".join(map(chr, [*range(33, 48), *range(0xA1, 0x180)])) + r"<\x>^_{|}~模型"
    run_directory = make_run({name: [1, 0] * 30}, scenes=60, tiers=["a_b & 模型"])
    tables = build_display_tables(*analyse_runs(run_directory), "-unusual")
    body = [text_reports.format_latex([results]), *(t.format_latex() for t in tables.values())]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    document = "\n".join([preamble, *body, r"Table~\ref{tab:success}\end{document}"])
    (tmp_path / "paper.tex").write_text(document, "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    assert "tab:metrics-by-scene-unusual-2" in (tmp_path / "paper.aux").read_text("utf-8")
