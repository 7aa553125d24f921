"""Episode summaries with confidence intervals, and paired comparisons between agents."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from reports import intervals
from reports.causes import CAUSE_COUNT_COLUMNS, build_cause_indicators
from reports.failures import OUTCOMES
from reports.paired_tests import apply_holm_correction, run_paired_test
from reports.run_format import CONTROLS, STRESS, WRONG_GOAL
from reports.runs import EvaluationSetup
from reports.task_metrics import TASK_METRICS, select_task_metrics

ALL_TIERS = "all"
_RATE_METRICS = ("success", "spl", "soft_spl", "path_efficiency")
METRICS = {
    **dict.fromkeys(_RATE_METRICS, intervals.compute_rate_interval),
    "final_distance_m": intervals.compute_mean_interval,
    "latency_ms": intervals.compute_median_interval,
}
_DISTANCE_EDGES_M = np.array([0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, math.inf])
_PAIR_COLUMNS = ["agent", "other", "episodes", "wins", "losses", "gap", "gap_low", "gap_high"]
_PAIR_COLUMNS += ["p_value", "p_holm", "significant", "episodes_to_settle"]
_PAIR_COLUMNS += ["spl_gap", "spl_p_value", "spl_p_holm"]


@dataclass(frozen=True)
class SetupResults:
    """All statistics of one set-up."""

    setup: EvaluationSetup
    agents: dict[str, dict[str, Any]]  # those that have finished an episode
    episodes: pd.DataFrame  # those that all these agents have finished
    excluded_count: int
    summary: pd.DataFrame
    by_scene: pd.DataFrame
    by_distance: pd.DataFrame
    comparisons: pd.DataFrame
    controls: pd.DataFrame
    control_comparisons: pd.DataFrame
    stress: pd.DataFrame

    @property
    def ranked_summary(self) -> pd.DataFrame:
        """Each agent's summary row over all tiers, by descending success rate."""
        rows = self.summary[self.summary["tier"] == ALL_TIERS]
        return rows.sort_values("success", ascending=False, kind="stable")

    @property
    def ranking(self) -> list[dict[str, Any]]:
        """The rows of `ranked_summary`."""
        return self.ranked_summary.to_dict("records")

    @property
    def stress_conditions(self) -> dict[str, dict[str, Any]]:
        """The label, unit and nominal severity of each stress condition."""
        return _get_stress_conditions(self.setup)

    def name_models(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `table` with a model column after its `agent` and `other` columns."""
        table, models = table.copy(), self.setup.models
        table.insert(1, "model", table["agent"].map(models))
        if "other" in table:
            others = table["other"].mask(table["other"] == WRONG_GOAL, table["agent"])
            table.insert(3, "other_model", others.map(models))
        return table


def analyse_setup(setup: EvaluationSetup) -> SetupResults:
    finished = setup.collect_episodes()
    started = set(finished["agent"].unique())
    agents = {name: spec for name, spec in setup.agents.items() if name in started}
    common = finished[finished.groupby("episode_id")["agent"].transform("size") == len(agents)]
    episodes = common.sort_values("agent", key=lambda a: a.map(_index_names(agents)), kind="stable")

    def summarise_agents(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
        rows = summarise_episodes(table, ["agent", *keys])
        for field in ("standing", "flops"):
            rows[field] = [agents.get(name, {}).get(field) for name in rows["agent"]]
        return rows.astype({"flops": float})  # even if every value is None

    # A tier that is named "all" must stay distinct from the total.
    renamed = {ALL_TIERS: f"{ALL_TIERS} (tier)"}
    tiered = episodes.assign(tier=episodes["tier"].replace(renamed))
    tiers = [*(setup.settings.get("tiers") or []), *episodes["tier"].unique()]
    tiers = [*(renamed.get(tier, tier) for tier in tiers), ALL_TIERS]
    order = {"agent": _index_names(agents), "tier": _index_names(tiers)}
    by_tier = summarise_agents(pd.concat([tiered, episodes.assign(tier=ALL_TIERS)]), "tier")

    bins = np.searchsorted(_DISTANCE_EDGES_M[1:-1], episodes["geodesic_m"], "right")
    binned = episodes.assign(from_m=_DISTANCE_EDGES_M[bins], to_m=_DISTANCE_EDGES_M[bins + 1])
    controls = setup.collect_episodes(CONTROLS)
    controls = controls[controls["episode_id"].isin(episodes["episode_id"])]
    comparisons = _compare_agents(episodes)
    return SetupResults(
        setup=setup,
        agents=agents,
        episodes=episodes,
        excluded_count=len(finished) - len(episodes),
        summary=by_tier.sort_values(
            [*order], key=lambda c: c.map(order[c.name]), ignore_index=True
        ),
        by_scene=summarise_agents(episodes, "scene"),
        by_distance=summarise_agents(binned.sort_values("from_m", kind="stable"), "from_m", "to_m"),
        comparisons=comparisons,
        controls=summarise_episodes(controls, ["agent", "control"]),
        control_comparisons=_compare_with_controls(episodes, controls, comparisons),
        stress=summarise_agents(_collect_stress_episodes(setup, episodes), "stress", "severity"),
    )


def summarise_episodes(episodes: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return one row per value of `keys`, with metric intervals, and outcome and cause counts."""
    metrics = METRICS | {m: TASK_METRICS[m].compute_interval for m in select_task_metrics(episodes)}
    values = {name: episodes[name].to_numpy(float) for name in [*metrics, "geodesic_m"]}
    for name in metrics.keys() & TASK_METRICS.keys():
        if source_columns := TASK_METRICS[name].source_columns:
            values[name] = episodes[list(source_columns)].to_numpy(float)
    cause_indicators = build_cause_indicators(episodes)
    scenes, outcomes = pd.factorize(episodes["scene"])[0], episodes["outcome"].to_numpy()
    key_values, rows = episodes[keys].to_numpy(), []
    groups = episodes.groupby(keys, sort=False).indices.values()
    for indices in sorted(groups, key=lambda group: group[0]):
        row = [*key_values[indices[0]], len(indices), len(set(scenes[indices]))]
        for name, compute_interval in metrics.items():
            row += compute_interval(values[name][indices], scenes[indices])
        counts = Counter(outcomes[indices])
        row += [values["geodesic_m"][indices].mean(), *(counts[o] for o in OUTCOMES)]
        rows.append([*row, *cause_indicators[indices].sum(0)])
    columns = [*keys, "episodes", "scenes"]
    columns += [name + suffix for name in metrics for suffix in ("", "_low", "_high")]
    columns += ["geodesic_m", *(f"{outcome}_count" for outcome in OUTCOMES), *CAUSE_COUNT_COLUMNS]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(CAUSE_COUNT_COLUMNS, "Int64"))


