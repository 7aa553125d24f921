"""A researcher's repository: packages that have our names, and files that an agent depends on."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from harness.__main__ import COMMANDS
from scenes import source_code

AGENT = """
import importlib, pickle
from typing import TYPE_CHECKING

import policies.training
from agents import Decision, SHARED
from agents.core.protocol import Observation
from policies import Network, gains
from .base import Base

if TYPE_CHECKING:
    from scenes import Missing

class Agent(Base):
    def __init__(self, robot: Missing):
        assert (SHARED, policies.training.OWNER) == ("user", "user")
        assert importlib.import_module("policies.gains") is gains
        assert pickle.loads(b"cpolicies.network\\nNetwork\\n.") is Network

    def act(self, observation: Observation):
        from policies.training import OWNER
        assert OWNER == "user"
        return Decision([[gains.SPEED_M, 0, 0]])
"""
REPOSITORY = {
    "agents/__init__.py": "SHARED = 'user'",
    "agents/base.py": "class Base: pass",
    "agents/registry.py": "raise RuntimeError('the harness imported this')",
    "agents/mine.py": AGENT,
    "policies/__init__.py": "from .network import Network",
    "policies/network.py": "class Network: pass",
    "policies/training.py": "OWNER = 'user'",
    "policies/gains.py": "SPEED_M = 0.0",
    "reports/__init__.py": "",
    "scenes/notes.txt": "",
}
PRINT_FINGERPRINT = """
import sys
from agents.registry import AgentConfig
from scenes.robot.profiles import Robot
print(AgentConfig("mine.py:Agent", Robot()).create_agent().spec.fingerprint)
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_commands_run_beside_user_packages_and_rescore_an_edited_agent(command, tmp_path):
    write_files(tmp_path, REPOSITORY)
    flags = ["--agent", "agents/mine.py:Agent", "forward", "navwam", "--sim", "embedded"]
    flags += ["--split", "dev", "--houses", 1, "--tiers", "ahead", "--episodes", 2, "--workers", 1]
    paths_m = []
    for speed_m in (0.0, 0.25):
        (tmp_path / "policies/gains.py").write_text(f"SPEED_M = {speed_m}")
        output = command("closed_loop", *flags, cwd=tmp_path)
        report = tmp_path / output.rpartition("Report: ")[2].strip()
        episodes = pd.read_csv(report.with_name("episodes.csv")).set_index("agent")
        assert "agent_error" not in set(episodes["outcome"])
        paths_m.append(episodes.loc["agents/mine.py:Agent", "path_m"].tolist())
    assert paths_m == [[0, 0], pytest.approx(episodes.loc["forward", "path_m"].tolist())]


def test_console_command_lists_every_command_and_runs_beside_user_packages(tmp_path):
    write_files(tmp_path, {**REPOSITORY, "harness/__init__.py": "raise RuntimeError"})
    program = Path(sys.executable).with_name("navwam-harness")

    def run_program(*arguments):
        return subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)

    modules = {
        ".".join(file.relative_to(source_code.PACKAGE_ROOT / "harness").with_suffix("").parts)
        for file in source_code.list_source_files("harness")
        if "run_command(Flags" in file.read_text()
    }
    assert modules == set(COMMANDS)
    listing = run_program().stdout
    assert all(f"\n  {name} " in listing for name in modules)
    assert "Did you mean closed_loop?" in run_program("closedloop").stderr
    flags = ["--split", "dev", "--houses", "1", "--episodes", "1", "--out", "exported"]
    assert run_program("episodes", *flags).returncode == 0
    assert (tmp_path / "exported/episodes.json.gz").is_file()


def test_fingerprint_covers_each_dependency_and_no_other_file(tmp_path):
    agent = """
import importlib
from models.net import SPEED
class Agent:
    def __init__(self):
        self.config = open("config.json").read()
        importlib.import_module("back" + "bone")
        with open("log.txt", "a+") as log:
            log.write("loaded")
    def act(self, observation):
        import lazy
"""
    dependencies = {
        "models/net.py": "SPEED = 0",
        "lazy.py": "from deep.er import value",
        "deep/er.py": "value = 0",
        "backbone.py": "",
        "config.json": json.dumps({}),
    }
    write_files(tmp_path, {"mine.py": agent, "plot.py": "", **dependencies})

    def get_fingerprint():
        command_line = [sys.executable, "-B", "-c", PRINT_FINGERPRINT]
        return subprocess.check_output(command_line, cwd=tmp_path, text=True)

    fingerprints = [get_fingerprint()]
    for name, text in {**dependencies, "plot.py": ""}.items():
        (tmp_path / name).write_text(text + "\n")
        fingerprints.append(get_fingerprint())
    assert len(set(fingerprints[:-1])) == len(dependencies) + 1
    assert fingerprints[-1] == fingerprints[-2]


def test_another_project_copy_is_not_user_code(tmp_path):
    other_copy = dict.fromkeys(("harness/closed_loop.py", "agents/core/protocol.py"), "")
    other_copy["agents/__init__.py"] = "raise RuntimeError('the other copy was imported')"
    write_files(tmp_path / "copy", other_copy)
    write_files(tmp_path, {"mine.py": "from agents import Decision\nclass Agent:\n act = print"})
    script = f"import sys; sys.path.append('copy'){PRINT_FINGERPRINT}"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip()


def test_source_fingerprint_covers_every_file_of_a_package(tmp_path, monkeypatch):
    monkeypatch.setattr(source_code, "PACKAGE_ROOT", tmp_path)
    fingerprints = set()
    for files in ({"a/one.py": ""}, {"a/b/two.py": ""}, {"a/b/two.py": "1"}, {"other/c.py": ""}):
        write_files(tmp_path, files)
        fingerprints.add(source_code.fingerprint_source.__wrapped__("a"))
    assert len(fingerprints) == 3
