"""A closed-loop report's vector figures. All are saved as files, and the curves are inlined."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup

from reports import style
from reports.formatting import format_agent_title, format_si
from reports.table_formats import replace_unprintable
from reports.tables import SetupResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURES_DIRECTORY = "figures"
_FILE_STEM = re.compile(r"(success|outcomes|distance|latency|flops|stress-\w+)(-setup\d+)?")
# From Paul Tol's muted scheme. Adjacent outcomes also differ in hatching, for greyscale.
OUTCOME_STYLES = {
    "success": ("#44aa99", ""),
    "collision": ("#882255", ""),
    "drift": ("#ddcc77", "/"),
    "stuck": ("#332288", ""),
    "spinning": ("#cc6677", "\\"),
    "near_miss": ("#88ccee", "|"),
    "lost": ("#999933", "/"),
    "wrong_stop": ("#aa4499", "-"),
    "timeout": ("#c4c9d0", ""),
    "agent_error": ("#1c2430", "x"),
}
_LEGEND_ROW_INCHES = 0.19
_MAX_NAME_LENGTH = 40


class SavedFigure(NamedTuple):
    name: str
    caption: str
    svg: Markup  # empty if the page shows the figure's data as a table
    paths: list[Path]

    @property
    def is_stress(self) -> bool:
        return self.name.startswith("stress-")


def draw_figures(results: SetupResults, output_directory: Path, suffix: str) -> list[SavedFigure]:
    """Save every figure with `suffix` in its name, and return them all."""
    figures = []
    for name, caption, plot_figure in _iter_figures(results):
        with style.create_axes() as axes:
            plot_figure(axes)
            # Inlined before the legend is added, since the page has a shared one.
            svg = style.render_inline_svg(axes) if caption else Markup()
            add_legend(axes)
            stem = output_directory / FIGURES_DIRECTORY / f"{name}{suffix}"
            style.save_figure(axes, stem)
        figures.append(SavedFigure(name, caption, svg, style.list_figure_paths(stem)))
    return figures


def remove_figures(output_directory: Path) -> None:
    """Delete an earlier report's figures from `output_directory`, keeping the user's files."""
    for path in (output_directory / FIGURES_DIRECTORY).glob("*"):
        if path.suffix in (".svg", ".pdf") and _FILE_STEM.fullmatch(path.stem):
            path.unlink()


def _iter_figures(results: SetupResults) -> Iterator[tuple[str, str, Callable[[Axes], None]]]:
    if not results.ranking:
        return
    plot_curves, overall = partial(plot_success_curves, results), pd.DataFrame(results.ranking)
    yield "success", "", partial(_plot_tiers, results)
    yield "outcomes", "", partial(_plot_outcomes, results, overall)
    label = "Route length (m)" if "route_m" in results.episodes else "Shortest path (m)"
    plot_distance = partial(plot_curves, results.by_distance, "geodesic_m", label)
    yield "distance", "Success against distance", plot_distance

    caption, latency = "Success against latency", "latency_ms"
    if "thinking_ms" in results.episodes:
        caption, latency = "Success against thinking time", "thinking_ms"
        overall[latency] = overall["agent"].map(results.episodes.groupby("agent")[latency].mean())
    for name, column, label, text in (
        ("latency", latency, "Time for one decision (ms)", caption),
        ("flops", "flops", "FLOPs for one decision", "Success against compute"),
    ):
        measured = overall[overall[column].astype(float) > 0]
        if measured[column].nunique() > 1:
            yield name, text, partial(plot_curves, measured, column, label, log_scale=True)

    for key, rows in results.stress.groupby("stress", sort=False):
        condition = results.stress_conditions[key]
        label = condition["label"] + f" ({condition['unit']})" * bool(condition["unit"])
        caption = f"{condition['label']} ({rows['episodes'].max():,} episodes)"
        plot_stress = partial(plot_curves, rows, "severity", label, nominal=condition["nominal"])
        yield "stress-" + re.sub(r"\W", "_", key)[:_MAX_NAME_LENGTH], caption, plot_stress


def plot_success_curves(
    results: SetupResults,
    rows: pd.DataFrame,
    x_column: str,
    x_label: str,
    axes: Axes,
    log_scale: bool = False,
    nominal: float | None = None,
) -> None:
    """Plot each agent's success in `rows` against `x_column`, with a dotted line at `nominal`."""
    for index, agent in enumerate(results.agents):
        if len(group := rows[rows["agent"] == agent]):
            # A small horizontal offset per agent keeps their intervals from overlapping.
            shift_pt = min(2.0, 10 / len(results.agents)) * (index - (len(results.agents) - 1) / 2)
            _plot_series(results, axes, group[x_column], group, None if log_scale else shift_pt)
    if nominal is not None:
        axes.axvline(nominal, color=style.MUTED_COLOUR, linewidth=0.8, dashes=(1, 2))
    if log_scale:
        powers = np.log10(rows[x_column].astype(float))
        low, high = int(np.floor(powers.min() - 0.1)), int(np.ceil(powers.max() + 0.1))
        ticks = 10.0 ** np.arange(low, high + 1, (high - low) // 6 + 1)
        axes.set(xscale="log", xlim=(10.0**low, 10.0**high))
        axes.set_xticks(ticks, [format_si(tick) for tick in ticks])
        axes.minorticks_off()
    axes.set(xlabel=x_label, ylabel="Success (%)", ylim=(-3, 103))


def _plot_tiers(results: SetupResults, axes: Axes) -> None:
    tiers, agent_count = results.summary["tier"].unique(), len(results.agents)
    for index, (_, group) in enumerate(results.summary.groupby("agent", sort=False)):
        positions = np.arange(len(tiers)) + 0.6 * (index - (agent_count - 1) / 2) / agent_count
        _plot_series(results, axes, positions, group)
    names = [_truncate_name(tier, 14) for tier in tiers]
    axes.set_xticks(range(len(tiers)), names, rotation=90 * (len("".join(names)) > 35))
    axes.set(ylabel="Success (%)", ylim=(-3, 103))


def _plot_series(
    results: SetupResults, axes: Axes, x: Any, rows: pd.DataFrame, shift_pt: float | None = None
) -> None:
    """Plot one agent's `rows` with intervals. With `shift_pt`, offset and connect the points."""
    from matplotlib.transforms import offset_copy

    agent = rows["agent"].iloc[0]
    colour, marker, _, dashes = results.setup.styles[agent]
    axes.update_datalim([(value, 0) for value in x])
    offset = offset_copy(axes.transData, axes.figure, shift_pt or 0, units="points")  # type: ignore[arg-type]
    line: dict[str, Any] = {"linestyle": "none"} if shift_pt is None else {"dashes": dashes}
    # The space keeps a name that starts with an underscore in the legend.
    label = f" {_truncate_name(_get_agent_title(results, agent))}"
    line.update(label=label, marker=marker, markersize=4.5, linewidth=1.3)
    axes.plot(x, 100 * rows["success"], color=colour, transform=offset, **line)
    bounds = np.column_stack([rows["success_low"], rows["success_high"], np.full(len(x), np.nan)])
    axes.plot(np.repeat(x, 3), 100 * bounds.ravel(), c=colour, transform=offset, lw=1, alpha=0.5)


def _plot_outcomes(results: SetupResults, overall: pd.DataFrame, axes: Axes) -> None:
    left = np.zeros(len(overall))
    for name, (colour, hatch) in OUTCOME_STYLES.items():
        percentages = 100 * overall.get(f"{name}_count", 0) / overall["episodes"]
        if percentages.any():
            fill: Any = {"color": colour, "hatch": hatch * 4, "edgecolor": "white", "lw": 0.5}
            axes.barh(overall.index, percentages, left=left, label=name.replace("_", " "), **fill)
            left = left + percentages
    titles = [_truncate_name(_get_agent_title(results, name), 24) for name in overall["agent"]]
    axes.set_yticks(overall.index, titles)
    axes.set(xlabel="Episodes (%)", xlim=(0, 100), ylim=(len(overall) - 0.5, -0.5))
    axes.grid(False)
    axes.figure.set_figheight(0.7 + 0.3 * len(overall))  # type: ignore[union-attr]


def add_legend(axes: Axes) -> None:
    """Add the legend of `axes` above its figure, which grows to fit."""
    handles, labels = axes.get_legend_handles_labels()
    row_count = -(-len(labels) // max(1, 48 // (max(map(len, labels)) + 6)))
    figure: Any = axes.figure
    column_count = -(-len(labels) // row_count)
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, columnspacing=1)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * row_count)


def _get_agent_title(results: SetupResults, agent: str) -> str:
    """Return the name that `agent` has in the LaTeX tables."""
    return format_agent_title(agent, results.agents[agent]["name"])


def _truncate_name(name: str, length: int = _MAX_NAME_LENGTH) -> str:
    name = replace_unprintable(name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-length // 2 + 1 :]}"
