"""Text labels for furniture, such as "blue sofa"."""

import colorsys
from collections.abc import Callable

import numpy as np

from scenes.houses.furniture import FurnitureBuilder
from scenes.houses.shapes import Shape
from scenes.landmarks import Landmark

# These labels have no colour, because the piece's colours are mixed or in a texture.
_MULTICOLOURED = {"television", "plant", "lamp", "bookcase", "boxes", "sculpture"}
_TEXTURED = {"pillar", "steps", "block", "urn", "screen"}
_HUES_DEG = {15: "red", 45: "orange", 70: "yellow", 165: "green", 255: "blue", 300: "purple"}


def get_piece_name(builder: Callable[..., Shape]) -> str:
    return builder.__name__.removeprefix("build_").replace("_", " ")


def create_landmark(builder: FurnitureBuilder, piece: Shape) -> Landmark:
    """Return the landmark of `piece`, labelled with the function name of its `builder`."""
    quads, name = np.array(piece.quads), get_piece_name(builder)
    if name not in _MULTICOLOURED | _TEXTURED:
        areas = np.linalg.norm(np.cross(*(quads[:, 2:] - quads[:, :2]).swapaxes(0, 1)), axis=1)
        tints = [material.tint for material in piece.materials]
        dominant_tint = max(tints, key=lambda tint: areas[[other == tint for other in tints]].sum())
        name = f"{_get_colour_name(*colorsys.rgb_to_hsv(*dominant_tint))} {name}"
    return create_named_landmark(name, piece)


def create_named_landmark(name: str, piece: Shape) -> Landmark:
    low, high = piece.get_bounds()
    centre, radius_m = ((low + high) / 2).round(2).tolist(), np.linalg.norm(high - low) / 2
    return Landmark(name, centre, round(float(radius_m), 2))


def _get_colour_name(hue: float, saturation: float, value: float) -> str:
    if value < 0.2:
        return "black"
    if saturation < 0.2:
        return "white" if value > 0.75 else "grey"
    name = next((name for max_deg, name in _HUES_DEG.items() if hue * 360 < max_deg), None)
    name = name or ("pink" if hue * 360 < 340 else "red")
    return "brown" if name == "orange" and value < 0.75 else name
