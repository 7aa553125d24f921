"""The figures of an offline report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from reports import style
from reports.style import MUTED_COLOUR, TEXT_COLOUR, SeriesStyle

SeriesStyles = dict[str, SeriesStyle]


def assign_styles(agents: list[str]) -> SeriesStyles:
    return {name: style.get_series_style(index) for index, name in enumerate(agents)}


def plot_paths(rows: pd.DataFrame, styles: SeriesStyles) -> Markup:
    """Return one episode's `rows` as a top-down SVG, with the robot facing up the page."""
    with style.create_axes() as axes:
        axes.figure.set_size_inches(2.7, 2.5)  # type: ignore[union-attr]
        recorded_line: dict[str, Any] = {"color": TEXT_COLOUR, "linewidth": 4, "alpha": 0.3}
        lines = [(rows["recorded"].iloc[0], recorded_line)]
        lines += [(row.predicted, _to_line_options(styles[row.agent])) for row in rows.itertuples()]
        for path, options in lines:
            axes.plot([0, *path[:, 1]], [0, *path[:, 0]], **options)
        axes.plot(*lines[0][0][-1, [1, 0]], "x", color=TEXT_COLOUR)
        points = np.concatenate([np.zeros((1, 2)), *(path[:, :2] for path, _ in lines)])
        forward_m, left_m = (points.max(0) + points.min(0)) / 2
        extent_m = max(np.ptp(points, axis=0).max() * 0.56, 0.1)
        axes.set(xlabel="left (m)", xlim=(left_m + extent_m, left_m - extent_m), aspect="equal")
        axes.set(ylabel="forward (m)", ylim=(forward_m - extent_m, forward_m + extent_m))
        axes.locator_params(nbins=4)
        axes.grid(axis="both")
        return style.render_inline_svg(axes)


def plot_error_growth(
    agents: pd.DataFrame, controls: pd.DataFrame, styles: SeriesStyles, stem: Path
) -> Markup:
    """Save the mean position error per frame under `stem`, and return it as SVG."""
    options = {name: _to_line_options(series) for name, series in styles.items()}
    for name, dashes in zip(controls["agent"].unique(), (":", "--")):
        options[name] = {"color": MUTED_COLOUR, "linestyle": dashes, "linewidth": 1}
    with style.create_axes() as axes:
        for name, rows in pd.concat([agents, controls]).groupby("agent", sort=False):
            offsets = np.stack(rows["predicted"]) - np.stack(rows["recorded"])
            errors_m = np.hypot(offsets[..., 0], offsets[..., 1]).mean(0)
            axes.plot([0, *errors_m], label=name, **options[name])
        axes.set(xlabel="recorded frames after the start", ylabel="position error (m)", ylim=0)
        axes.locator_params(axis="x", integer=True)
        axes.legend(fontsize=7)
        style.save_figure(axes, stem)
        return style.render_inline_svg(axes)


def plot_candidate_sweep(summary: pd.DataFrame, styles: SeriesStyles, stem: Path) -> Markup | None:
    """Save and return ATE against latency at the longest horizon, if candidate counts vary."""
    rows = summary[summary["horizon"] == summary["horizon"].max()].dropna(subset="latency_ms")
    if rows["candidates"].nunique() < 2:
        return None
    series_names = rows["agent"].where(rows["candidates"].isna(), rows["model"])
    with style.create_axes() as axes:
        for name, group in rows.groupby(series_names, sort=False):
            group = group.sort_values("candidates")
            ate_m, options = group["ate_m"], _to_line_options(styles[group["agent"].iloc[0]])
            margins_m = np.abs(group[["ate_m_low", "ate_m_high"]].to_numpy().T - ate_m.to_numpy())
            axes.errorbar(group["latency_ms"], ate_m, margins_m, label=name, **options)
            for row in group.dropna(subset="candidates").itertuples():
                position = row.latency_ms, row.ate_m
                axes.annotate(f"{row.candidates:.0f}", position, (3, 4), textcoords="offset points")
        axes.set(xscale="log", xlabel="latency of one query (ms)", ylabel="ATE (m)", ylim=0)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.legend(fontsize=7)
        style.save_figure(axes, stem)
        return style.render_inline_svg(axes)


def _to_line_options(series: SeriesStyle) -> dict[str, Any]:
    return {"color": series.colour, "marker": series.marker, "markersize": 3.5, "linewidth": 1.3}
