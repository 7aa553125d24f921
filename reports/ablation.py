"""The supervision ablation's table: each row's errors, and the effect of each training target."""

import math
from collections.abc import Sequence

import pandas as pd

from reports.intervals import Interval, compute_standard_error, compute_t_critical, select_finite

_METRICS = ("ate_m", "rpe_m")
_EFFECTS = {"adding views": ("all", "no-views"), "adding value": ("all", "no-value")}


def summarise_ablation(episodes: pd.DataFrame, rows: Sequence[str]) -> pd.DataFrame:
    """Return intervals for `rows` and for effects paired by episode and seed. `episodes` is an
    offline job's episode table, with added `row` and `seed` columns."""
    models = dict(zip(episodes["row"], episodes["model"]))
    models |= {name: models[row] for name, (row, _) in _EFFECTS.items()}
    clusters = episodes["scene"].astype(object).fillna(episodes["trajectory"])
    episodes, records = episodes.assign(cluster=clusters.astype(str)), []
    index, columns = ["cluster", "episode_id"], ["row", "seed"]
    for metric in _METRICS:
        for horizon, group in episodes.groupby("horizon"):
            errors = group.pivot(index=index, columns=columns, values=metric)
            samples = {row: errors[row] for row in rows}
            samples.update({name: errors[a] - errors[b] for name, (a, b) in _EFFECTS.items()})
            for name, sample in samples.items():
                valid = sample.dropna()
                keys = {"row": name, "model": models[name], "metric": metric, "horizon": horizon}
                counts = {"episodes": len(valid), "seeds": sample.shape[1]}
                records.append({**keys, **_compute_interval(valid)._asdict(), **counts})
    return pd.DataFrame(records)


def _compute_interval(errors: pd.DataFrame) -> Interval:
    """Add the variances over scenes and seeds, with Satterthwaite's degrees of freedom."""
    values, codes = select_finite(errors.mean(axis=1), errors.index.get_level_values("cluster"))
    if len(values) < 2:
        return Interval(float(values[0]) if len(values) else math.nan, math.nan, math.nan)
    error, scene_dof = compute_standard_error(values, codes)
    components, seed_count = [(error**2, scene_dof)], errors.shape[1]
    if seed_count > 1:
        components.append((errors.mean().var() / seed_count, seed_count - 1))
    mean, variance = float(values.mean()), sum(component for component, _ in components)
    if not variance:
        return Interval(mean, mean, mean)
    t = compute_t_critical(variance**2 / sum(component**2 / dof for component, dof in components))
    return Interval(mean, mean - t * math.sqrt(variance), mean + t * math.sqrt(variance))


def describe_ablation(table: pd.DataFrame) -> str:
    cells = table.assign(
        column=table["metric"] + " h" + table["horizon"].astype(str),
        text=[f"{row.estimate:.3f} ± {row.high - row.estimate:.3f}" for row in table.itertuples()],
    )
    grid = cells.pivot(index="row", columns="column", values="text").loc[table["row"].unique()]
    grid.insert(0, "model", table.groupby("row")["model"].first())
    lines = [grid.rename_axis(index=None, columns=None).to_string()]
    for row in table[(table["row"] == "adding views") & (table["metric"] == "ate_m")].itertuples():
        verb = "lowered" if row.high < 0 else "raised" if row.low > 0 else "did not clearly change"
        lines.append(f"At horizon {row.horizon}, future-view supervision {verb} ATE.")
    if table["seeds"].max() == 1:
        lines.append("These 95% intervals omit variance between seeds. --seeds 3 includes it.")
    return "\n".join(lines)
