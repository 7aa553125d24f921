import numpy as np
import pytest

import reports
from reports import conclusions
from reports.runs import read_setups
from reports.tables import analyse_setup


def analyse_runs(*run_directories):
    (setup,) = read_setups(run_directories)
    return analyse_setup(setup)


def make_successes(success_count, episode_count):
    return [1] * success_count + [0] * (episode_count - success_count)


def test_load_computes_spl_softspl_and_path_efficiency(make_run):
    episodes = reports.load(make_run({"a": [1, 0]}, rows={"path_m": 4.0}))
    assert list(episodes.spl) == pytest.approx([3 / 4, 0])
    assert list(episodes.path_efficiency) == pytest.approx([2 / 4, 0])
    assert list(episodes.soft_spl) == pytest.approx([0.75 * 3 / 4, 1 / 3 * 3 / 4])


def test_tier_named_all_stays_distinct_from_total(make_run):
    results = analyse_runs(
        make_run({"a": make_successes(2, 6)}, scenes=2, tiers=["hard", "all", "7", "unused"])
    )
    assert list(results.summary.tier) == ["hard", "all (tier)", "7", "all"]
    assert list(results.summary.success_count) == [2, 0, 0, 2]
    assert list(results.by_scene.episodes) == [3, 3]
    assert results.by_distance[["from_m", "to_m"]].values.tolist() == [[3, 4]]


def test_paper_gap_is_not_significant_under_best_case_pairing(make_run):
    agents = {
        "NavWAM": make_successes(19, 24),
        "OmniVLA": make_successes(14, 24),
        "NWM": make_successes(4, 24),
    }
    results = analyse_runs(make_run(agents, scenes=4))
    assert (
        conclusions.build_headline(results)
        == "No clear winner: the lead of NavWAM over OmniVLA is not statistically significant."
    )
    assert list(results.comparisons.significant) == [0, 1, 1]
    assert results.comparisons.gap_low[0] <= 0 < results.comparisons.gap_low[1]
    assert 24 < results.comparisons.episodes_to_settle[0] < 100
    inconclusive, *significant = conclusions.list_findings(results)
    assert "20.8 points, which is not statistically significant" in inconclusive
    assert [sentence.split(" (")[0] for sentence in significant] == [
        "NavWAM beats NWM by 62.5 points",
        "OmniVLA beats NWM by 41.7 points",
    ]


def test_headline_excludes_privileged_agent(make_run):
    agents = {
        "oracle": make_successes(60, 60),
        "weak": make_successes(10, 60),
        "good": make_successes(40, 60),
    }
    specs = {name: {"privileged": name == "oracle"} for name in agents}
    results = analyse_runs(make_run(agents, metadata={"agents": specs}))
    assert conclusions.build_headline(results).startswith(
        "good is the best of the agents without a map"
    )
    assert conclusions.list_findings(results)[0].startswith("good beats weak by 50.0 points")


def test_headline_reports_tie(make_run):
    results = analyse_runs(make_run({"a": [1, 0] * 6, "b": [0, 1] * 6}))
    assert conclusions.build_headline(results) == "No clear winner: a and b cannot be told apart."


@pytest.mark.parametrize(
    ("aspect", "change"),
    [
        ("protocol", {"protocol": {"name": "paper", "radius_m": 0.1}}),
        ("robot", {"robot": {"name": "diablo", "radius_m": 0.3}}),
        ("simulator", {"simulator": "habitat"}),
        ("timing", {"realtime": "measured"}),
        ("episodes", {"seed": 1}),
        ("episodes", {"plan": "other"}),
        ("episodes", {"rows": {"goal": [0, 0, -3, 1.0]}}),
    ],
)
def test_runs_with_different_settings_are_not_pooled(make_run, aspect, change):
    run_directories = make_run({"a": [1, 1]}, plan="one"), make_run({"b": [0, 0]}, **change)
    setups = read_setups(run_directories)
    assert [(list(s.agents), s.differences) for s in setups] == [(["a"], []), (["b"], [aspect])]
    assert list(reports.load(*run_directories).setup) == [1, 1, 2, 2]


