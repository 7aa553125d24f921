"""One figure of route success against route length and against each stress condition."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reports import style
from reports.figures import add_legend, plot_success_curves
from reports.run_format import RunFormatError
from reports.runs import read_setups
from reports.tables import ALL_TIERS, analyse_setup

_PANEL_INCHES = 3.0


def draw_route_figure(run_directories: Sequence[Path], path: Path) -> None:
    """Write the figure of `run_directories` to `path`, in the format of its suffix."""
    setup, *others = read_setups(run_directories)
    if others:
        raise RunFormatError(
            f"{others[0].runs[0].directory} differs from {setup.runs[0].directory} in its "
            f"{', '.join(others[0].differences)}. Plot only runs with the same flags."
        )
    results = analyse_setup(setup)
    tiers = results.summary[results.summary["tier"] != ALL_TIERS]
    panels = [(tiers, "geodesic_m", "Route length (m)", results.ranking[0]["episodes"])]
    for key, rows in results.stress.groupby("stress", sort=False):
        label, unit = (results.stress_conditions[str(key)][name] for name in ("label", "unit"))
        label += f" ({unit})" * (unit.lower() not in ("", label.lower()))
        panels.append((rows, "severity", label, rows["episodes"].max()))
    with style.create_axes() as placeholder:
        figure: Any = placeholder.figure
        figure.clear()
        figure.set_figwidth(_PANEL_INCHES * len(panels))
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (rows, column, label, count) in zip(all_axes, panels):
            plot_success_curves(results, rows, column, f"{label}; {count:,} routes", axes)
            axes.label_outer()
        add_legend(all_axes[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
