"""Build the tables that the Markdown summary, the LaTeX file and the page's downloads share."""

from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from reports import causes, conclusions, formatting
from reports.failures import OUTCOMES
from reports.formatting import METRIC_NAMES, MISSING_VALUE, Row
from reports.run_format import WRONG_GOAL
from reports.table_formats import DisplayTable
from reports.tables import ALL_TIERS, SetupResults
from reports.task_metrics import TASK_METRICS, select_task_metrics

# A header, and the function that formats its cell. Headers are not keys: a tier may be "Agent".
type Column = tuple[str, Callable[[Row], str]]

BREAKDOWN_KEYS = ("outcomes_by_tier", "metrics_by_tier", "metrics_by_distance", "metrics_by_scene")
_INTERVALS = "with 95% intervals"
_EPISODES: Column = "Episodes", lambda row: f"{row['episodes']:,}"


def build_display_tables(
    results: SetupResults, suffix: str = "", excluded_keys: Sequence[str] = ()
) -> dict[str, DisplayTable]:
    """Return the non-empty tables of `results` by key. `suffix` is appended to their names."""
    tables = {}
    agent_titles = {
        label: formatting.format_agent_title(label, model)
        for label, model in results.setup.models.items()
    }
    context = conclusions.describe_sample(results)
    for key, caption, data, text_columns, number_columns in _iterate_definitions(results):
        if len(data) and key not in excluded_keys:
            data = results.name_models(data)
            records = data.to_dict("records")
            if key == "success":
                records = [{**row, "tiers": _get_tier_rows(results, row)} for row in records]
                data = results.name_models(results.summary)
            text_columns = [
                ("Agent", _get_cell("agent")),
                ("Model", _get_cell("model")),
                *text_columns,
            ]
            columns = [*text_columns, *number_columns]
            rows = [[format_cell(row) for _, format_cell in columns] for row in records]
            tables[key] = DisplayTable(
                name=key.replace("_", "-") + suffix,
                caption=f"{caption}. {context}",
                rows=[[header for header, _ in columns], *rows],
                text_column_count=len(text_columns),
                data=data,
                agent_titles=agent_titles,
            )
    return tables


def format_estimate(row: Row, metric: str = "success") -> str:
    """Return the value of `metric` in `row`, followed by its interval if it has one."""
    value = formatting.format_metric(metric, row[metric])
    interval = formatting.format_interval(row, metric)
    return f"{value} ({interval})" if interval else value.replace(MISSING_VALUE, "n/a")


