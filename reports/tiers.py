"""The definitions of the difficulty tiers, as reports state them."""

from typing import NamedTuple

import pandas as pd

from reports.formatting import RANGE_DASH

_TOLERANCE_M = 0.25  # simulators measure slightly different geodesics


class TierDefinition(NamedTuple):
    distance_m: tuple[float, float]
    start: str
    time_limit_s: float


# A test compares these with the sampler's harness.task.episodes.TIERS.
TIER_DEFINITIONS = {
    "ahead": TierDefinition((2, 5), "in line of sight, starting within 45° of the path", 30),
    "turn": TierDefinition((2, 5), "in line of sight, starting with any heading", 30),
    "hidden": TierDefinition((3, 7), "out of sight, starting with any heading", 60),
    "far": TierDefinition((7, 15), "out of sight, starting with any heading", 150),
}


def describe_tiers(episodes: pd.DataFrame) -> dict[str, str]:
    """Return a sentence for each tier of `episodes`, in order of difficulty.

    Imported episodes and robot trials have their own tiers, which may reuse a built-in name. Those
    are described by the distances that they contain.
    """
    groups, sentences = dict(list(episodes.groupby("tier", sort=False))), {}
    for tier in [name for name in TIER_DEFINITIONS | groups if name in groups]:
        rows, definition = groups[tier], TIER_DEFINITIONS.get(tier)
        low_m, high_m = rows["geodesic_m"].min(), rows["geodesic_m"].max()
        sentences[tier] = f"Its goals are {low_m:.1f}{RANGE_DASH}{high_m:.1f} m from the start."
        if "route_m" in rows:
            low_m, high_m = rows["route_m"].min(), rows["route_m"].max()
            sentences[tier] = (
                f"A demonstrated route of {low_m:.0f}{RANGE_DASH}{high_m:.0f} m through several "
                "rooms is given as images, and must be followed to its end."
            )
        elif definition and (rows["time_limit_s"] == definition.time_limit_s).all():
            min_m, max_m = definition.distance_m
            if min_m - _TOLERANCE_M <= low_m and high_m <= max_m + _TOLERANCE_M:
                sentences[tier] = (
                    f"The goal is {min_m:g}{RANGE_DASH}{max_m:g} m away by the shortest path and "
                    f"{definition.start}. The time limit is {definition.time_limit_s:g} s."
                )
    return sentences
