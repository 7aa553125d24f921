import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from harness import ablation
from harness.diagnostics import backbone
from harness.training.ablation import TARGET_SETS
from policies.navwam.checkpoint import read_config
from policies.training.presets import PRESETS
from reports.ablation import describe_ablation, summarise_ablation
from tests.support.training import write_arc_recordings

ROWS = list(TARGET_SETS)


def create_synthetic_errors(rng, effect_m, seed_std_m, seeds=3):
    """Return errors with large scene effects, per-model noise, and a view effect of `effect_m`."""
    scene_m, tables = np.repeat(rng.uniform(0.5, 2, 10), 4), []
    for row in ROWS:
        for seed in range(seeds):
            errors = scene_m + rng.normal(effect_m * (row == "all"), seed_std_m)
            errors += rng.normal(0, 0.02, 40)
            ids = {"scene": np.arange(40) // 4, "trajectory": 0, "episode_id": range(40)}
            labels = {"row": row, "model": "navwam-tiny", "seed": seed, "horizon": 4}
            tables.append(pd.DataFrame({**ids, **labels, "ate_m": errors, "rpe_m": errors}))
    return pd.concat(tables)


def test_effects_are_paired_and_include_seed_variance():
    rng = np.random.default_rng(0)
    table = summarise_ablation(create_synthetic_errors(rng, -0.05, 0), ROWS)
    ate = table[table["metric"] == "ate_m"].set_index("row")
    low, high = ate.loc["adding views", ["low", "high"]]
    assert low < -0.05 < high < low + 0.03
    assert ate.loc["all", "high"] > ate.loc["no-views", "estimate"]
    assert describe_ablation(table).count("navwam-tiny") == len(ate)
    assert "supervision lowered ATE" in describe_ablation(table)
    summaries = [
        describe_ablation(summarise_ablation(create_synthetic_errors(rng, 0, 0.1), ROWS))
        for _ in range(10)
    ]
    assert sum("did not clearly change" in text for text in summaries) >= 8
    assert "--seeds 3" in describe_ablation(
        summarise_ablation(create_synthetic_errors(rng, 0, 0, seeds=1), ROWS)
    )


@pytest.mark.usefixtures("in_process_pool")
def test_target_sets_get_equal_budgets_and_continue_from_matching_checkpoints(
    tmp_path, monkeypatch
):
    for name in ("navwam-nano", "world-nano"):
        monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], held_out=1))
    data = (str(write_arc_recordings(tmp_path / "train", turns=(0.1,))),)
    first = ablation.Flags(data=data, out=tmp_path / "a", steps=1, batch_size=2, hints=False)
    ablation.main(first)
    test = {
        "test": str(write_arc_recordings(tmp_path / "test", 0.2)),
        "episodes": 3,
        "cem_candidates": 5,
    }
    ablation.main(replace(first, init=str(first.out), out=tmp_path / "b", cem_repeats=1, **test))

    directories = [tmp_path / "b" / f"{row}-0" for row in ROWS]
    configs = [read_config(directory / "model.safetensors") for directory in directories]
    assert [config.targets for config in configs] == list(TARGET_SETS.values())
    assert [config.goal for config in configs] == ["none", "image", "image", "image"]
    settings = [
        json.loads((directory / "train.json").read_text())["settings"] for directory in directories
    ]
    assert all(job_settings["schedule"] == settings[0]["schedule"] for job_settings in settings)
    assert len({job_settings["init"] for job_settings in settings}) == 4
    table = pd.read_csv(tmp_path / "b" / "ablation.csv").query("metric == 'ate_m' and horizon == 8")
    scores = pd.read_csv(tmp_path / "b" / "scores" / "offline.csv").query("horizon == 8")
    expected = scores.set_index("agent")["ate_m"][["cosmos_cem@views-0", "navwam@all-0"]]
    estimates = table.set_index("row")["estimate"][["views", "all"]]
    assert estimates.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_backbone_benchmark_times_policy_and_training_step(capsys):
    pytest.importorskip("diffusers")
    backbone.main(backbone.Flags("navwam-tiny", micro_batch=1, rounds=1))
    _, reference, policy, comparison, step = capsys.readouterr().out.splitlines()
    assert all(float(line.split(": ")[1].split()[0]) > 0 for line in (reference, policy))
    assert float(comparison.split("within ")[1].split()[0]) < 1e-3  # the agent rounds to 1 mm
    assert step.startswith("Training step on 1 examples")
