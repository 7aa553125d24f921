import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from agents import plugins
from agents.core.protocol import AgentSpec, Decision
from agents.navwam import NavwamAgent
from agents.options import NavwamOptions
from agents.oracle import Oracle
from agents.registry import AGENT_NAMES, AgentConfig, get_option_names
from harness.check_agent import AgentCheckError, check_agent
from harness.cli.agent_flags import AgentFlags
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

DOCS = Path(__file__).parents[2] / "docs" / "agents"
COUNTER = """
class Counter:
    history, training_domains = 2, ["Houses"]
    def __init__(self, checkpoint=None):
        self.observations = []
    def reset(self):
        self.observations.clear()
    def act(self, observation):
        self.observations.append(observation)
        return [[0.01 * len(self.observations), 0, 0]]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(COUNTER)
    yield tmp_path
    sys.modules.pop("mine", None)
    plugins.find_entry_points.cache_clear()


def parse_agent_flags(*agent, **flags):
    flags = {key: tuple(value.split()) for key, value in flags.items()}
    return AgentFlags(agent, **flags).create_agent_configs(Robot())


def test_options_are_assigned_per_agent():
    configs = parse_agent_flags(
        *("navwam", "navwam@b", "Direct", "random", "navwam"),
        checkpoint="navwam@b=x direct=lr=0.1/y",
        sampler_steps="4 direct=1",
    )
    assert [(config.name, config.checkpoint, config.sampler_steps) for config in configs] == [
        ("navwam", None, 4),
        ("navwam@b", "x", 4),
        ("Direct", "lr=0.1/y", 1),
        ("random", None, None),
    ]
    assert set(pickle.loads(pickle.dumps(configs))) == set(configs)
    assert parse_agent_flags("navwam", "oracle", checkpoint="lr=1/x")[0].checkpoint == "lr=1/x"


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_every_option_has_a_flag_and_reaches_the_agent_options(name):
    flags = dict.fromkeys(get_option_names(name), "2")
    (config,) = parse_agent_flags(name, **flags)
    values = config.select_options().to_dict()
    assert values.keys() == flags.keys() and {float(value) for value in values.values()} == {2}
    assert config.timeout_s == 2
    assert AgentConfig(name, Robot()).timeout_s == (7200 if name.endswith("_cem") else 120)


@pytest.mark.parametrize(
    ("agents", "flags", "message"),
    [
        ("navwam direct", {"checkpoint": "x"}, "could be for navwam or direct"),
        ("random", {"checkpoint": "x"}, "None of these agents"),
        ("navwam random", {"checkpoint": "random=x"}, "random takes no --checkpoint"),
        ("navwam", {"checkpoint": "navwam=x navwam=y"}, "twice"),
        ("navwam", {"checkpoint": "x y"}, "AGENT=VALUE"),
        ("navwam", {"checkpoint": "navwam="}, "empty"),
        ("navwam", {"sampler_steps": "direct=2"}, "a name from --agent"),
        ("navwam", {"best_of": "0"}, "from 1 to 256"),
        ("navwam", {"deadline": "nan"}, "--deadline is nan"),
        ("navwan", {}, "Did you mean navwam"),
        ("localhost:8000", {}, "ws://localhost:8000"),
    ],
)
def test_ambiguous_or_invalid_flags_are_rejected(agents, flags, message):
    with pytest.raises(UserError, match=message):
        parse_agent_flags(*agents.split(), **flags)


@pytest.mark.parametrize(
    ("domains", "domain", "standing"),
    [
        (("houses",), "houses", "in-domain"),
        (("houses",), "hm3d", "zero-shot"),
        (("houses",), "other", "zero-shot"),
        (("other",), "other", "unknown"),
        ((), "houses", "untrained"),
        (None, "houses", "unknown"),
    ],
)
def test_spec_record_includes_standing(domains, domain, standing):
    assert AgentSpec("a", "", training_domains=domains).to_record(domain)["standing"] == standing


@pytest.mark.parametrize("name", ["mine:Counter", "mine.py:Counter@b", "Counting"])
def test_single_episode_class_gets_one_instance_per_slot(project, make_observation, name):
    dist_info = project / "mine-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        f"[{plugins.ENTRY_POINT_GROUP}]\ncounting = mine:Counter\n"
    )
    if name == "Counting":
        sys.path.append(str(project))
        plugins.find_entry_points.cache_clear()
    agent = AgentConfig(name, Robot()).create_agent()
    assert (agent.spec.history, agent.spec.batched) == (2, False)
    assert agent.spec.get_standing("houses") == "in-domain"
    agent.reset(0, 0)
    agent.act({0: make_observation()})
    agent.reset(1, 0)
    decisions = agent.act({0: make_observation(1), 1: make_observation()})
    assert [decisions[slot].waypoints[0, 0] for slot in (0, 1)] == [0.02, 0.01]


def test_undeclared_model_name_includes_the_checkpoint(project):
    agent = AgentConfig("mine:Counter", Robot(), "runs/tuned.pt").create_agent()
    assert agent.spec.name == "Counter from tuned.pt"


def test_torch_module_with_history_list_is_adapted(make_observation):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.history, self.horizon, self.head = [], np.int64(2), torch.nn.Linear(3, 3)

        def act(self, observation):
            return self.head(torch.zeros(2, 3))

    agent = plugins.adapt_agent(Network)
    assert (agent.spec.history, agent.spec.horizon, agent.spec.parameters) == (1, 2, None)
    assert agent.act({0: make_observation()})[0].waypoints.shape == (2, 3)


def test_fingerprint_changes_with_code_and_weights(project):
    fingerprints = []
    for file, text in [("w", "1"), ("w", "1"), ("w", "22"), ("mine.py", COUNTER + "\n#")]:
        (project / file).write_text(text)
        fingerprints.append(
            AgentConfig("mine:Counter", Robot(), "w").create_agent().spec.fingerprint
        )
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (COUNTER, "mine:Other", "no class or function 'Other'"),
        (COUNTER, "absent.py:A", "no file absent.py"),
        (COUNTER, "absent:A", "No module named 'absent'"),
        ("x = 1\n1 / 0", "mine:A", r"ZeroDivisionError.*mine.py, line 2"),
        ("class A: pass", "mine:A", "needs a method act"),
        ("class A:\n history = 'two'\n act = print", "mine:A", "history is 'two'"),
        ("class A:\n def __init__(self, size): pass", "mine:A", "could not be constructed.*size"),
    ],
)
def test_load_failure_reports_cause(project, source, name, message):
    (project / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        AgentConfig(name, Robot()).create_agent()


def test_documented_example_passes_check(project):
    page = (DOCS / "own.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (project / "mine.py").write_text(example)
    assert len(example.splitlines()) < 20
    assert int(re.search(r"towards the goal in (\d+) of 20", check_agent("mine:Seeker"))[1]) >= 12


@pytest.mark.parametrize("name", ["oracle", "random", "forward", "still"])
def test_oracle_and_baselines_pass_check(name):
    assert ("in 20 of 20 pairs" if name == "oracle" else "ignores its goal") in check_agent(name)


def test_shipped_policies_pass_check():
    assert "too few" not in check_agent(NavwamAgent(NavwamOptions("navwam-nano")))
    summary = check_agent("scout")
    assert summary.startswith("scout (navwam-nano-scout) passed")
    assert int(re.search(r"towards the goal in (\d+) of 20", summary)[1]) >= 15


class CorruptedOracle(Oracle):
    def __init__(self, corrupt_waypoints):
        super().__init__(Robot())
        self.corrupt_waypoints = corrupt_waypoints

    def act(self, batch):
        decisions = super().act(batch).items()
        return {
            slot: replace(d, waypoints=self.corrupt_waypoints(d.waypoints)) for slot, d in decisions
        }


@pytest.mark.parametrize(
    ("corrupt_waypoints", "message"),
    [
        (lambda w: w * (1, -1, -1), "mirrored"),
        (lambda w: w * (1, -1, 1), "moves one way as it turns the other"),
        (lambda w: w * (-1, 1, 1), "backwards"),
        (lambda w: w[:, [1, 0, 2]], "sideways"),
        (lambda w: w * (4, 4, 1), "Give metres"),
        (lambda w: w * (1, 1, 57.3), "Give radians"),
        (lambda w: w.cumsum(0), "Give increments"),
        (lambda w: w[0], r"shape \(3,\)"),
        (lambda w: w[:, :2], r"shape \(4, 2\)"),
        (lambda w: w * np.nan, "NaN"),
        (lambda w: w[9], r"IndexError.*test_plugins.py"),
    ],
)
def test_check_reports_each_waypoint_error(corrupt_waypoints, message):
    with pytest.raises(AgentCheckError, match=message):
        check_agent(CorruptedOracle(corrupt_waypoints))


def test_check_validates_predicted_views():
    class FloatViewsAgent:
        def act(self, observation):
            views = observation.views / 255 if observation.wants_views else None
            return Decision([[0.1, 0, 0]], predicted_views=views)

    with pytest.raises(AgentCheckError, match="predicted_views"):
        check_agent(FloatViewsAgent)


def test_check_detects_state_leaks():
    class NoResetAgent:
        turn = 0.0

        def act(self, observation):
            self.turn += 0.01
            return [[0.1, 0, self.turn % 0.5]]

    class SharedStateAgent:
        spec = AgentSpec("shared", "")

        def reset(self, slot, seed):
            self.queries = 0

        def act(self, batch):
            self.queries += len(batch)
            return dict.fromkeys(batch, Decision(np.array([[0.01 * self.queries, 0, 0]])))

    for agent, message in (
        (NoResetAgent, "after another episode"),
        (SharedStateAgent(), "by slot"),
    ):
        with pytest.raises(AgentCheckError, match=message):
            check_agent(agent)


def test_every_agent_has_a_page_with_the_same_headings():
    index = (DOCS / "README.md").read_text(encoding="utf-8")
    pages = [DOCS / re.search(rf"\[`{name}`\]\((.*?)\)", index)[1] for name in AGENT_NAMES]
    headings = {tuple(re.findall("(?m)^## .*", page.read_text(encoding="utf-8"))) for page in pages}
    assert [len(each) for each in headings] == [4]
