"""The run format, and the statistics and pages derived from it. Imports no torch or simulator."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import pandas as pd


def load(
    run: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    part: Literal["traces", "controls", "stress"] = "traces",
) -> pd.DataFrame:
    """Return one row per agent and episode, as in episodes.csv, controls.csv or stress.csv.

    Rows are read from the traces of `part`, so `run` may be unfinished. `others` add a `run`
    column, and a `setup` column if the runs cannot be pooled.
    """
    from reports.runs import PART_KEYS, build_episode_table, read_setups  # pandas imports slowly

    if part not in PART_KEYS:
        raise ValueError(f"Unknown part '{part}'. Use one of: {', '.join(PART_KEYS)}.")
    return build_episode_table(read_setups([Path(path) for path in (run, *others)]), part)