def _get_stress_conditions(setup: EvaluationSetup) -> dict[str, dict[str, Any]]:
    keys = [key for run in setup.runs for key in run.parts[STRESS]["stress"].unique()]
    stored = {key: value for run in setup.runs for key, value in run.metadata["stress"].items()}
    return {key: {"label": key, "unit": "", "nominal": 0.0, **stored.get(key, {})} for key in keys}


def _index_names(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(dict.fromkeys(names))}


def _compare_agents(episodes: pd.DataFrame) -> pd.DataFrame:
    rows = dict(list(episodes.groupby("agent", sort=False)))
    ranked = sorted(rows, key=lambda name: -rows[name]["success"].mean())
    return _compare_pairs([(a, b, rows[a], rows[b]) for a, b in itertools.combinations(ranked, 2)])


def _compare_with_controls(
    episodes: pd.DataFrame, controls: pd.DataFrame, comparisons: pd.DataFrame
) -> pd.DataFrame:
    """Return the tests of each agent against the controls.

    A pair whose control also ran as an agent repeats its row of `comparisons`, with that p-value.
    """
    pairs = [
        (agent, control, agent_rows, control_rows)
        for agent, agent_rows in episodes.groupby("agent", sort=False)
        for (name, control), control_rows in controls.groupby(["agent", "control"], sort=False)
        if (name == control) != (name == agent)  # a fixed control, or this agent with a wrong goal
    ]
    repeated = pd.concat([comparisons, _swap_pairs(comparisons)]).to_dict("records")
    rows = {(row["agent"], row["other"]): row for row in repeated}
    tests = _compare_pairs([pair for pair in pairs if pair[:2] not in rows])
    rows |= {(row["agent"], row["other"]): row for row in tests.to_dict("records")}
    return _create_pair_table([rows[pair[:2]] for pair in pairs])


