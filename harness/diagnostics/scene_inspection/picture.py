"""Draw a scene's facts, floor plans, elevation and sample views as one figure."""

import textwrap
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure, SubFigure

from harness.diagnostics.scene_inspection.sections import (
    find_storey_heights_m,
    measure_surface_heights_m,
    slice_triangles,
)
from harness.diagnostics.scene_inspection.survey import SceneSurvey
from scenes.robot.frames import to_world
from scenes.simulators.embedded import EmbeddedSimulator
from scenes.simulators.view_probe import ViewQuality

_WIDTH_IN, _DPI = 16, 100
_LINE_HEIGHT_IN, _PLANS_HEIGHT_IN, _VIEWS_HEIGHT_IN = 0.21, 8.0, 2.2
_LINE_LENGTH = 165
_ISLAND_COLOURS = ("#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#0072b2", "#f0e442")
_ERROR_COLOUR, _UNUSED_COLOUR, _SECTION_COLOUR = "#c1121f", "#8d99ae", "#1c2430"
_STOREY_BAND_M = -0.75, 1.8  # the polygons that a plan shows, relative to its floor


@matplotlib.rc_context({"text.parse_math": False})  # paths may contain dollar signs
def draw_picture(survey: SceneSurvey, facts: Mapping[str, str]) -> Figure:
    rows = [(name, text, _SECTION_COLOUR) for name, text in facts.items()]
    rows += [("Problem", problem, _ERROR_COLOUR) for problem in survey.problems]
    lines = [
        (f"{'' if index else name:11}{line}", colour)
        for name, text, colour in rows
        for index, line in enumerate(textwrap.wrap(text, _LINE_LENGTH))
    ]
    heights_in = [_LINE_HEIGHT_IN * (len(lines) + 1), _PLANS_HEIGHT_IN, _VIEWS_HEIGHT_IN]
    figure = Figure((_WIDTH_IN, sum(heights_in)), _DPI, layout="constrained")
    grid = figure.add_gridspec(3, height_ratios=heights_in)
    header, plans, views = (figure.add_subfigure(grid[row]) for row in range(3))
    for index, (line, colour) in enumerate(lines, 1):
        y = 1 - (index + 0.3) / (len(lines) + 1)
        header.text(0.01, y, line, family="monospace", size=10.5, color=colour)
    _draw_plans(plans, survey)
    _draw_views(views, survey)
    return figure


def _draw_plans(figure: SubFigure, survey: SceneSurvey) -> None:
    if survey.navmesh and survey.scene.floor_mask.any():
        storeys_m = find_storey_heights_m(survey.navmesh, survey.scene.floor_mask)
    else:
        storeys_m = [survey.views[0].pose[1]]
    grid = figure.add_gridspec(2, len(storeys_m), height_ratios=[3, 1])
    for index, floor_m in enumerate(storeys_m):
        _draw_plan(figure.add_subplot(grid[0, index]), survey, floor_m)
    _draw_elevation(figure.add_subplot(grid[1, :]), survey)


def _draw_plan(axes: Axes, survey: SceneSurvey, floor_m: float) -> None:
    scene, (low_m, high_m) = survey.scene, survey.bounds_m
    cut_m = floor_m + scene.robot.camera_height_m
    heights_m = measure_surface_heights_m(scene.geometry, survey.bounds_m, cut_m)
    extent = low_m[0], high_m[0], high_m[2], low_m[2]
    axes.imshow(heights_m, "Greys", vmin=floor_m - 0.3, vmax=cut_m + 1.2, extent=extent)
    axes.add_collection(_create_section(scene.mesh.triangles, 1, cut_m, [0, 2]))
    if survey.navmesh:
        polygons = survey.navmesh.polygons
        is_shown = _is_on_storey(polygons.corners[..., 1].mean(1), floor_m)
        _draw_islands(axes, survey, is_shown & (polygons.islands >= 0), [0, 2], 0.3)
    for number, view in enumerate(survey.views, 1):
        if _is_on_storey(np.array(view.pose[1]), floor_m):
            tip = to_world(np.array(view.pose), (0.04 * (high_m - low_m).max(), 0, 0))
            arrow = {"arrowstyle": "->", "color": _ERROR_COLOUR}
            box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "linewidth": 0.5}
            position = view.pose[0], view.pose[2]
            axes.annotate(
                str(number),
                (tip[0], tip[2]),
                position,
                arrowprops=arrow,
                bbox=box,
                ha="center",
                va="center",
                size=8,
            )
    axes.set(xlabel="x (m)", ylabel="z (m)")
    axes.set_title(f"Plan, cut at y = {cut_m:.2f} m. Colours: floor islands", size=10)


def _is_on_storey(heights_m: np.ndarray, floor_m: float) -> np.ndarray:
    return (heights_m > floor_m + _STOREY_BAND_M[0]) & (heights_m < floor_m + _STOREY_BAND_M[1])


def _draw_elevation(axes: Axes, survey: SceneSurvey) -> None:
    """Draw the vertical section through the first view, along the scene's longer side."""
    sizes_m = np.ptp(survey.bounds_m, axis=0)
    along, across = (0, 2) if sizes_m[0] >= sizes_m[2] else (2, 0)
    cut_m = survey.views[0].pose[across]
    axes.add_collection(_create_section(survey.scene.mesh.triangles, across, cut_m, [along, 1]))
    if survey.navmesh:
        _draw_islands(axes, survey, survey.navmesh.polygons.islands >= 0, [along, 1], 2)
    axes.update_datalim(survey.bounds_m[:, [along, 1]])
    axes.autoscale_view()
    axes.set(aspect="equal", xlabel=f"{'xyz'[along]} (m)", ylabel="y (m)")
    axes.set_title(f"Section at {'xyz'[across]} = {cut_m:.2f} m. Grey: unused islands", size=10)


def _create_section(
    triangles: np.ndarray, axis: int, coordinate_m: float, columns: list[int]
) -> LineCollection:
    segments = slice_triangles(triangles, axis, coordinate_m)[..., columns]
    return LineCollection(list(segments), colors=_SECTION_COLOUR, linewidths=1, zorder=3)


def _draw_islands(
    axes: Axes, survey: SceneSurvey, is_shown: np.ndarray, columns: list[int], line_width: float
) -> None:
    polygons, is_floor = survey.scene.navmesh.polygons, survey.scene.floor_mask
    ranks = np.searchsorted(np.unique(polygons.islands[is_floor]), polygons.islands)
    colours = np.where(is_floor, np.take(_ISLAND_COLOURS, ranks, mode="wrap"), _UNUSED_COLOUR)
    corners = list(polygons.corners[is_shown][..., columns])
    axes.add_collection(PolyCollection(corners, color=colours[is_shown], lw=line_width))


def _draw_views(figure: SubFigure, survey: SceneSurvey) -> None:
    images = EmbeddedSimulator(survey.scene).render([view.pose for view in survey.views])
    half_width, half_height = survey.scene.robot.half_view
    for index, (view, image) in enumerate(zip(survey.views, images), 1):
        axes = figure.add_subplot(1, len(images), index)
        axes.imshow(image, aspect=half_height / half_width)
        is_blank = view.quality != ViewQuality.INFORMATIVE
        title = f"{index}: {view.label}" + f" ({view.quality.name.lower()})" * is_blank
        axes.set_title(title, size=9, color=_ERROR_COLOUR if is_blank else _SECTION_COLOUR)
        axes.set(xticks=[], yticks=[])
