import ast
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from agents.core.onnx_agent import OnnxAgent
from agents.core.protocol import GoalQuery, Observation
from agents.registry import AgentConfig
from harness import export
from harness.deploy.onboard.agent_loader import load_agents
from harness.deploy.onboard.settings import NodeSettings, read_settings
from policies.navwam.checkpoint import load_checkpoint, save_checkpoint
from policies.weights import find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot

ROOT = Path(__file__).parents[3]
SERVED = "ws://127.0.0.1:8000"


def assert_same_decisions(onnx_agent, torch_agent, room):
    goal, *views = room.render([(4, 0, 3, 0), (4, 0, 6, 0), (4, 0, 3, 0), (2, 0, 2, 2)])
    batch = {
        slot: Observation(view[None], goal, np.array([slot, 0.5, -slot]), slot)
        for slot, view in enumerate(views)
    }
    for slot in batch:
        onnx_agent.reset(slot, 7 + slot)
        torch_agent.reset(slot, 7 + slot)
    for actual, expected in zip(onnx_agent.act(batch).values(), torch_agent.act(batch).values()):
        assert np.allclose(
            actual.waypoints, expected.waypoints, atol=1.1e-3
        )  # one step of rounding
        assert (
            actual.value == pytest.approx(expected.value, abs=1e-4) and actual.stop == expected.stop
        )


def test_onnx_agent_matches_torch_agent(bundle, room):
    onnx_agent, torch_agent = (
        AgentConfig("scout", Robot(), path).create_agent() for path in (str(bundle), None)
    )
    assert isinstance(onnx_agent, OnnxAgent)
    assert replace(onnx_agent.spec, fingerprint="") == replace(torch_agent.spec, fingerprint="")
    assert_same_decisions(onnx_agent, torch_agent, room)
    images = room.render([(4, 0, z, 0) for z in (6, 5.5, 4)])
    observation = Observation(images[:1], images[2], np.zeros(3), 1, is_new_goal=True)
    query = {0: GoalQuery(observation, dict(enumerate(images)))}
    actual, expected = (agent.estimate_goals(query)[0] for agent in (onnx_agent, torch_agent))
    assert np.allclose(actual.poses, expected.poses, atol=1e-3)
    actual, expected = (agent.act({0: observation})[0] for agent in (onnx_agent, torch_agent))
    assert np.allclose(actual.waypoints, expected.waypoints, atol=1.1e-3)
    assert "policy.onnx senses.onnx DESTINATION" in (bundle / "CMakeLists.txt").read_text()


def test_recurrent_bundle_matches_torch_across_goal_changes_and_resets(mini_bundle, room):
    onnx_agent, torch_agent = agents = [
        AgentConfig("navwam", Robot(camera_height_m=0.5), str(path)).create_agent()
        for path in (mini_bundle, mini_bundle.parent)
    ]
    assert replace(onnx_agent.spec, fingerprint="") == replace(torch_agent.spec, fingerprint="")
    poses = np.array([(4 + np.sin(i / 5), 0, 6 - i / 10, np.sin(i / 3)) for i in range(24)])
    images = room.render(poses)
    for step_count in (len(poses), 3):  # the first bank of the memory wraps after 16 steps
        for agent in agents:
            agent.reset(0, step_count)
        for step in range(step_count):
            odometry, goal = np.array(to_body(poses[0], poses[step])), images[8 + step // 10 * 7]
            observation = Observation(images[step, None], goal, odometry, step)
            batch = {0: replace(observation, is_new_goal=step in (10, 20))}
            actual, expected = (agent.act(batch)[0] for agent in agents)
            assert np.allclose(actual.waypoints, expected.waypoints, atol=1.1e-3)
            assert actual.value == pytest.approx(expected.value, abs=1e-3)
            assert actual.stop == expected.stop
        assert np.allclose(onnx_agent._episodes[0].state, torch_agent._memories[0], atol=0.02)
    query = {0: GoalQuery(observation, dict(enumerate(images[::8])))}
    actual, expected = (agent.estimate_goals(query)[0] for agent in agents)
    assert np.allclose(actual.poses, expected.poses, atol=1e-3)
    assert "matcher.onnx" in (mini_bundle / "CMakeLists.txt").read_text()


def test_scout_bundle_is_rejected_under_the_name_navwam(bundle):
    with pytest.raises(UserError, match="Use --agent scout"):
        AgentConfig("navwam", Robot(), str(bundle)).create_agent()


def test_multi_step_sampler_is_exported_and_opens_as_format_1(bundle, tmp_path, room):
    """Format 1 was format 2 without senses or a camera."""
    export.main(export.Flags(checkpoint="navwam-nano", sampler_steps=3, out=tmp_path))
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    del manifest["camera"]
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "format_version": 1}))
    assert_same_decisions(
        OnnxAgent(tmp_path), AgentConfig("navwam", Robot(), "navwam-nano", 3).create_agent(), room
    )


