import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import reports
from reports import table_formats
from reports.page import write_report
from reports.run_format import RunFormatError

FORMAT_1 = Path(__file__).parent / "format1"  # as release 0.1.0 wrote it


def test_format_1_run_produces_full_report(command, tmp_path):
    stdout = command("report", FORMAT_1, "--out", tmp_path)
    assert "100.0% (2/2)" in stdout and str(tmp_path / "report.html") in stdout
    old, new = (
        pd.read_csv(run_directory / "episodes.csv") for run_directory in (FORMAT_1, tmp_path)
    )
    pd.testing.assert_frame_equal(old, new[old.columns])
    assert (tmp_path / "report.html").read_text("utf-8").count("data:image/webp") == 2
    for name in ("success", "outcomes", "distance", "latency"):
        assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "Forward" in "".join(
            ElementTree.parse(tmp_path / f"figures/{name}.svg").getroot().itertext()
        )


def test_names_are_escaped_in_every_file(make_run, no_figures):
    agent, scene, tier = "=1+1", "@x;=cmd|'a'!A0", r"\input{x}_$&%#<b>"
    run_directory = make_run(
        {agent: [1, 0], "</script><i>\x1b[2J": [0, 0]}, scenes=[scene], tiers=[tier]
    )
    assert "\x1b" not in write_report([run_directory], run_directory)
    for path in run_directory.glob("*.csv"):
        for delimiter in ",;":
            rows = csv.reader(path.read_text("utf-8").splitlines(), delimiter=delimiter)
            assert not any(cell.startswith(("=", "@")) for row in rows for cell in row), path
    page, tex, md = (
        (run_directory / n).read_text("utf-8") for n in ("report.html", "tables.tex", "tables.md")
    )
    assert "</script><i>" not in page and "#<b>" not in page
    assert r"\textbackslash{}input\{x\}\_\$\&\%\#\textless{}b" in tex and r"\input" not in tex
    assert r"\\input{x}\_\$\&%\#\<b\>" in md
    assert set(reports.load(run_directory).scene) == {scene}


def test_csv_keeps_negative_numbers_and_missing_text(tmp_path):
    table_formats.write_csv(pd.DataFrame({"a": ["-x", None], "b": [-1.5, 2]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["a,b", "'-x,-1.5", ",2"]


def test_report_handles_run_without_traces(make_run):
    run_directory = make_run({"a": []}, metadata={"complete": False})
    shutil.rmtree(run_directory / "traces")
    assert "No episode has been finished" in write_report([run_directory], run_directory)
    assert reports.load(run_directory).empty and pd.read_csv(run_directory / "summary.csv").empty


def test_report_overwrites_only_report_files(make_run, no_figures, tmp_path):
    with_controls = make_run({"a": [1]}, controls=[("random", "random", [0])])
    without_controls = make_run({"b": [1]})
    with pytest.raises(RunFormatError, match="is a run"):
        write_report([with_controls, without_controls], without_controls)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(RunFormatError, match=r"contains an unrelated summary\.csv"):
        write_report([without_controls], tmp_path)

    output_directory = tmp_path / "out"
    write_report([with_controls], output_directory)
    assert (output_directory / "controls.csv").exists()
    (output_directory / "figures").mkdir()
    for name in ("stress-blur.svg", "mine.svg"):
        (output_directory / "figures" / name).touch()
    write_report([without_controls], output_directory)
    assert not list(output_directory.glob("controls*")) and [
        p.name for p in output_directory.glob("*/*")
    ] == ["mine.svg"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("traces/01.parquet", "PAR1", r"01\.parquet is damaged"),
        ("floors/0.json", "{", r"0\.json is damaged"),
        ("run.json", "[]", "damaged"),
        ("run.json", json.dumps({"format_version": 1, "settings": {}}), "not a closed-loop run"),
        ("run.json", json.dumps({"format_version": 3}), "Upgrade"),
    ],
)
def test_corrupt_run_error_names_file(make_run, no_figures, name, content, message):
    run_directory = make_run({"a": [1]})
    (run_directory / name).write_text(content)
    with pytest.raises(RunFormatError, match=message):
        write_report([run_directory], run_directory)


def test_runs_with_and_without_flops_are_reported_together(make_run, no_figures, tmp_path):
    specs = {"a": {"name": "a", "flops": 2e9}, "b": {"name": "b", "flops": None}}
    later_run = make_run({"a": [1], "b": [0]}, metadata={"agents": specs})
    write_report([Path(__file__).parent / "format1", later_run], tmp_path)
    flops = pd.read_csv(tmp_path / "summary.csv").groupby("agent")["flops"].max()
    assert flops.dropna().to_dict() == {"a": 2e9} and len(flops) == 4


def test_csv_accepts_none_and_nan_in_text_column(tmp_path):
    table = pd.DataFrame({"text": [None, float("nan"), "=1"], "number": [1, 2, 3]}, dtype=object)
    table_formats.write_csv(table, tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text() == "text,number\n,1\n,2\n'=1,3\n"


def test_interrupted_report_can_be_rewritten(make_run, no_figures, tmp_path):
    runs = [make_run({"a": [1]}), make_run({"b": [0]})]
    write_report(runs, tmp_path)
    for path in set(tmp_path.iterdir()) - {tmp_path / "comparisons.csv"}:
        path.unlink()
    write_report(runs, tmp_path)
    assert (tmp_path / "report.html").is_file()
    (tmp_path / "comparisons.csv").write_text("a user's own table")
    with pytest.raises(RunFormatError, match="contains an unrelated"):
        write_report(runs, tmp_path)


def test_load_rejects_directory_without_run_metadata(tmp_path):
    with pytest.raises(RunFormatError, match=r"has no run\.json"):
        reports.load(tmp_path)
