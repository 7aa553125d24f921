import numpy as np
import pytest
import torch

from policies.mini import memory
from policies.mini.memory import ENTRY_SHAPE, SLOT_COUNT, MemoryAttention, MemoryKeys
from policies.mini.primitives import HEADINGS_RAD, MIRRORED_PRIMITIVES, create_first_steps
from policies.mini.training.replay import DEPTH_GRID, FRAME_DTYPE, ReplayBuffer, StepIndices


def create_random_entries(poses):
    entries = torch.rand(len(poses), *ENTRY_SHAPE)
    entries[:, memory.POSE_ROW] = torch.tensor([(*pose, 1) for pose in poses])
    entries[:, memory.CAMERA_ROW, :2] = torch.tensor([0.84, 0.62])
    entries[:, memory.RANGE_ROWS] += 3
    return entries


def create_keys(entries):
    """Return the keys of one query, whose current view is the first of `entries`."""
    ages = torch.arange(len(entries))[None]
    return MemoryKeys(entries, ages, ages)


@pytest.fixture
def attention():
    torch.manual_seed(0)
    return MemoryAttention().requires_grad_(False)


def test_each_key_reads_the_entry_of_its_age():
    stored = torch.zeros(1, SLOT_COUNT, 1, 1)
    for step in range(2 * memory.SPAN_STEPS):
        entry = torch.full((1, 1, 1), float(step))
        stored, keys = memory.write_memory(stored, entry, torch.tensor([step]))
        ages = keys.ages[keys.ages >= 0]
        assert (keys.entries[keys.indices[keys.ages >= 0]].flatten() == step - ages).all()
        assert len(ages.unique()) == len(ages)
        assert ages[:16].tolist() == list(range(min(step + 1, 16)))
    assert memory.SPAN_STEPS - 12 < ages.max() < memory.SPAN_STEPS


def test_replay_gives_the_keys_that_the_agent_had_after_wrapping():
    replay = ReplayBuffer(np.ones((2, 3), np.float32), 2, 2, torch.device("cpu"))
    stored, frames = torch.zeros(2, SLOT_COUNT, *ENTRY_SHAPE), np.zeros(2, FRAME_DTYPE)
    for tick in range(memory.SPAN_STEPS + 40):
        steps, entries = torch.tensor([tick, tick % 50]), torch.rand(2, *ENTRY_SHAPE)
        replay.add_tick(frames, entries, torch.zeros(2, 1, DEPTH_GRID, DEPTH_GRID))["step"] = steps
        stored, expected = memory.write_memory(stored, entries, steps)
    actual = replay.get_memory_keys(StepIndices(np.array([tick, tick]), np.arange(2)))
    is_valid = expected.ages >= 0
    assert torch.equal(actual.ages, expected.ages)
    assert torch.equal(*(keys.entries[keys.indices[is_valid]] for keys in (actual, expected)))


def test_attention_does_not_depend_on_the_odometry_origin(attention):
    entries = create_random_entries([(1.1, 0.53, 0.31), (0.2, 0.1, 0.11), (0.4, -1.0, 2.0)])
    moved = entries.clone()
    poses = entries[:, memory.POSE_ROW]
    moved[:, memory.POSE_ROW, :3] = memory.to_relative_poses(torch.tensor([5, -3, 1.0]), poses)
    torch.testing.assert_close(
        *(attention(create_keys(x)) for x in (moved, entries)), atol=1e-3, rtol=0
    )


def test_an_earlier_view_informs_only_the_headings_that_it_showed(attention):
    entries = create_random_entries([(0, 0, 0), (0, 0, np.pi / 2)])
    difference = attention(create_keys(entries)) - attention(create_keys(entries[:1]))
    is_changed = difference[0].abs().amax(1).numpy() > 1e-6
    assert (is_changed == (np.abs(HEADINGS_RAD - np.pi / 2) < np.radians(40))).all()


def test_a_large_batch_equals_its_examples(attention):
    entries = create_random_entries(np.random.default_rng(0).normal(size=(40, 3)).tolist())
    indices = (torch.arange(40)[:, None] + torch.arange(3)) % 40
    ages = torch.arange(3).expand(40, -1)
    expected = [attention(MemoryKeys(entries, row[None], ages[:1])) for row in indices]
    torch.testing.assert_close(attention(MemoryKeys(entries, indices, ages)), torch.cat(expected))


def test_goal_ages_equal_clearing_the_older_goal_estimates(attention):
    entries = create_random_entries([(0, 0, 0), (0, 0, 1), (0, 0, 2)])
    keys, cleared = create_keys(entries), entries.clone()
    cleared[2:, memory.GOAL_ROWS] = 0
    actual = attention(keys._replace(goal_ages=torch.tensor([1])))
    torch.testing.assert_close(actual, attention(create_keys(cleared)))
    assert not torch.allclose(actual, attention(keys))


def test_mirrored_entries_give_the_mirrored_headings(attention):
    entries = create_random_entries([(1.1, 0.53, 0.31), (0.2, 0.1, 0.11), (0.4, -1.0, 2.0)])
    mirrored = memory.mirror_entries(entries)
    assert torch.equal(memory.mirror_entries(mirrored), entries)
    expected = attention(create_keys(entries)).flip(1).roll(1, 1)
    errors = (attention(create_keys(mirrored)) - expected).abs()
    assert (errors > 1e-4).float().mean() < 0.05  # some queries lie on an edge between columns
    assert ((attention(create_keys(entries)) - expected).abs() > 1e-4).float().mean() > 0.3


def test_mirrored_primitives_turn_the_other_way():
    steps = create_first_steps(0.25, 0.5)
    assert steps[MIRRORED_PRIMITIVES] == pytest.approx(steps * [1, -1, -1], abs=1e-6)
