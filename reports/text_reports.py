"""Format a report as plain text, Markdown or LaTeX."""

from collections.abc import Sequence

from reports import causes, conclusions, formatting, table_formats
from reports.conclusions import build_headline, describe_setup, list_findings, list_warnings
from reports.display_tables import BREAKDOWN_KEYS, build_display_tables, format_estimate
from reports.formatting import MISSING_VALUE, format_success, join_names
from reports.table_formats import DisplayTable, escape_markdown, format_text_table
from reports.tables import SetupResults
from reports.task_metrics import TASK_METRICS, select_task_metrics
from reports.tiers import describe_tiers


def format_plain_text(all_results: Sequence[SetupResults]) -> str:
    """Return the terminal summary of `all_results`: success by tier, and the conclusions."""
    lines = []
    for index, results in enumerate(all_results):
        settings, title = results.setup.settings, "Success on the robot, judged by the operator"
        if not results.setup.on_robot:
            title = f"Success under the {settings['protocol']['name']} protocol, "
            title += f"on the {settings['simulator']} simulator"
        lines += ["", *format_setup_title(all_results, index), title]
        lines += format_text_table(_build_terminal_table(results)).splitlines()
        if rows := results.name_models(results.controls).to_dict("records"):
            scores = [f"{formatting.format_control_name(r)} {format_success(r)}" for r in rows]
            lines.append(f"Controls: {', '.join(scores)}")
        for metric in select_task_metrics(results.summary):
            scores = [f"{row['agent']} {format_estimate(row, metric)}" for row in results.ranking]
            lines.append(f"{TASK_METRICS[metric].title}: {', '.join(scores)}")
        lines += ["", build_headline(results), *list_findings(results)]
        for row in conclusions.rank_unprivileged_agents(results):
            if row["success"] < 1:
                failures = formatting.format_main_failures(row)
                lines.append(f"Main failures of {row['agent']}: {failures}.")
                if text := formatting.format_causes(row):
                    lines.append(f"  Causes: {text}.")
        lines += [*list_warnings(results), *conclusions.list_run_notes(results)]
    # Names from files or servers must not inject terminal control sequences.
    return "\n".join(map(table_formats.replace_unprintable, lines)).replace("\N{MINUS SIGN}", "-")


def format_markdown(all_results: Sequence[SetupResults]) -> str:
    blocks = []
    for index, results in enumerate(all_results):
        (title,) = format_setup_title(all_results, index) or ["Closed-loop results"]
        blocks += [f"# {escape_markdown(title)}\n", escape_markdown(describe_setup(results)) + "\n"]
        sentences = [build_headline(results), *list_findings(results), *list_warnings(results)]
        blocks.append(_format_markdown_list(sentences))
        obstacles = {causes.OBSTACLE_LABELS[k]: rule for k, rule in causes.OBSTACLE_RULES.items()}
        definitions = {
            "success": describe_tiers(results.episodes),
            "causes": {**obstacles, "goal never seen": causes.GOAL_SEEN_RULE},
        }
        for key, table in _select_main_tables(all_results, index).items():
            blocks.append(f"**{escape_markdown(table.caption)}**\n")
            blocks.append(table_formats.format_markdown_table(table.rows))
            if terms := definitions.get(key):
                blocks.append(_format_markdown_list([f"{t}: {text}" for t, text in terms.items()]))
    return "\n".join(blocks)


def format_latex(all_results: Sequence[SetupResults]) -> str:
    blocks = []
    for index, results in enumerate(all_results):
        for line in (*format_setup_title(all_results, index), describe_setup(results)):
            blocks.append(f"% {table_formats.escape_latex(line)}")
        blocks += [
            table.format_latex() for table in _select_main_tables(all_results, index).values()
        ]
    return "\n".join(blocks)


def format_setup_title(all_results: Sequence[SetupResults], index: int) -> list[str]:
    """Return the title line of set-up `index`, or no line if there is only one set-up."""
    setup = all_results[index].setup
    title = f"Set-up {index + 1}: {join_names([run.name for run in setup.runs])}"
    if index:
        title += f" (differs from set-up 1 in {join_names(setup.differences, 5)})"
    return [title] * (len(all_results) > 1)


def _format_markdown_list(items: Sequence[str]) -> str:
    return "".join(f"- {escape_markdown(item)}\n" for item in items)


def _select_main_tables(all_results: Sequence[SetupResults], index: int) -> dict[str, DisplayTable]:
    suffix = f"-setup{index + 1}" * (len(all_results) > 1)
    return build_display_tables(all_results[index], suffix, excluded_keys=BREAKDOWN_KEYS)


def _build_terminal_table(results: SetupResults) -> list[list[str]]:
    rows = [["agent", "model", *results.summary["tier"].unique(), "standing", "compute"]]
    for agent, group in results.summary.groupby("agent", sort=False):
        spec, cells = results.agents[agent], map(format_success, group.to_dict("records"))
        flops = formatting.format_flops(spec["flops"]).replace(MISSING_VALUE, "")
        rows.append([agent, spec["name"], *cells, formatting.format_standing(spec), flops])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]
