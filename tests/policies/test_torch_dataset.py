import numpy as np
import pandas as pd
import pytest
import torch

from policies.torch_dataset import NavigationDataset
from scenes.common.errors import UserError
from tests.support.recordings import RELEASED_DATASET, decode_frame_index, make_arc_poses, write_gnm


def test_simulated_examples_contain_teacher_chunk_and_stored_value():
    dataset = NavigationDataset(RELEASED_DATASET, size_px=8)
    rows = pd.read_parquet(RELEASED_DATASET / "shard-00000001.parquet")
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset))))
    assert batch["views"].shape == (39, 1, 3, 8, 8) and batch["goal_image"].max() <= 1
    action, motion, value = (batch[key][1 - len(rows) :] for key in ("action", "motion", "value"))
    assert np.array_equal(action.flatten(1), np.stack(rows["action"][:-1]))
    assert np.allclose(value[:-3], rows["value"][4:], atol=0.01)
    matches_teacher = (motion[:, 0] - action[:, 0]).abs().amax(1) < 0.02
    assert (
        matches_teacher.tolist() == (~rows["perturbed"][:-1]).tolist() and not matches_teacher.all()
    )
    with pytest.raises(UserError, match="--horizon 8"):
        NavigationDataset(RELEASED_DATASET, horizon=8)


def test_recorded_examples_have_a_history_and_hindsight_goals(tmp_path):
    write_gnm(tmp_path / "a", make_arc_poses(20, 0.2, 0))
    (write_gnm(tmp_path / "b", make_arc_poses(4)) / "1.jpg").unlink()
    with pytest.warns(UserWarning, match="1 of 2 trajectories are unreadable:\n  b"):
        dataset = NavigationDataset(tmp_path, history=3, size_px=8, goal_within=10, d_max_m=4)
    goals = set()
    for epoch in range(80):
        dataset.set_epoch(epoch)
        example = dataset[1]
        goal = decode_frame_index(example["goal_image"].numpy() * 255)
        assert example["value"] == pytest.approx(1 - 0.2 * (goal - 5) / 4)
        goals.add(goal)
    assert goals == set(range(5, 12)) and dataset[1]["goal_frame"] == goal
    assert [decode_frame_index(view * 255) for view in example["views"].numpy()] == [0, 0, 1]
    assert decode_frame_index(example["future_view"].numpy() * 255) == 5
    assert np.allclose(dataset[-1]["action"][:, 0], [0.2, 0, 0, 0]) and len(list(dataset)) == 19


def test_set_epoch_reaches_persistent_workers(tmp_path):
    write_gnm(tmp_path / "a", make_arc_poses(20))
    dataset = NavigationDataset(tmp_path, size_px=8, goal_within=16)
    options = {"num_workers": 1, "persistent_workers": True}
    loader, goal_frames = torch.utils.data.DataLoader(dataset, len(dataset), **options), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        (batch,) = loader
        goal_frames.append(batch["goal_frame"].tolist())
    assert goal_frames[0] != goal_frames[1] == [example["goal_frame"] for example in dataset]


def test_perturbation_in_unsplit_export_is_excluded_from_actions(tmp_path):
    poses = make_arc_poses(10, 0.2, 0)
    poses[5:, 2] += 0.5
    write_gnm(tmp_path / "a", poses, perturbed=np.arange(10) == 4)
    examples = list(NavigationDataset(tmp_path, size_px=8))
    assert [example["frame"] for example in examples] == [0, 1, 2, 3, 5, 6, 7, 8]
    assert not any(example["action"][:, 2].any() for example in examples)
