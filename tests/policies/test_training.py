import functools
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import scenes
from policies.datasets import open_dataset, shards
from policies.datasets.dataset import Dataset, Partition
from policies.datasets.frame_store import FrameStore, build_frame_store
from policies.datasets.trajectory import Trajectory
from policies.navwam.config import MODELS, NavwamConfig
from policies.navwam.nano import NanoNetwork
from policies.navwam.training.auxiliary_losses import AuxiliaryHeads, project_goal_cells
from policies.navwam.training.batches import sample_batch
from policies.navwam.training.collision_loss import compute_collision_loss, detach_arc_lengths
from policies.navwam.training.objective import CanvasObjective, sample_modes
from policies.training.optimizer import orthogonalize_matrix
from policies.training.presets import PRESETS
from policies.training.sources import Source, fit_scales, sample_mixed_batch
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot
from tests.support.recordings import make_arc_poses, write_gnm

NANO = NavwamConfig()


def build_source(dataset, directory, view_px=64):
    build_frame_store(dataset, directory, view_px, 2, lambda count: None)
    return Source(dataset, FrameStore(directory))


@pytest.fixture(scope="module")
def source(dataset, tmp_path_factory):
    return build_source(open_dataset(dataset), tmp_path_factory.mktemp("frames"))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """At 4 Hz and far from the origin, 0.1 m forward a frame. Red is the run, green the frame."""
    root = tmp_path_factory.mktemp("recording")
    for run in range(4):
        directory = root / f"run{run}"
        directory.mkdir()
        position = np.column_stack([5e6 + run + 0.1 * np.arange(25), np.zeros(25)])
        poses = {"position": position, "yaw": np.zeros(25)}
        (directory / "traj_data.pkl").write_bytes(pickle.dumps(poses))
        for frame in range(25):
            Image.new("RGB", (16, 12), (50 * run, 10 * frame, 0)).save(directory / f"{frame}.png")
    (root / "run3" / "7.png").write_bytes(b"cut short")
    return build_source(open_dataset(root, step_s=0.25), tmp_path_factory.mktemp("packed"), 72)


def sample_examples(sources, size, config=NANO, goal_steps=None):
    sampler = functools.partial(sample_batch, config=config, goal_steps=goal_steps)
    return sample_mixed_batch(sources, sampler, 1, size, np.random.default_rng(0))


def decode_frame_indices(batch):
    return np.rint(batch.images[:, :, 0, 0, 1] / 10).astype(int).T


@pytest.mark.parametrize(
    ("config", "fractions"),
    [
        (NANO, [0.5, 0.25, 0.25]),
        (MODELS["navwam-2b"], [0.5, 0.25, 0.25]),
        (replace(NANO, targets=("action", "state", "views")), [0.5, 0.5, 0]),
        (MODELS["direct"], [1, 0, 0]),
        (MODELS["world-2b"], [0, 1, 0]),
    ],
)
def test_modes_are_sampled_at_50_25_25_among_supervised_modes(config, fractions):
    modes = sample_modes(config, 5000, torch.Generator().manual_seed(0))
    assert (modes.bincount(minlength=3) / len(modes)).tolist() == pytest.approx(fractions, abs=0.02)


@pytest.mark.parametrize(("step_s", "stride"), [(0.1, 1), (0.25, 1), (1 / 3, 1), (0.5, 2)])
def test_recordings_get_hindsight_goals_and_euclidean_values_at_model_rate(
    recording, step_s, stride
):
    batch = sample_examples([recording], 200, replace(NANO, step_s=step_s, d_max_m=2), goal_steps=6)
    goal, current, before_last, last = decode_frame_indices(batch)
    assert (goal - current).max() == 6 * stride and (goal > current)[current < 24].all()
    assert (last == np.minimum(current + 4 * stride, goal)).all()
    assert (before_last == np.minimum(current + 3 * stride, goal)).all()
    assert batch.teacher[..., 0].sum(1) == pytest.approx(0.1 * (last - current), abs=1e-4)
    assert batch.value == pytest.approx(1 - 0.1 * (goal - last) / 2, abs=1e-4)


