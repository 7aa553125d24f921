"""The self-contained HTML page of an offline evaluation."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from reports import formatting
from reports.embedded_files import Download, EmbeddedFiles, build_import_map
from reports.intervals import ALPHA
from reports.offline import figures, scores
from reports.paired_tests import run_paired_test
from reports.style import list_figure_paths, render_template, to_data_uri, to_standalone_svg
from reports.table_formats import DisplayTable

PAGE_FILE = "report.html"
_EXAMPLE_COUNT = 8
_VIEW_PX = 192
_TURN_DEG = 30


@dataclass(frozen=True)
class OfflineResults:
    metadata: dict[str, Any]
    episodes: pd.DataFrame
    control_episodes: pd.DataFrame
    summary: pd.DataFrame
    control_summary: pd.DataFrame


class ExampleEpisode(NamedTuple):
    episode_id: str
    views: dict[str, np.ndarray]  # by caption


def select_examples(episodes: pd.DataFrame) -> list[str]:
    """Return a representative sample of ids, evenly spaced in the first agent's ATE ranking."""
    longest = episodes[episodes["horizon"] == episodes["horizon"].max()]
    rows = longest[longest["agent"] == longest["agent"].iloc[0]]
    ranks = np.unique(np.linspace(0, len(rows) - 1, _EXAMPLE_COUNT).round().astype(int))
    return rows.sort_values("ate_m", kind="stable")["episode_id"].iloc[ranks].tolist()


def write_page(directory: Path, results: OfflineResults, examples: list[ExampleEpisode]) -> None:
    episodes, controls = results.episodes, results.control_episodes
    horizons = sorted(episodes["horizon"].unique())
    agent_rows, control_rows = (t[t["horizon"] == horizons[-1]] for t in (episodes, controls))
    styles, files = figures.assign_styles([*results.metadata["agents"]]), EmbeddedFiles()
    stems = {name: directory / "figures" / name for name in ("error", "sweep")}
    growth = figures.plot_error_growth(agent_rows, control_rows, styles, stems["error"])
    sweep = figures.plot_candidate_sweep(results.summary, styles, stems["sweep"])
    score_table = scores.build_display_table(results.summary, results.control_summary)
    breakdown = _group_errors_by_motion(agent_rows, control_rows)
    motion_table = _build_motion_table(breakdown, horizons[-1], score_table.agent_titles)
    cost_table = _build_cost_table(results.summary, score_table.agent_titles)
    downloads: dict[str, list[Download]] = {
        **{t.name: files.add_table_downloads(t) for t in (score_table, motion_table, cost_table)},
        **{name: files.add_path_downloads(list_figure_paths(stem)) for name, stem in stems.items()},
        "episodes": files.add_path_downloads([directory / "episodes.csv"]),
    }
    page = render_template(
        "offline.html",
        metadata=results.metadata,
        episode_count=episodes["episode_id"].nunique(),
        trajectory_count=episodes["trajectory"].nunique(),
        clustered_by="scene" if episodes["scene"].notna().any() else "trajectory",
        horizons=horizons,
        rows=results.summary.to_dict("records"),
        controls=results.control_summary.to_dict("records"),
        conclusions=[_describe_best_agent(episodes, controls, horizon) for horizon in horizons],
        breakdown=breakdown,
        styles=styles,
        growth=growth,
        sweep=sweep,
        examples=[
            _render_example(example, number, agent_rows, styles, files)
            for number, example in enumerate(examples, 1)
        ],
        downloads=downloads,
        files=files,
        import_map=build_import_map(("downloads", "embedded_files")),
        scores=scores,
        formatting=formatting,
    )
    (directory / PAGE_FILE).write_text(page, encoding="utf-8")


def _describe_best_agent(episodes: pd.DataFrame, controls: pd.DataFrame, horizon: int) -> str:
    """Describe paired tests of the best agent at `horizon` against the second and a control."""
    rows, control_rows = (table[table["horizon"] == horizon] for table in (episodes, controls))
    errors, control_errors = (
        table.pivot(index="episode_id", columns="agent", values="ate_m")
        for table in (rows, control_rows)
    )
    clusters = scores.get_clusters(rows.drop_duplicates("episode_id").set_index("episode_id"))
    best, *others = errors.mean().sort_values(kind="stable").index
    verb = "has the lowest ATE," if others else "has an ATE of"
    sentences, ties = [f"At {horizon} frames, {best} {verb} {errors[best].mean():.3f} m."], []
    best_control = control_errors[control_errors.mean().idxmin()]
    for baseline in [*(errors[name] for name in others[:1]), best_control]:
        test = run_paired_test(errors[best], baseline, clusters.loc[errors.index])
        gap = test.gap
        if not (test.p_value < ALPHA and gap.low * gap.high > 0):
            ties.append(baseline.name)
            continue
        low, high = sorted([abs(gap.low), abs(gap.high)])
        sentences.append(
            f"That is {abs(gap.estimate):.3f} m {'better' if gap.high < 0 else 'worse'} than "
            f"{baseline.name} ({1 - ALPHA:.0%} interval {low:.3f} to {high:.3f})."
        )
    if ties:
        sentences.append(f"These episodes cannot tell it from {' or '.join(ties)}.")
    return " ".join(sentences)


