"""The conclusions and warnings that a report states for one set-up."""

from typing import Any

from reports import formatting
from reports.formatting import Row, format_count, format_p_value, join_names
from reports.paired_tests import TIE_GAP
from reports.run_format import WRONG_GOAL
from reports.tables import SetupResults

_MIN_RELIABLE_SCENES = 5
_MAX_INCONCLUSIVE_GAPS = _MAX_SIGNIFICANT_GAPS = 3  # stated after the headline


def describe_sample(results: SetupResults) -> str:
    """Return a short sentence for captions: the episode count, the protocol and the simulator."""
    settings, size = results.setup.settings, _format_sample_size(results)
    if results.setup.on_robot:
        return f"{size}, on a real robot."
    return f"{size}, {settings['protocol']['name']} protocol, {settings['simulator']} simulator."


def _format_sample_size(results: SetupResults) -> str:
    size = format_count(results.episodes["episode_id"].nunique(), "episode")
    if benchmark := results.setup.runs[0].metadata.get("benchmark"):
        size += f" of {benchmark}"
    return f"{size} in {format_count(results.episodes['scene'].nunique(), 'scene')}"


def describe_setup(results: SetupResults) -> str:
    settings, size = results.setup.settings, _format_sample_size(results)
    protocol = settings["protocol"]
    if results.setup.on_robot:
        return (
            f"{size}, on a real {settings['robot']['name']} robot. The operator judged every "
            f"outcome, and success is within {protocol['radius_m']:g} m of the goal."
        )
    rule = "the agent must stop" if protocol["agent_stops"] else "the environment declares success"
    return (
        f"{size}, with the {settings['robot']['name']} "
        f"robot on the {settings['simulator']} simulator. Under the {protocol['name']} protocol "
        f"{rule} within {protocol['radius_m']:g} m of the goal, and contact "
        f"{'ends the episode' if protocol['contact_fails'] else 'is counted'}"
        f"{', with sliding' * bool(protocol.get('sliding'))}. Time "
        f"{'runs on' if settings.get('realtime') else 'pauses'} during inference."
    )


def rank_unprivileged_agents(results: SetupResults) -> list[dict[str, Any]]:
    """Return the ranking without privileged agents, or all of it if every agent is privileged."""
    ranking = results.ranking
    return [row for row in ranking if not results.agents[row["agent"]].get("privileged")] or ranking


def build_headline(results: SetupResults) -> str:
    if not (rows := rank_unprivileged_agents(results)):
        return "No episode has been finished by every agent yet."
    best, pairs = rows[0], _select_leader_pairs(results)
    names = {
        agent: formatting.format_agent(agent, model)
        for agent, model in results.setup.models.items()
    }
    name, scope = names[best["agent"]], " in this scene" * (best["scenes"] == 1)
    if not pairs:
        return f"{name} reaches {best['success']:.1%} of goals{scope}."
    if inconclusive := [names[pair["other"]] for pair in pairs if not pair["significant"]]:
        if pairs[0]["gap"] == 0:
            return f"No clear winner: {join_names([name, *inconclusive])} cannot be told apart."
        lead = f"the lead of {name} over {join_names(inconclusive)}"
        return f"No clear winner: {lead} is not statistically significant."
    qualifier = " of the agents without a map" * (len(rows) < len(results.agents))
    return f"{name} is the best{qualifier}{scope}, and its lead is statistically significant."


def list_findings(results: SetupResults) -> list[str]:
    """Return the sentences that follow the headline."""
    pairs, comparisons = _select_leader_pairs(results), results.control_comparisons
    inconclusive = [pair for pair in pairs if not pair["significant"]]
    # The pairs that justify the headline, and then the largest significant gaps.
    stated = inconclusive[:_MAX_INCONCLUSIVE_GAPS] or pairs[:1]
    stated += [pair for pair in _select_largest_gaps(results) if pair not in stated]
    findings = [_describe_pair(pair) for pair in stated]
    for agent in (row["agent"] for row in rank_unprivileged_agents(results)):
        pairs = comparisons[comparisons["agent"] == agent].to_dict("records")
        findings += [_describe_goal_use(pair) for pair in pairs if pair["other"] == WRONG_GOAL]
        blind = [pair for pair in pairs if pair["other"] in ("random", "forward")]
        if names := [p["other"] for p in blind if not (p["significant"] and p["gap"] > 0)]:
            findings.append(f"{agent} is not shown to beat the blind {join_names(names)} control.")
        findings += _describe_stress_effect(results, agent)
    return findings


def describe_severity(results: SetupResults, row: Row) -> str:
    condition = results.stress_conditions[row["stress"]]
    return f"{condition['label']} at {row['severity']:g} {condition['unit']}".strip()