def test_without_a_goal_image_frame_2_is_the_previous_view(recording):
    previous, current, *_ = decode_frame_indices(
        sample_examples([recording], 100, MODELS["world-nano"])
    )
    assert (previous == np.maximum(current - 2, 0)).all()


def test_held_out_and_unreadable_trajectories_are_never_sampled(recording):
    assert set(np.rint(sample_examples([recording], 100).images[..., 0, 0, 0] / 50).ravel()) == {
        0,
        2,
    }
    assert [name for name, _ in recording.frames.metadata["unreadable"]] == ["run3"]
    assert len(recording.frames.read_fingerprints("trajectories")) == 3


def test_scales_are_fitted_to_data(recording, source):
    assert fit_scales([recording], None) == pytest.approx((0.25, 0.1, 0.01, 2.4), abs=1e-4)
    assert fit_scales([source, recording], None) == pytest.approx((0.5, 0.25, 0.5236, 10), abs=1e-4)


@pytest.mark.parametrize(("step_s", "goal_steps"), [(0.5, 10), (1.0, None)])
def test_recorded_motion_labels_exclude_perturbations(tmp_path, step_s, goal_steps):
    """The expert drives straight, and the perturbations after frames 9 and 20 turn."""
    perturbed = np.isin(np.arange(30), [9, 20])
    poses = make_arc_poses(30, 0.2, 0, (0, 0, 0))
    poses[1:, 2] = 0.5 * perturbed.cumsum()[:-1]
    write_gnm(tmp_path / "data" / "a", poses, perturbed=perturbed)
    source = build_source(open_dataset(tmp_path / "data", step_s=0.5), tmp_path)
    batch = sample_examples([source], 200, replace(NANO, step_s=step_s), goal_steps)
    assert not batch.teacher[..., 2].any() and batch.teacher[:, -1, 0].any()


def test_memory_does_not_grow_with_the_dataset(tmp_path):
    class SyntheticDataset(Dataset):
        step_s, _iterate_identity = 0.5, None

        def __init__(self, partition_count):
            self.piece_count = partition_count

        def __len__(self):
            return 4 * self.piece_count

        def read(self, piece, images=True):
            poses, frames = np.zeros((10, 4)), [b""] * 10
            return Partition([BlankTrajectory("", poses.copy(), frames) for _ in range(4)], [])

    class BlankTrajectory(Trajectory):
        def view(self, frame, size_px):
            return np.zeros((size_px, size_px, 3), np.uint8)

    def measure_peak_bytes(partition_count):
        tracemalloc.start()
        sample_examples([build_source(SyntheticDataset(partition_count), tmp_path, 32)], 8)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_bytes(100) < 1.5 * measure_peak_bytes(5)


def test_paper_learning_rate_warms_up_then_follows_cosine():
    schedule = PRESETS["navwam-2b"].schedule
    rates = [schedule.get_learning_rate(step) for step in (499, 1000, 15_500, 30_000)]
    assert rates == pytest.approx([5e-5, 1e-4, 5e-5, 0])


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        (replace(NANO, targets=("action", "state", "value")), "futures"),
        (replace(NANO, targets=("action", "state", "views")), "value"),
        (MODELS["direct"], "futures value future_state"),
        (MODELS["world-nano"], "value future_state goal_pose distance_m teacher"),
    ],
)
def test_loss_ignores_fields_that_are_not_targets(source, config, ignored):
    def compute_perturbed_loss(name):
        changed = batch._replace(images=batch.images.copy())
        if name == "futures":
            changed.images[:, 2:] = 0
        elif name:
            changed = batch._replace(**{name: getattr(batch, name) + 0.3})
        return objective(changed, torch.Generator().manual_seed(0))[0].item()

    torch.manual_seed(0)
    objective = CanvasObjective(
        NanoNetwork(config), AuxiliaryHeads(config) if config.goal == "none" else None
    )
    for name, weight in objective.named_parameters():
        if "unembed" in name:
            torch.nn.init.normal_(weight, std=0.1)
    batch = sample_examples([source], 4, config)
    for name in {"futures", "value", "future_state", *ignored.split()}:
        assert (compute_perturbed_loss(name) == compute_perturbed_loss(None)) == (
            name in ignored.split()
        ), name


