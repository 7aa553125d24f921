"""The scout baseline, and the two commands that train it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import scenes
from agents.core.protocol import Observation
from agents.registry import AgentConfig
from harness import practise
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from harness.train import Flags
from harness.training.supervised import train_model
from policies.navwam.checkpoint import load_checkpoint
from policies.training import provenance
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

OLD_DATASET = Path(__file__).parents[2] / "policies" / "dataset1"


def load_agent(name, checkpoint=None):
    return AgentConfig(name, Robot(), checkpoint and str(checkpoint)).create_agent()


def train_perception(data_directory, output_directory, **flags):
    flags = {"model": "scout-senses", "steps": 2, "batch_size": 8, **flags}
    return train_model(
        Flags(data=(str(data_directory),), out=output_directory, **flags).create_training_config()
    )


def test_perception_loss_falls_and_checkpoint_is_rejected_as_policy(dataset, tmp_path):
    errors = train_perception(dataset, tmp_path, steps=20, warmup_steps=3).held_out
    before, after = (errors[key][dataset.name] for key in ("before", "after"))
    assert after["range"] < before["range"] and after["depth"] < before["depth"]
    with pytest.raises(UserError, match=r"harness\.practise"):
        load_agent("scout", tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "obstacle ranges"),
        ({"init": "navwam-nano"}, "has no perception network"),
        ({"horizon": 8}, "no setting for horizon"),
        ({"model": None, "init": SCOUT_MODEL}, "two stages"),
    ],
)
def test_invalid_perception_training_settings_raise_user_error(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train_perception(OLD_DATASET, tmp_path, **flags)


def test_dagger_trains_only_the_denoiser_and_resumes(in_process_pool, tmp_path, capsys):
    small = {"houses": 2, "rounds": 2, "episodes": 1, "steps": 2, "workers": 1, "split": "dev"}
    flags = practise.Flags(sim="embedded", out=tmp_path / "scout", **small)
    practise.main(flags)
    network, history = load_checkpoint(tmp_path / "scout/model.safetensors")
    shipped, before = load_checkpoint(find_checkpoint(SCOUT_MODEL))
    assert all(map(torch.equal, *(n.senses.state_dict().values() for n in (network, shipped))))
    assert not network.places.equal(shipped.places)
    assert network.places.allclose(shipped.places, atol=0.01)
    assert len(history["scenes"]) == len(before["scenes"]) + 2

    resumed = shutil.copytree(tmp_path / "scout", tmp_path / "resumed")
    (resumed / "model.safetensors").unlink()
    practise.main(replace(flags, out=resumed))
    assert load_checkpoint(resumed / "model.safetensors")[0].places.equal(network.places)

    shutil.rmtree(resumed / "lessons")
    practise.main(replace(flags, out=resumed))
    assert "already done" in capsys.readouterr().err and not (resumed / "lessons").exists()

    direct = {"model": "direct-scout", "lessons_from": flags.out, "out": tmp_path / "direct"}
    with pytest.raises(UserError, match="direct-scout has no shipped weights"):
        practise.main(replace(flags, **direct))
    direct["init"] = "none"
    practise.main(replace(flags, **direct))
    agent = load_agent("scout", tmp_path / "direct")
    assert agent.spec.name == "direct-scout"
    assert not agent.network.places.allclose(shipped.places, atol=0.1)
    assert json.loads((tmp_path / "direct/practice.json").read_bytes())["format_version"] == 1
    with pytest.raises(UserError, match="other settings"):
        practise.main(replace(flags, **{**direct, "out": tmp_path / "other", "seed": 1}))

    record = json.loads((flags.out / "practice.json").read_bytes())
    del record["lessons_version"], record["settings"]["tiers"], record["settings"]["init"]
    record["settings"].update(code="older", task="older")
    record["versions"]["navwam-harness"] = "0.4.0"
    (flags.out / "practice.json").write_text(json.dumps(record))
    practise.main(replace(flags, **{**direct, "out": tmp_path / "migrated"}))
    expected, migrated = (
        load_agent("scout", tmp_path / name).network for name in ("direct", "migrated")
    )
    assert migrated.places.equal(expected.places)
    (flags.out / "practice.json").write_text(json.dumps(record).replace("0.4.0", "0.3.0"))
    with pytest.raises(UserError, match="another release's memory"):
        practise.main(replace(flags, **{**direct, "out": tmp_path / "refused"}))


def test_fine_tuning_keeps_the_denoiser_and_reports_failed_scenes(
    dataset, box_room, in_process_pool, tmp_path, capsys
):
    """The damaged scene is the first round's only scene, so that round needs the other one."""
    scene_directory = shutil.copytree(box_room().parent, tmp_path / "scenes")
    (scene_directory / "cut.glb").write_bytes(b"glTF")
    train_perception(dataset, tmp_path / "senses", steps=1, init=SCOUT_MODEL)
    small = {"rounds": 2, "episodes": 1, "steps": 1, "sim": "embedded"}
    paths = {"scenes": str(scene_directory), "senses": str(tmp_path / "senses")}
    practise.main(practise.Flags(out=tmp_path / "scout", **paths, **small))

    assert "left out: 1\n  cut: " in capsys.readouterr().out
    job_record = json.loads((tmp_path / "scout/practice.json").read_bytes())
    assert list(job_record["failed_scenes"]) == ["cut"]
    adapted, shipped = load_agent("scout", tmp_path / "scout"), load_agent("scout")
    assert adapted.network.places.allclose(shipped.network.places, atol=0.01)
    assert adapted.spec.training_scenes > shipped.spec.training_scenes
    assert adapted.spec.training_domains == ("houses", "other")