def _group_errors_by_motion(agents: pd.DataFrame, controls: pd.DataFrame) -> dict[str, Any]:
    """Return the mean ATE of `agents` and `controls`, by recorded distance and by turn angle."""
    tables = [agents.assign(control=False), controls.assign(control=True)]
    rows = pd.concat(tables, ignore_index=True)
    near_m, far_m = rows["distance_m"].quantile([1 / 3, 2 / 3]).round(2)
    is_turn = rows["turn_deg"].abs() > _TURN_DEG
    masks = {
        f"Under {near_m:g} m": rows["distance_m"] < near_m,
        f"{near_m:g} to {far_m:g} m": rows["distance_m"].between(near_m, far_m, "left"),
        f"{far_m:g} m or more": rows["distance_m"] >= far_m,
        "Nearly straight": ~is_turn,
        f"Turns over {_TURN_DEG}°": is_turn,
    }
    masks = {title: mask for title, mask in masks.items() if mask.any()}
    errors = pd.DataFrame({title: rows["ate_m"].where(mask) for title, mask in masks.items()})
    means = errors.groupby([rows["agent"], rows["model"], rows["control"]], sort=False).mean()
    counts = {title: rows["episode_id"][mask].nunique() for title, mask in masks.items()}
    return {"episode_counts": counts, "means": means}


def _build_motion_table(
    breakdown: dict[str, Any], horizon: int, agent_titles: Mapping[str, str]
) -> DisplayTable:
    data = breakdown["means"].droplevel("control").reset_index()
    titles = [f"{title} (n = {count:,})" for title, count in breakdown["episode_counts"].items()]
    rows = [
        [agent, model, *map(scores.format_score, errors_m)]
        for agent, model, *errors_m in data.itertuples(index=False)
    ]
    caption = f"ATE in metres at {horizon} frames, by the recorded motion."
    header = ["Agent", "Model", *titles]
    return DisplayTable("offline-motion", caption, [header, *rows], 2, data, agent_titles)


def _build_cost_table(summary: pd.DataFrame, agent_titles: Mapping[str, str]) -> DisplayTable:
    data = summary[["agent", "model", "horizon", "latency_ms", "flops", "peak_memory_mb", "memory"]]
    rows = [
        [
            *(row.agent, row.model, str(row.horizon)),
            formatting.format_metric("latency_ms", row.latency_ms),
            formatting.format_flops(row.flops),
            scores.format_score(row.peak_memory_mb, ",.0f"),
        ]
        for row in data.itertuples()
    ]
    header = ["Agent", "Model", "Horizon", "Latency (ms)", "Compute", "Peak memory (MB)"]
    caption = "The cost of one query at batch size 1, with one CPU thread."
    return DisplayTable("offline-cost", caption, [header, *rows], 2, data, agent_titles)


def _render_example(
    example: ExampleEpisode,
    number: int,
    episodes: pd.DataFrame,
    styles: figures.SeriesStyles,
    files: EmbeddedFiles,
) -> dict[str, Any]:
    rows = episodes[episodes["episode_id"] == example.episode_id]
    plot = figures.plot_paths(rows, styles)
    return {
        "id": example.episode_id,
        "plot": plot,
        "downloads": [files.add_download(f"example-{number}.svg", to_standalone_svg(plot))],
        "errors": dict(zip(rows["agent"], rows["ate_m"])),
        "views": {caption: _encode_thumbnail(view) for caption, view in example.views.items()},
    }


def _encode_thumbnail(view: np.ndarray) -> str:
    image, buffer = Image.fromarray(view), io.BytesIO()
    image.thumbnail((_VIEW_PX, _VIEW_PX))
    image.save(buffer, "JPEG", quality=88)
    return to_data_uri(buffer.getvalue(), "jpeg")