def _iterate_definitions(
    results: SetupResults,
) -> Iterator[tuple[str, str, pd.DataFrame, list[Column], list[Column]]]:
    """Yield each table's key, caption, rows, text columns and number columns."""
    summary, agents = results.summary, results.agents
    ranking, by_tier = results.ranked_summary, summary[summary["tier"] != ALL_TIERS]
    standing: Column = "Standing", lambda row: formatting.format_standing(agents[row["agent"]])
    tier: Column = "Tier", _get_cell("tier")

    tier_columns = [
        (f"{row['tier']} (n = {row['episodes']:,})", _get_tier_cell(row["tier"]))
        for row in summary.drop_duplicates("tier").to_dict("records")
    ]
    if ranking["flops"].notna().any():
        tier_columns.append(("Compute", lambda row: formatting.format_flops(row["flops"])))
    yield "success", f"Success by tier, {_INTERVALS}", ranking, [standing], tier_columns

    metrics = _list_metric_columns(list(METRIC_NAMES))
    caption = f"Mean metrics and median latency, {_INTERVALS}"
    yield "metrics", caption, ranking, [standing], metrics
    if task_metrics := select_task_metrics(ranking):
        columns = _list_metric_columns(task_metrics)
        yield "task_metrics", f"Task metrics, {_INTERVALS}", ranking, [], columns

    observed = [name for name in OUTCOMES if ranking[f"{name}_count"].any()]
    outcomes = [_EPISODES]
    outcomes += [
        (o.replace("_", " ").capitalize(), _get_count_cell(f"{o}_count")) for o in observed
    ]
    yield "outcomes", "How episodes ended", ranking, [], outcomes
    if ranking[causes.CAUSE_COUNT_COLUMNS].any(axis=None):
        caption = "Causes of failure: where the obstacle was at contact, and goals never seen"
        yield "causes", caption, ranking, [], _list_cause_columns(ranking)

    controls = results.controls
    control: Column = "Control", lambda row: formatting.describe_control(row["control"])
    success = _list_metric_columns(["success"])
    yield "controls", f"Success of the controls, {_INTERVALS}", controls, [control], success
    stress: Column = "Stress", lambda row: conclusions.describe_severity(results, row)
    columns = _list_metric_columns(["success", *select_task_metrics(results.stress)])
    for key in ("person", "furniture"):
        if results.stress[column_name := causes.OBSTACLE_COUNT_COLUMNS[key]].any():
            columns.append((f"Hit: {causes.OBSTACLE_LABELS[key]}", _get_count_cell(column_name)))
    yield "stress", f"Success under stress, {_INTERVALS}", results.stress, [stress], columns

    other = [("Against", _format_other_agent), ("Its model", _get_cell("other_model"))]
    gaps: list[Column] = [
        _EPISODES,
        ("Gap (points)", lambda pair: formatting.format_gap(pair["gap"])),
        ("95% interval", formatting.format_gap_interval),
        ("Test", lambda pair: formatting.format_p_value(pair["p_holm"])),
    ]
    caption = "Paired gaps in success{}, with Holm's correction"
    yield "gaps", caption.format(""), results.comparisons, other, gaps
    caption = caption.format(" over the controls")
    yield "control_gaps", caption, results.control_comparisons, other, gaps

    yield "outcomes_by_tier", "How episodes ended, by tier", by_tier, [tier], outcomes
    for name, table, column in (
        ("tier", by_tier, tier),
        ("distance", results.by_distance, ("Distance", formatting.format_distance_bin)),
        ("scene", results.by_scene, ("Scene", _get_cell("scene"))),
    ):
        yield f"metrics_by_{name}", f"Metrics by {name}, {_INTERVALS}", table, [column], metrics


def _list_metric_columns(metrics: Sequence[str]) -> list[Column]:
    def create_column(metric: str) -> Column:
        title = METRIC_NAMES.get(metric) or TASK_METRICS[metric].title
        return title, lambda row: format_estimate(row, metric)

    return [_EPISODES, *map(create_column, metrics)]


def _list_cause_columns(ranking: pd.DataFrame) -> list[Column]:
    return [
        _EPISODES,
        ("Failures", lambda row: f"{row['episodes'] - row['success_count']:,}"),
        *(
            (causes.OBSTACLE_LABELS[key].capitalize(), _get_count_cell(column))
            for key, column in causes.OBSTACLE_COUNT_COLUMNS.items()
            if key in ("in_view", "side", "behind") or ranking[column].any()
        ),
        ("Goal never seen", _get_count_cell("goal_unseen_failures")),
    ]


def _get_cell(column: str) -> Callable[[Row], str]:
    return lambda row: str(row[column])


def _get_count_cell(column: str) -> Callable[[Row], str]:
    return lambda row: "unknown" if pd.isna(row[column]) else f"{row[column]:,}"


def _get_tier_cell(tier: str) -> Callable[[Row], str]:
    return lambda row: format_estimate(row["tiers"][tier])


def _get_tier_rows(results: SetupResults, row: Row) -> dict[str, Row]:
    rows = results.summary[results.summary["agent"] == row["agent"]]
    return {tier_row["tier"]: tier_row for tier_row in rows.to_dict("records")}


def _format_other_agent(pair: Row) -> str:
    return "itself with a wrong goal" if pair["other"] == WRONG_GOAL else pair["other"]