def test_dagger_samples_only_the_given_tiers(in_process_pool, tmp_path, monkeypatch):
    def record_tier(sampler, tier, *arguments):
        sampled_tiers.append(tier)
        return original_sample(sampler, "ahead", *arguments)  # the quickest to drive

    sampled_tiers, original_sample = [], EpisodeSampler.sample
    monkeypatch.setattr(EpisodeSampler, "sample", record_tier)
    small = {"houses": 1, "rounds": 1, "episodes": 2, "steps": 1, "split": "dev"}
    practise.main(practise.Flags(sim="embedded", out=tmp_path, tiers=("far",), **small))
    assert sampled_tiers == ["far", "far"]


def test_the_initial_denoiser_must_be_of_the_same_model(tmp_path):
    with pytest.raises(UserError, match="is navwam-nano-scout, and --model is direct-scout"):
        practise.main(practise.Flags(model="direct-scout", init=SCOUT_MODEL, out=tmp_path))


def test_merged_provenance_keeps_training_data_of_both_checkpoints():
    first = {"scenes": ["a"], "stages": [{"steps": 1}, {"steps": 2}]}
    second = {"scenes": ["b"], "trajectories": ["c"], "stages": [{"steps": 1}, {"steps": 3}]}
    merged = provenance.merge_records(first, second)
    assert provenance.get_fingerprints(merged) == {"a", "b", "c"}
    assert [stage["steps"] for stage in merged["stages"]] == [1, 2, 3]


def test_scout_reaches_goals_in_other_rooms(house):
    with scenes.open_simulator(house, "embedded") as simulator:
        sampler = EpisodeSampler(simulator.scene, "house")
        episodes = [sampler.sample("hidden", 1, index) for index in range(8)]
        rollouts = run_episodes(simulator, load_agent("scout"), episodes, PROTOCOLS["habitat"], 0)
    assert sum(rollout.state.outcome == "success" for rollout in rollouts) >= 3


def test_reset_clears_the_memory(house):
    agent, values = load_agent("scout"), []
    with scenes.open_simulator(house, "embedded") as simulator:
        views = simulator.render([(2, 0, 2, yaw / 2) for yaw in range(4)])
    for _ in range(2):
        agent.reset(0, 0)
        for step, view in enumerate(views[1:]):
            observation = Observation(view[None], views[0], np.array([0, 0, step / 2]), step)
            values.append(agent.act({0: observation})[0].value)
    assert values[:3] == values[3:]
