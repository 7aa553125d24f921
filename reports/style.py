"""Rendering shared by all pages: templates, series styles, figures and embedded images."""

import base64
import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TEXT_COLOUR, MUTED_COLOUR, GRID_COLOUR = "#1c2430", "#566170", "#dfe4ea"
# Okabe and Ito's colours, distinguishable with colour blindness. Markers are in greyscale.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1c2430")
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("*", "★"))
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (2, 2))
_FIGURE_DATE_KEYS = {"pdf": "CreationDate", "svg": "Date"}  # by file format
_FIGURE_STYLE: Any = {
    "figure.figsize": (3.6, 2.6),  # one column of a paper, and the width of a phone
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "text.parse_math": False,  # names may contain dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "reports",
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": GRID_COLOUR,
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.labelcolor"], TEXT_COLOUR),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], MUTED_COLOUR),
}


class SeriesStyle(NamedTuple):
    colour: str
    marker: str  # matplotlib's name for the glyph
    glyph: str
    dashes: tuple[float, ...]


def get_series_style(index: int) -> SeriesStyle:
    """Return the style of the agent at `index` in a report's list of agents."""
    marker, glyph = _MARKERS[index % len(_MARKERS)]
    return SeriesStyle(
        _COLOURS[index % len(_COLOURS)], marker, glyph, _DASHES[index % len(_DASHES)]
    )


def render_template(template: str, **context: Any) -> str:
    """Return `template` from reports/templates, rendered with `context` and autoescaping."""
    return _get_jinja_environment().get_template(template).render(**context)


@contextlib.contextmanager
def create_axes() -> Iterator[Axes]:
    """Yield axes in the pages' style. Draw and save inside the `with` block."""
    from matplotlib import figure, style  # slow to import, and workers draw nothing

    with style.context(["default", _FIGURE_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # browsers have their own fonts
        yield figure.Figure().add_subplot()


def render_inline_svg(axes: Axes) -> Markup:
    """Return the figure of `axes` as an SVG element for an HTML page."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    axes.figure.savefig(buffer, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
    svg = buffer.getvalue()
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg))


def to_standalone_svg(inline_svg: Markup) -> bytes:
    """Return the SVG file of an element from `render_inline_svg`."""
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return str(inline_svg).replace("<svg", f"<svg {namespaces}", 1).encode()


def list_figure_paths(stem: Path) -> list[Path]:
    """Return the files that `save_figure` writes for `stem`."""
    return [Path(f"{stem}.{suffix}") for suffix in _FIGURE_DATE_KEYS]


def save_figure(axes: Axes, stem: Path) -> None:
    """Write `stem`.pdf and `stem`.svg, without dates so that the files are reproducible."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for path, date_key in zip(list_figure_paths(stem), _FIGURE_DATE_KEYS.values()):
        axes.figure.savefig(path, metadata={date_key: None})  # type: ignore[union-attr]


def to_data_uri(data: bytes | None, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}" if data else ""


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
