"""Write a report: the self-contained HTML page, and the tables and figures beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from reports import (
    causes,
    conclusions,
    episode_browser,
    exports,
    failures,
    figures,
    formatting,
    style,
    text_reports,
)
from reports.display_tables import build_display_tables
from reports.embedded_files import EmbeddedFiles, build_import_map
from reports.run_format import METADATA_FILE, WRONG_GOAL, RunFormatError
from reports.runs import read_setups
from reports.tables import ALL_TIERS, SetupResults, analyse_setup
from reports.tiers import describe_tiers

PAGE_FILE = "report.html"
REPORT_FILES = PAGE_FILE, figures.FIGURES_DIRECTORY, *exports.TABLE_FILES
_WHOLE_REPORT_FILES = "episodes.csv", "controls.csv", "stress.csv", "tables.tex", "tables.md"


def write_report(run_directories: Sequence[Path], output_directory: Path) -> str:
    """Rebuild the report from the traces in `run_directories`, and return its terminal summary."""
    setups = read_setups(run_directories)
    _check_output_directory(run_directories, output_directory)
    all_results = [analyse_setup(setup) for setup in setups]
    output_directory.mkdir(parents=True, exist_ok=True)
    exports.write_table_files(all_results, output_directory)
    (output_directory / PAGE_FILE).write_text(_render_page(all_results, output_directory), "utf-8")
    return text_reports.format_plain_text(all_results)


def _check_output_directory(run_directories: Sequence[Path], directory: Path) -> None:
    """Allow overwriting only an earlier report, or the files of the single run being reported."""
    if {path.resolve() for path in run_directories} == {directory.resolve()}:
        return
    if (directory / METADATA_FILE).exists():
        raise RunFormatError(f"{directory} is a run, whose report would be lost. Change --out.")
    existing = [name for name in REPORT_FILES if (directory / name).exists()]
    if existing and not exports.has_report(directory):
        raise RunFormatError(f"{directory} contains an unrelated {existing[0]}. Change --out.")


def _render_page(all_results: Sequence[SetupResults], output_directory: Path) -> str:
    figures.remove_figures(output_directory)
    files, import_map = EmbeddedFiles(), build_import_map()
    names = [name for results in all_results for name in results.setup.agents]
    title = f"{formatting.join_names(list(dict.fromkeys(names)))} in closed loop"
    body = style.render_template(
        "results.html",
        title=title,
        sections=[
            _build_section(all_results, index, output_directory, files)
            for index in range(len(all_results))
        ],
        report_downloads=files.add_path_downloads(
            [output_directory / name for name in _WHOLE_REPORT_FILES]
        ),
        format_filter_link=_format_filter_link,
        formatting=formatting,
        conclusions=conclusions,
        causes=causes,
        outcome_rules=failures.OUTCOME_RULES,
        outcome_styles=figures.OUTCOME_STYLES,
        all_tiers=ALL_TIERS,
        wrong_goal=WRONG_GOAL,
    )
    text_bytes = len(body.encode()) + len(str(import_map))
    return style.render_template(
        PAGE_FILE,
        title=title,
        body=Markup(body),
        image_entries=episode_browser.pack_browser_data(all_results, files, text_bytes),
        files=files,
        import_map=import_map,
        outcome_styles=figures.OUTCOME_STYLES,
    )


def _build_section(
    all_results: Sequence[SetupResults], index: int, output_directory: Path, files: EmbeddedFiles
) -> dict[str, Any]:
    """Return the template context of set-up `index`, and add its downloads to `files`."""
    results, suffix = all_results[index], f"-setup{index + 1}" * (len(all_results) > 1)
    tables = build_display_tables(results, suffix)
    saved_figures = figures.draw_figures(results, output_directory, suffix)
    return {
        "results": results,
        "index": index + 1,
        "title": "".join(text_reports.format_setup_title(all_results, index)),
        "styles": results.setup.styles,
        "models": results.setup.models,
        "tiers": describe_tiers(results.episodes),
        "tables": tables,
        "table_downloads": {key: files.add_table_downloads(table) for key, table in tables.items()},
        "figures": saved_figures,
        "figure_downloads": {f.name: files.add_path_downloads(f.paths) for f in saved_figures},
    }


def _format_filter_link(setup_number: int, **filters: str) -> str:
    """Return a link that applies `filters`, which are keys of templates/scripts/url_state.js."""
    return "#" + urlencode({"setup": setup_number, **filters})
