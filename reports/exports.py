"""Write a report's tables as CSV, Markdown and LaTeX files."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from reports import text_reports
from reports.run_format import CONTROLS, STRESS, TRACES
from reports.runs import build_episode_table, concat_setup_tables
from reports.table_formats import write_csv
from reports.tables import SetupResults

_COMPARISONS_FILE = "comparisons.csv"  # written first, so it identifies even a partial report
_COMPARISONS_HEADERS = (b"agent,model,other,other_model,episodes,", b"agent,other,episodes,wins,")
_EPISODE_FILES = {"episodes.csv": TRACES, "controls.csv": CONTROLS, "stress.csv": STRESS}
_SUMMARY_FILES = {
    _COMPARISONS_FILE: "comparisons",
    "summary.csv": "summary",
    "by_scene.csv": "by_scene",
    "by_distance.csv": "by_distance",
    "controls_summary.csv": "controls",
    "controls_comparisons.csv": "control_comparisons",
    "stress_summary.csv": "stress",
}
_TEXT_FILES = {"tables.md": text_reports.format_markdown, "tables.tex": text_reports.format_latex}
TABLE_FILES = *_EPISODE_FILES, *_SUMMARY_FILES, *_TEXT_FILES


def build_csv_tables(all_results: Sequence[SetupResults]) -> dict[str, pd.DataFrame]:
    """Return the contents of each CSV file by name. Controls and stress are omitted if empty."""
    tables = {
        name: concat_setup_tables([r.name_models(getattr(r, field)) for r in all_results])
        for name, field in _SUMMARY_FILES.items()
    }
    for name, part in _EPISODE_FILES.items():
        table = build_episode_table([results.setup for results in all_results], part)
        tables[name] = table if table["error"].notna().any() else table.drop(columns="error")
    return {n: t for n, t in tables.items() if len(t) or not n.startswith((CONTROLS, STRESS))}


def write_table_files(all_results: Sequence[SetupResults], output_directory: Path) -> None:
    """Write `TABLE_FILES`, and remove those of an earlier report that `all_results` lack."""
    tables = build_csv_tables(all_results)
    for name in (*_SUMMARY_FILES, *_EPISODE_FILES):
        if name in tables:
            write_csv(tables[name], output_directory / name)
        else:
            (output_directory / name).unlink(missing_ok=True)
    for name, format_report in _TEXT_FILES.items():
        (output_directory / name).write_text(format_report(all_results), "utf-8")


def has_report(directory: Path) -> bool:
    """Return whether `directory` holds a report of any release, even a partly written one."""
    if not (path := directory / _COMPARISONS_FILE).is_file():
        return False
    content = path.read_bytes()  # empty if the disk was full
    return not content or content.removeprefix(b"setup,").startswith(_COMPARISONS_HEADERS)
