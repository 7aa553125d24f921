import contextlib
import json

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agents.core.protocol import Observation
from agents.registry import AgentConfig
from harness.training import supervised
from harness.training.config import parse_datasets
from harness.training.supervised import resolve_schedule
from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.text import TextEncoder
from policies.navwam.world_model import NavwamWorldModel
from policies.training import loop
from policies.training.loader import MicroBatchDataset
from policies.training.presets import PRESETS
from policies.training.sources import sample_mixed_batch
from policies.weights import find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot
from tests.support.training import VIEWS, run_training, write_arc_recordings


def load_agent(checkpoint, name="navwam", **options):
    return AgentConfig(name, Robot(), str(checkpoint), **options).create_agent()


def query_agent(agent, text=None):
    agent.reset(0, 0)
    observation = Observation(
        VIEWS[[0] * agent.spec.history], VIEWS[1], np.zeros(3), 0, True, None, text
    )
    return agent.act({0: observation})[0]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    directory, vocabulary = tmp_path_factory.mktemp("t5"), {"?": 0, "go": 1, "left": 2, "right": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"vocab_size": 4, "d_model": 512, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    transformers.T5EncoderModel(transformers.T5Config(**sizes)).save_pretrained(directory)
    return str(directory)


def test_training_reduces_errors_and_records_scenes(dataset, tmp_path):
    result = run_training(
        [f"{dataset}:2"], tmp_path, 32, steps=40, batch_size=8, warmup_steps=5, save_steps=20
    )
    first, last = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert last["action"] < first["action"] and last["views"] < first["views"]
    before, after = (result.held_out[key][dataset.name] for key in ("before", "after"))
    assert after["value_error"] < before["value_error"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [image.step for image in events.Images(f"predicted_views/{dataset.name}")] == [0, 20, 40]
    scenes = json.loads((dataset / "manifest.json").read_text())["settings"]["scenes"]
    spec = load_agent(tmp_path).spec
    assert spec.training_scenes == set(scenes.values()) and spec.training_domains == ("houses",)


def test_resumed_run_matches_uninterrupted_weights(dataset, tmp_path, monkeypatch):
    def train_weights(directory):
        run_training([dataset], directory, steps=5, save_steps=2)
        return load_file(directory / "model.safetensors")

    def interrupt_once(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original_sampler(*arguments, **options)

    expected, original_sampler, calls = train_weights(tmp_path / "a"), sample_mixed_batch, []
    monkeypatch.setattr(supervised, "sample_mixed_batch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_weights(tmp_path / "b")
    resumed = train_weights(tmp_path / "b")
    assert len(calls) == 4 + 3
    assert all(resumed[name].equal(tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("model", ["navwam-nano", "nwm-nano"])
def test_loader_workers_prefetch_the_same_micro_batches(dataset, tmp_path, monkeypatch, model):
    def train_weights(worker_count):
        directory = tmp_path / str(worker_count)
        run_training([dataset], directory, model=model, micro_batch=2, loader_workers=worker_count)
        return load_file(directory / "model.safetensors")

    expected = train_weights(0)
    # A forked worker would inherit this patch, and the training process would call it.
    monkeypatch.setattr(MicroBatchDataset, "__getitem__", lambda *_: pytest.fail("not spawned"))
    prefetched = train_weights(2)
    assert all(prefetched[name].equal(tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("model", ["navwam-nano", "nwm-nano"])
def test_finished_run_is_unchanged_without_resume_state(tmp_path, capsys, model):
    def read_modification_times():
        return {path: path.stat().st_mtime_ns for path in directory.rglob("[!.]*")}

    data, directory = [write_arc_recordings(tmp_path / "data")], tmp_path / "out"
    run_training(data, directory, model=model)
    (directory / "resume.pt").unlink()
    expected_times = read_modification_times()
    run_training(data, directory, model=model)
    assert read_modification_times() == expected_times
    assert "already finished" in capsys.readouterr().out


def test_a_checkpoint_is_never_replaced_by_one_of_fewer_steps(tmp_path, monkeypatch):
    def train_until_step(interrupted_step):
        def step_or_interrupt(train_step, step, micro_batches):
            if step == interrupted_step:
                raise KeyboardInterrupt
            return original_step(train_step, step, micro_batches)

        monkeypatch.setattr(loop.TrainStep, "step", step_or_interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            run_training(data, directory, steps=3, save_steps=1)
        return load_checkpoint(directory / "model.safetensors")[1]["steps_done"]

    data, directory = [write_arc_recordings(tmp_path / "data")], tmp_path / "out"
    original_step = loop.TrainStep.step
    assert train_until_step(2) == 2
    (directory / "resume.pt").unlink()
    assert train_until_step(1) == 2
    assert train_until_step(None) == 3


def test_a_lost_checkpoint_is_restored_from_the_resume_state(tmp_path):
    data, checkpoint = [write_arc_recordings(tmp_path / "data")], tmp_path / "out/model.safetensors"
    run_training(data, checkpoint.parent)
    expected = checkpoint.read_bytes()
    checkpoint.unlink()
    run_training(data, checkpoint.parent)
    assert checkpoint.read_bytes() == expected
    checkpoint.write_bytes(expected[:100])
    with pytest.raises(UserError, match="is damaged"):
        run_training(data, checkpoint.parent)


def test_fine_tuning_keeps_initial_weights_and_provenance(dataset, tmp_path):
    data = [dataset, f"{write_arc_recordings(tmp_path / 'recon')}:3"]
    result = run_training(data, tmp_path / "out", init="navwam-nano", steps=1, learning_rate=1e-6)
    tuned, training_record = load_checkpoint(tmp_path / "out" / "model.safetensors")
    shipped, before = load_checkpoint(find_checkpoint("navwam-nano"))
    assert tuned.places.allclose(shipped.places, atol=1e-4) and tuned.config == shipped.config
    assert (
        set(training_record["scenes"]) >= set(before["scenes"])
        and len(training_record["trajectories"]) == 3
    )
    assert len(training_record["stages"]) == len(before["stages"]) + 1
    assert set(result.held_out["before"]) == {dataset.name, "recon"}
    spec = load_agent(tmp_path / "out").spec
    assert spec.training_scenes > set(training_record["trajectories"])
    assert spec.training_domains == ("houses", "recon")


@pytest.mark.parametrize(("init", "expected_rate"), [(None, 0.004), ("navwam-nano", 0.0004)])
def test_fine_tuning_has_a_lower_default_learning_rate(tmp_path, init, expected_rate):
    run_training([write_arc_recordings(tmp_path / "data")], tmp_path / "out", init=init, steps=1)
    _, training_record = load_checkpoint(tmp_path / "out/model.safetensors")
    assert training_record["stages"][-1]["learning_rate"] == expected_rate


def test_a_shorter_horizon_keeps_the_first_waypoints(dataset, tmp_path):
    run_training([dataset], tmp_path, init="navwam-nano", horizon=2, steps=1, learning_rate=1e-8)
    short, full = query_agent(load_agent(tmp_path)), query_agent(load_agent("navwam-nano"))
    assert short.waypoints == pytest.approx(full.waypoints[:2], abs=0.1)


def test_goal_text_determines_action_and_is_cached(t5, tmp_path, monkeypatch):
    data = write_arc_recordings(tmp_path / "arcs", turns=(0.2, 0.2, -0.2))
    flags = {"goal": "text", "text_encoder": t5, "warmup_steps": 3, "hints": False}
    run_training([data], tmp_path / "out", steps=25, batch_size=8, learning_rate=0.002, **flags)
    monkeypatch.setattr(TextEncoder, "_encode_text", lambda *_: pytest.fail("it was not cached"))
    agent = load_agent(tmp_path / "out")
    left, right = (query_agent(agent, f"go {side}").waypoints[0, 2] for side in ("left", "right"))
    assert left > 0.08 and right < -0.08


def test_cosmos_reads_goal_text_through_adapters_in_bfloat16(t5, tmp_path, request, monkeypatch):
    pytest.importorskip("diffusers")
    AcceleratorState._reset_state(True)  # accelerate keeps one precision for a whole process
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    data, flags = (
        write_arc_recordings(tmp_path / "arcs"),
        {"goal": "text", "text_encoder": t5, "lora_rank": 2},
    )
    flags.update(steps=1, batch_size=2, precision="bf16")
    run_training([data], tmp_path / "out", model="navwam-tiny", **flags)
    # After one step of training, the text moves a waypoint by less than a millimetre.
    monkeypatch.setattr("agents.navwam.round_waypoints", lambda waypoints: waypoints)
    agent = load_agent(tmp_path / "out", sampler_steps=2, best_of=2)
    left, repeated, right = (query_agent(agent, f"go {side}") for side in ("left", "left", "right"))
    assert (left.waypoints == repeated.waypoints).all() and (
        left.waypoints != right.waypoints
    ).all()
    assert left.predicted_views.shape == (2, 32, 32, 3)
    for text, message in ((None, "no goal text"), ("go " * 70, "Shorten")):
        with pytest.raises(UserError, match=message):
            query_agent(agent, text)


def test_direct_model_predicts_only_actions(dataset, tmp_path):
    run_training([dataset], tmp_path, model="direct")
    agent = load_agent(tmp_path, "direct")
    decision = query_agent(agent)
    assert decision.waypoints.shape == (4, 3) and decision.waypoints.any()
    assert (decision.value, decision.predicted_views, agent.spec.can_stop) == (None, None, False)
    with pytest.raises(UserError, match="has foresight"):
        load_agent("navwam-nano", "direct")


def test_world_model_predicts_views_for_plans_of_any_length(dataset, tmp_path):
    run_training([dataset], tmp_path, model="world-nano", init="navwam-nano", steps=1)
    model, plans = NavwamWorldModel(find_checkpoint(tmp_path)), np.zeros((3, 6, 3))
    plans[1, 0, 2] = plans[2, 5, 2] = 0.5
    views = model.predict_views(VIEWS, plans, (0,))
    assert views.shape == (3, 32, 32, 3)
    for plan in (1, 2):
        assert (model.predict_views(VIEWS, 0 * plans, (0,))[plan] != views[plan]).any()
    model.network.max_batch_size = 2
    assert np.abs(model.predict_views(VIEWS, plans, (0,)) - views).max() <= 1
    plans[1, 0] = np.nan
    assert np.isnan(model.predict_views(VIEWS, plans, (0,))).any((1, 2, 3)).tolist() == [0, 1, 0]
    with pytest.raises(UserError, match="cosmos_cem"):
        load_agent(tmp_path)
    with pytest.raises(UserError, match="sees the goal"):
        NavwamWorldModel(find_checkpoint("navwam-nano"))


@pytest.mark.parametrize(("processes", "micro_batch"), [(1, 8), (4, 8), (8, 4)])
def test_paper_batch_size_is_independent_of_process_count(processes, micro_batch):
    schedule = resolve_schedule(PRESETS["navwam-2b"].schedule, {}, processes)
    assert (schedule.batch_size, schedule.micro_batch) == (32, micro_batch)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "navwam-3b"}, "Unknown model"),
        ({"phase": 2}, "--init the directory of phase 1"),
        ({"phase": 1}, "--horizon 16"),
        ({"processes": 3}, "cannot share a batch of 4"),
        ({"micro_batch": 3}, "1, 2, 4"),
        ({"lora_rank": 4}, "takes no --lora-rank"),
        ({"model": "navwam-2b", "init": "navwam-nano"}, "do not fit"),
        ({"model": "world-nano", "goal": "text"}, "never sees the goal"),
        ({"steps": 0}, "--steps is 0"),
    ],
)
def test_invalid_settings_are_rejected(dataset, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        run_training([dataset], tmp_path, **flags)
    assert not list(tmp_path.iterdir())


def test_data_entries_are_parsed_and_missing_data_is_reported(command, tmp_path):
    assert [weight for _, weight in parse_datasets(["a", "a:0.5", "C:\\data"])] == [1, 0.5, 1]
    assert "harness.generate" in command("train", cwd=tmp_path, fails=True)
    with pytest.raises(UserError, match="no dataset in typo"):
        run_training(["typo"], tmp_path)