def _swap_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the comparisons `pairs` with the roles of `agent` and `other` exchanged."""
    names = {"agent": "other", "wins": "losses", "gap_low": "gap_high"}
    swapped = pairs.rename(columns=names | {second: first for first, second in names.items()})
    gaps = ["gap", "gap_low", "gap_high", "spl_gap"]
    swapped[gaps] = 0 - swapped[gaps]  # unlike negation, this gives no -0.0
    return swapped


def _compare_pairs(pairs: Sequence[tuple[str, str, pd.DataFrame, pd.DataFrame]]) -> pd.DataFrame:
    """Return a paired test for each of `pairs`, corrected together as one family."""
    tests, spl_tests, columns = [], [], ["episode_id", "scene", "success", "spl"]
    for _, _, first, second in pairs:
        merged = first[columns].merge(second[columns], on="episode_id", suffixes=("", "_other"))
        tests.append(run_paired_test(merged["success"], merged["success_other"], merged["scene"]))
        spl_tests.append(run_paired_test(merged["spl"], merged["spl_other"], merged["scene"]))
    corrected = [
        apply_holm_correction([t.p_value for t in family]) for family in (tests, spl_tests)
    ]
    # Holm's procedure divides alpha only among the pairs that are not yet significant.
    alpha, rows = intervals.ALPHA / max(int((corrected[0] >= intervals.ALPHA).sum()), 1), []
    for pair, test, spl, p_holm, spl_p_holm in zip(pairs, tests, spl_tests, *corrected):
        (gap, low, high), significant, sample_size = test.gap, int(p_holm < intervals.ALPHA), None
        if not significant:  # an interval that excluded 0 would contradict the test
            low, high, sample_size = min(low, 0.0), max(high, 0.0), test.estimate_sample_size(alpha)
        row = [*pair[:2], test.pair_count, test.wins, test.losses, gap, low, high, test.p_value]
        row += [p_holm, significant, sample_size, spl.gap.estimate, spl.p_value, spl_p_holm]
        rows.append(row)
    return _create_pair_table(rows)


def _create_pair_table(rows: list[Any]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=_PAIR_COLUMNS).astype({"episodes_to_settle": "Int64"})


def _collect_stress_episodes(setup: EvaluationSetup, episodes: pd.DataFrame) -> pd.DataFrame:
    """Return the stress episodes, plus the same `episodes` at each condition's nominal severity."""
    stressed, conditions, tables = setup.collect_episodes(STRESS), _get_stress_conditions(setup), []
    for key, rows in stressed.groupby("stress", sort=False):
        nominal = episodes[episodes["agent"].isin(rows["agent"])]
        rows = pd.concat([nominal.assign(stress=key, severity=conditions[key]["nominal"]), rows])
        rows = rows.drop_duplicates(["agent", "episode_id", "severity"])
        # Every point of a plot uses the same episodes, even while the sweep is unfinished.
        point_count = rows.groupby(["agent", "severity"]).ngroups
        rows = rows[rows.groupby("episode_id")["agent"].transform("size") == point_count]
        tables.append(rows.sort_values("severity", kind="stable"))
    return pd.concat(tables) if tables else stressed
