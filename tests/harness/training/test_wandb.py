import json
import sys

import pytest

from policies.training import loop
from scenes.common.errors import UserError
from tests.support.training import run_training

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def offline_mode(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    yield
    wandb.teardown()


def test_resumed_training_logs_to_one_offline_run(dataset, tmp_path, monkeypatch):
    directory, entries = tmp_path / "run", []
    log_values, run_step = wandb.Run.log, loop.TrainStep.step

    def record_values(run, values, step):
        entries.append((run.id, run.project, step, dict(values)))
        log_values(run, values, step=step)

    def interrupt_third_step(self, step, micro_batches):
        if step == 2:
            raise KeyboardInterrupt
        return run_step(self, step, micro_batches)

    monkeypatch.setattr(wandb.Run, "log", record_values)
    flags = {"steps": 4, "batch_size": 4, "save_steps": 2, "wandb": "lab/navigation"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.TrainStep, "step", interrupt_third_step)
        run_training([str(dataset)], directory, 4, **flags)
    run_training([str(dataset)], directory, 4, **flags)

    ((run_id, project),) = {entry[:2] for entry in entries}
    losses = {step: v["training/loss"] for *_, step, v in entries if "training/loss" in v}
    log = map(json.loads, (directory / "log.jsonl").read_text().splitlines())
    assert losses == {entry["step"]: entry["loss"] for entry in log} and len(losses) == 2
    assert project == "navigation" and wandb.run is None
    files = directory.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    stored = b"".join(file.read_bytes() for file in files)
    assert all(key in stored for key in (b"training/loss", b"held_out/", b"predicted_views/"))


def test_invalid_project_and_missing_package_are_user_errors(dataset, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Check --wandb"):
        run_training([str(dataset)], tmp_path / "run", 4, steps=1, batch_size=4, wandb="a#b")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install '\.\[wandb\]'"):
        run_training([str(dataset)], tmp_path / "run", wandb="navigation")