def _describe_pair(pair: Row) -> str:
    first, second, gap = pair["agent"], pair["other"], 100 * pair["gap"]
    test = f"95% interval {formatting.format_gap_interval(pair)}, {format_p_value(pair['p_holm'])}"
    if pair["significant"]:
        return f"{first} beats {second} by {gap:.1f} points ({test})."
    sample = f"About {pair['episodes_to_settle']:,} episodes in all, adding new scenes,"
    if gap == 0:
        return f"{first} and {second} tie. {sample} would find a gap of {100 * TIE_GAP:.0f} points."
    return (
        f"{first} leads {second} by {gap:.1f} points, which is not statistically significant "
        f"({test}). {sample} would settle a gap of that size."
    )


def list_warnings(results: SetupResults) -> list[str]:
    runs, warnings = results.setup.runs, []
    for run in runs:
        if not run.metadata["complete"]:
            warnings.append(f"The run {run.name} is unfinished, so these figures will change.")
        if failed := run.metadata["failed_scenes"]:
            reasons = join_names([f"{scene} ({reason})" for scene, reason in failed.items()])
            warnings.append(f"{format_count(len(failed), 'scene')} failed to run: {reasons}.")
    if pending := [name for name in results.setup.agents if name not in results.agents]:
        warnings.append(f"No episode is finished yet for {join_names(pending)}.")
    if results.excluded_count:
        warnings.append(
            "The tables use only the episodes that every agent has finished, which leaves out "
            f"{format_count(results.excluded_count, 'result')}. episodes.csv has them all."
        )
    if len({(run.settings.get("task"), run.settings.get("navmeshes")) for run in runs}) > 1:
        warnings.append("These runs share episodes, but the harness or its navmeshes changed.")
    spacings: dict[str, set[Any]] = {}
    for spec in results.agents.values():
        spacings.setdefault(spec.get("name", ""), set()).add(spec.get("waypoint_spacing_m"))
    if names := [name for name, values in spacings.items() if len(values - {None}) > 1]:
        warnings.append(f"The waypoint spacing of {join_names(names)} differs between its entries.")
    if len(errors := results.episodes.dropna(subset="error")):
        first = errors.iloc[0]
        warnings.append(
            f"{format_count(len(errors), 'episode')} ended in an agent error, such as "
            f"{first['agent']} on {first['episode_id']}: {first['error'][:300]}"
        )
    episodes = results.episodes
    if len(blank_ids := episodes.loc[episodes["blank_goal"] == 1, "episode_id"].unique()):
        warnings.append(
            f"The goal image is blank in {len(blank_ids):,} of "
            f"{format_count(episodes['episode_id'].nunique(), 'episode')}, such as {blank_ids[0]}. "
            "They are scored, and marked as blank_goal in episodes.csv."
        )
    if 0 < (scene_count := results.episodes["scene"].nunique()) < _MIN_RELIABLE_SCENES:
        warnings.append(
            "With one scene, intervals and tests say nothing about other scenes."
            if scene_count == 1
            else f"With only {scene_count} scenes, intervals are rough and only large gaps show."
        )
    return warnings


def list_run_notes(results: SetupResults) -> list[str]:
    return list(dict.fromkeys(note for run in results.setup.runs for note in run.metadata["notes"]))


def _select_leader_pairs(results: SetupResults) -> list[dict[str, Any]]:
    names, pairs = [row["agent"] for row in rank_unprivileged_agents(results)], results.comparisons
    return pairs[pairs["agent"].isin(names[:1]) & pairs["other"].isin(names)].to_dict("records")


def _select_largest_gaps(results: SetupResults) -> list[dict[str, Any]]:
    """Return the largest statistically significant gaps among the ranked agents, largest first."""
    names, pairs = [row["agent"] for row in rank_unprivileged_agents(results)], results.comparisons
    pairs = pairs[pairs["agent"].isin(names) & pairs["other"].isin(names)]
    pairs = pairs[pairs["significant"] == 1].sort_values("gap", ascending=False, kind="stable")
    return pairs.head(_MAX_SIGNIFICANT_GAPS).to_dict("records")


def _describe_stress_effect(results: SetupResults, agent: str) -> list[str]:
    rows = results.stress[results.stress["agent"] == agent].to_dict("records")
    nominal = {key: condition["nominal"] for key, condition in results.stress_conditions.items()}
    baseline = {r["stress"]: r["success"] for r in rows if r["severity"] == nominal[r["stress"]]}
    drops = [(baseline[r["stress"]] - r["success"], r) for r in rows if r["stress"] in baseline]
    if not drops:
        return []
    drop, worst = max(drops, key=lambda entry: entry[0])
    if drop <= 0:
        return [f"No stress that was tried lowered {agent}'s success."]
    change = f"from {baseline[worst['stress']]:.1%} to {formatting.format_success(worst)}"
    return [f"Under stress, {agent} fell furthest {change}: {describe_severity(results, worst)}."]


def _describe_goal_use(pair: Row) -> str:
    gap = 100 * pair["gap"]
    change = f"{'falls' if gap > 0 else 'rises'} by {abs(gap):.1f} points" if gap else "is the same"
    verb = "uses" if pair["significant"] and gap > 0 else "is not shown to use"
    return (
        f"{pair['agent']} {verb} its goal: given another episode's, its success {change} "
        f"({format_p_value(pair['p_holm'])})."
    )