def test_a_policy_without_a_value_is_exported_and_never_stops(bundle, tmp_path, room):
    network, training = load_checkpoint(find_checkpoint("navwam-nano"))
    config, path = replace(network.config, name="direct", targets=("action",)), tmp_path / "direct"
    save_checkpoint(path, config, network.state_dict(), training)
    export.main(export.Flags("direct", str(path), out=tmp_path / "bundle"))
    onnx_agent = OnnxAgent(tmp_path / "bundle")
    assert not onnx_agent.spec.can_stop
    assert_same_decisions(
        onnx_agent, AgentConfig("direct", Robot(), str(path)).create_agent(), room
    )
    with pytest.raises(UserError, match="sampler is fixed"):
        AgentConfig("scout", Robot(), str(bundle), sampler_steps=2).create_agent()


def test_bundled_code_is_unchanged_and_imports_without_torch(bundle):
    sources = [path for path in (bundle / "code").rglob("*.py") if path.stat().st_size]
    assert bundle / "code/scenes/robot/controller.py" in sources
    assert bundle / "code/policies/scout/mapping/spatial_memory.py" in sources
    for path in sources:
        assert path.read_bytes() == (ROOT / path.relative_to(bundle / "code")).read_bytes()
        ast.parse(path.read_bytes(), feature_version=(3, 8))
    script = (
        "import sys; sys.path.insert(0, 'code'); import harness.deploy.onboard.main as m;"
        "from agents.core.onnx_agent import OnnxAgent; OnnxAgent('.');"
        "print(m.__file__, {'torch', 'gymnasium', 'yaml', 'scipy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=bundle, text=True)
    assert output.startswith(("code", str(bundle))) and output.endswith("set()\n")


def test_graph_versions_are_within_the_limits_of_onnxruntime_1_11(bundle, mini_bundle):
    paths = [*bundle.glob("*.onnx"), *mini_bundle.glob("*.onnx")]
    assert len(paths) == 4
    for model in map(pytest.importorskip("onnx").load, paths):
        assert model.ir_version <= 8 and [opset.version for opset in model.opset_import] == [16]


@pytest.mark.parametrize("target", ["diablo", "ros2"])
def test_package_files_match_default_settings_and_target(tmp_path, target):
    export.main(export.Flags(SERVED, target=target, out=tmp_path))
    parameters = yaml.safe_load((tmp_path / "config/params.yaml").read_bytes())["/**"][
        "ros__parameters"
    ]
    assert read_settings(parameters, Robot()) == NodeSettings()
    dependencies = [
        node.text for node in ElementTree.parse(tmp_path / "package.xml").iter("exec_depend")
    ]
    assert ("motion_msgs" in dependencies) == (target == "diablo")
    assert json.loads((tmp_path / "manifest.json").read_bytes())["server"] == SERVED
    assert "not a certified safety system" in (tmp_path / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("policy.onnx", lambda data: data[:-1], "has changed"),
        ("code/scenes/robot/controller.py", lambda data: b"", "has changed"),
        ("manifest.json", lambda data: data[:50], "damaged"),
        ("manifest.json", lambda data: data.replace(b'_version": 3', b'_version": 4'), "Upgrade"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, tmp_path, name, change, message):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        OnnxAgent(copy)


def test_invalid_export_is_rejected_and_writes_nothing(bundle, tmp_path):
    for flags, message in (
        (export.Flags("nwm_cem", out=tmp_path), "harness.serve"),
        (export.Flags("ws://user:key@127.0.0.1:1", out=tmp_path), "NAVWAM_API_KEYS"),
        (export.Flags("direct", str(find_checkpoint("navwam-nano")), out=tmp_path), "foresight"),
        (export.Flags(out=bundle), "already exists"),
    ):
        with pytest.raises(UserError, match=message):
            export.main(flags)
    assert not any(tmp_path.iterdir())


def test_agents_parameter_loads_additional_agents(bundle):
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    agents = load_agents(bundle, manifest, NodeSettings(agents=f"'second={bundle}'"))
    assert list(agents) == ["navwam-nano-scout", "second"]
    for settings, message in (
        (NodeSettings(agents="x"), "NAME="),
        (NodeSettings(device="tpu"), "cpu"),
    ):
        with pytest.raises(UserError, match=message):
            load_agents(bundle, manifest, settings)