def test_unfinished_run_is_ranked_on_common_episodes(make_run):
    complete_run = make_run({"a": make_successes(4, 12)}, "whole")
    partial_run = make_run(
        {"b": make_successes(3, 4), "c": []}, "partial", metadata={"complete": False}
    )
    results = analyse_runs(complete_run, partial_run)
    assert [(r["agent"], r["success"]) for r in results.ranking] == [("a", 1), ("b", 0.75)]
    text = " ".join(conclusions.list_warnings(results))
    assert "partial is unfinished" in text and "8 results" in text and "yet for c" in text
    assert len(reports.load(complete_run, partial_run)) == 16


def test_same_name_agents_are_relabelled_and_duplicates_merged(make_run):
    old = make_run({"a": [1, 0], "base": [0, 0]}, "old")
    new = make_run({"a": [1, 1], "base": [0, 0]}, "new")
    results = analyse_runs(old, new, old)
    assert list(results.agents) == ["a (old)", "base", "a (new)"]
    assert list(results.episodes.groupby("agent").size()) == [2, 2, 2]


def test_controls_detect_goal_use_and_are_not_ranked(make_run):
    controls = [
        ("seeing", "wrong_goal", make_successes(6, 60)),
        ("blind", "wrong_goal", make_successes(12, 60)),
    ]
    controls += [("forward", "forward", make_successes(11, 60))]
    run_directory = make_run(
        {"seeing": make_successes(50, 60), "blind": make_successes(12, 60)}, controls=controls
    )
    results = analyse_runs(run_directory)
    assert [row["agent"] for row in results.ranking] == ["seeing", "blind"]
    assert [sentence.split(" (")[0] for sentence in conclusions.list_findings(results)[1:]] == [
        "seeing uses its goal: given another episode's, its success falls by 73.3 points",
        "blind is not shown to use its goal: given another episode's, its success is the same",
        "blind is not shown to beat the blind forward control.",
    ]
    assert (
        len(reports.load(run_directory)) == 120
        and len(reports.load(run_directory, part="controls")) == 180
    )


def test_stress_curve_uses_same_episodes_at_every_severity(make_run):
    stress = [
        ("a", "height", 1.0, make_successes(2, 8)),
        ("a", "height", 0.3, make_successes(3, 4)),
    ]
    conditions = {"height": {"label": "Camera height", "unit": "m", "nominal": 0.65}}
    results = analyse_runs(
        make_run({"a": make_successes(6, 12)}, stress=stress, metadata={"stress": conditions})
    )
    expected = [[0.3, 4, 0.75], [0.65, 4, 1], [1, 4, 0.5]]
    np.testing.assert_allclose(results.stress[["severity", "episodes", "success"]], expected)
    text = "Under stress, a fell furthest from 100.0% to 50.0% (2/4): Camera height at 1 m."
    assert conclusions.list_findings(results) == [text]


def test_warnings_list_agent_errors_and_failed_scenes(make_run):
    rows = {"outcome": "agent_error", "error": "CUDA out of memory"}
    run_directory = make_run(
        {"a": [0]}, rows=rows, metadata={"failed_scenes": {"s9": "it is damaged"}}
    )
    text = " ".join(conclusions.list_warnings(analyse_runs(run_directory)))
    assert "a on s0/ahead/0: CUDA out of memory" in text and "s9 (it is damaged)" in text


def test_operator_verdict_overrides_outcome_rules(robot_run):
    results = analyse_runs(robot_run)
    assert results.episodes[["outcome", "steps", "final_distance_m"]].values.tolist() == [
        ["drift", 4, 4]
    ]
    assert "The operator judged" in conclusions.describe_setup(results)