def test_examples_stay_within_one_trajectory(source):
    batch = sample_examples([source], 1000)
    assert np.hypot(batch.motion[..., 0], batch.motion[..., 1]).max() < 0.2501
    assert np.median(np.abs(np.hypot(*batch.goal_pose[:, :2].T) - batch.distance_m)) < 0.1
    assert 0.2 < batch.followed.mean() < 0.9
    assert (batch.value >= 1 - batch.distance_m / 10 - 0.01)[batch.followed].mean() > 0.95


def test_datasets_are_mixed_by_weight(source, recording, tmp_path):
    batch = sample_examples(
        [replace(source, weight=3), build_source(recording.dataset, tmp_path)], 2000
    )
    assert batch.simulated.mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("size", [3, 64, 70])
def test_grouped_examples_come_from_one_dataset(source, recording, tmp_path, size):
    sources, sampler = (
        [source, build_source(recording.dataset, tmp_path)],
        functools.partial(sample_batch, config=NANO, goal_steps=None),
    )
    simulated = sample_mixed_batch(sources, sampler, 8, size, np.random.default_rng(0)).simulated
    assert len(simulated) == size
    assert all(len(set(simulated[first : first + 8])) == 1 for first in range(0, size, 8))


def test_perturbed_futures_are_masked_in_policy_mode(source):
    def compute_collision_term(batch):
        _, parts = objective(batch, torch.Generator().manual_seed(0))
        return parts["contact"].item()

    torch.manual_seed(0)
    objective, batch = (
        CanvasObjective(NanoNetwork(NANO), AuxiliaryHeads(NANO)),
        sample_examples([source], 16),
    )
    torch.nn.init.normal_(objective.network.unembed_vectors[0].weight, std=0.3)
    # The collision loss depends only on the policy-mode rows, so it exposes their inputs.
    for followed in (False, True):
        batch = batch._replace(followed=np.full(16, followed))
        changed = batch._replace(value=1 - batch.value, future_state=batch.future_state + 50)
        assert (compute_collision_term(batch) != compute_collision_term(changed)) == followed


def test_match_targets_project_to_same_scene_point(house):
    with scenes.open_simulator(house, "embedded", Robot(image_px=64)) as simulator:
        positions = simulator.scene.navmesh.sample_points(
            np.random.default_rng(0), 20, simulator.scene.floor_mask
        )
        view_poses = np.column_stack([positions, np.linspace(-3, 3, 20)])
        goal_poses = np.array([[*simulator.try_step(p, p + 0.3), p[3] + 0.4] for p in view_poses])
        (views, view_m), (goals, goal_m) = (
            simulator.render_with_depth(view_poses),
            simulator.render_with_depth(goal_poses),
        )
    inputs = (goal_m, view_m, to_body(view_poses, goal_poses), np.tile(Robot().half_view, (20, 1)))
    cells = (
        project_goal_cells(*(torch.tensor(array).float() for array in inputs)).flatten(1).numpy()
    )
    visible = cells < 64 * 64
    matched = np.take_along_axis(views.reshape(20, -1, 3), cells[..., None] * visible[..., None], 1)
    assert 0.3 < visible.mean() < 0.8
    assert np.median(np.abs(matched.astype(int) - goals.reshape(20, -1, 3))[visible]) <= 3


def test_collision_loss_gradient_steers_away_from_wall():
    clearance_m = torch.tensor(0.3 - shards.CLEARANCE_LEFT_M).float().expand(1, 16, 16)
    left = torch.tensor([[[0.24, 0.05, 0.4]] * 4], requires_grad=True)
    assert compute_collision_loss(left * torch.tensor([1, -1, -1]), clearance_m) == 0
    compute_collision_loss(left, clearance_m).backward()
    assert (left.grad[0, 0, 1:] > 0).all()
    left.grad = None
    compute_collision_loss(detach_arc_lengths(left), clearance_m).backward()
    assert left.grad[0, 0, 2] > 0 and not left.grad[..., :2].any()


@pytest.mark.parametrize("shape", [(32, 90), (90, 32)])
def test_orthogonalization_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        0, 1, shape[1]
    )
    values = torch.linalg.svdvals(orthogonalize_matrix(matrix))
    assert values.min() > 0.6 and values.max() < 1.25
