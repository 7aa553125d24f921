"""nwm-mini: its online training, its feature cost and its planner."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from agents.core.protocol import Observation
from agents.registry import AgentConfig
from harness import train
from harness.training.online import primitive_costs
from policies.mini.memory import ENTRY_SHAPE
from policies.mini.training.replay import FRAME_DTYPE, ReplayBuffer
from policies.mini.view_head import create_cell_grid
from policies.nwm.checkpoint import load_nwm_mini_checkpoint
from policies.nwm.mini_model import NwmMiniWorldModel
from policies.nwm.mini_network import CONTACT_RADII_STEPS
from policies.nwm.mini_training import sample_transition_batch
from policies.planning.feature_cost import FeatureCost
from policies.scout.perception import GOAL_GRIDS
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot
from tests.support.mini import write_mini_checkpoint
from tests.support.training import VIEWS


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The flags of a finished job of two steps."""
    directory = tmp_path_factory.mktemp("nwm-mini")
    sizes = {"houses": 1, "envs": 1, "frames_per_step": 1, "batch_size": 8, "steps": 2}
    init, out = str(write_mini_checkpoint(directory)), directory / "run"
    job_flags = train.Flags(online=True, model="nwm-mini", init=init, split="dev", out=out, **sizes)
    train.main(job_flags)
    return job_flags


def test_training_keeps_the_encoder_and_stores_no_policy(flags):
    path = find_checkpoint(flags.out)
    weights, initial = load_file(path), load_file(flags.init)
    assert all(weights[key].equal(initial[key]) for key in initial if key.startswith("senses."))
    assert weights["unembed_cells.weight"].any()  # it starts at zero
    assert not any(key.startswith("actor.") for key in weights)
    assert path.stat().st_size < 7_000_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init": None}, "Give one as --init"),
        ({"init": SCOUT_MODEL}, "Give one as --init"),
        ({"encoder_batch_size": 4}, "Drop --encoder-batch-size"),
    ],
)
def test_invalid_training_flags_are_rejected(flags, changes, message):
    with pytest.raises(UserError, match=message):
        train.main(replace(flags, **changes))


def test_transitions_go_forward_within_one_episode():
    replay = ReplayBuffer(np.ones((1, 3), np.float32), 64, 64, torch.device("cpu"))
    for tick in range(40):
        frames = np.zeros(1, FRAME_DTYPE)
        frames["pose"], frames["image"], frames["depths_m"] = (0, 0, -0.25 * tick, 0), tick, tick
        steps = replay.add_tick(frames, torch.ones(1, *ENTRY_SHAPE) * tick, torch.zeros(1))
        steps["episode"], steps["step"] = divmod(tick, 10)
    batch = sample_transition_batch(replay, 50, np.random.default_rng(0))
    earlier, later = batch.images[:, 0, 0, 0].astype(int), batch.future_depths_m[:, 0, 0]
    assert (earlier // 10 == later // 10).all() and (later > earlier).mean() > 0.7
    assert batch.ranges_m[:, 0, 0].tolist() == earlier.tolist()
    assert batch.future_images[:, 0, 0, 0].tolist() == later[:5].tolist()
    assert batch.motions == pytest.approx(np.outer(later - earlier, (0.25, 0, 0)))


def test_contact_radii_are_those_of_the_labels():
    lengths = np.cumsum(primitive_costs._SEGMENTS)[list(primitive_costs.CLEARANCE_SEGMENTS)]
    assert lengths == pytest.approx(CONTACT_RADII_STEPS)


def test_contact_is_read_in_the_direction_of_each_plan(flags):
    network, _ = load_nwm_mini_checkpoint(find_checkpoint(flags.out))
    logits = torch.full((24, len(CONTACT_RADII_STEPS)), -20.0)
    logits[5:8] = 20  # from 75 to 105 degrees to the left
    network.unembed_contacts.load_state_dict(
        {"weight": 0 * network.unembed_contacts.weight, "bias": logits.flatten()}
    )
    model = NwmMiniWorldModel(network, Robot(), "cpu")
    plans = np.array([(0, 0.25, 0), (0, -0.25, 0), (0.25, 0, 0), (0, 0, 0.5)])[:, None].repeat(8, 1)
    contacts = model.predict_contacts(model.encode_views(VIEWS)[0], plans)
    assert contacts.tolist() == pytest.approx([1, 0, 0, 0], abs=1e-4)


def test_feature_cost_rises_with_horizontal_displacement():
    def describe_points(points):
        phases = points @ (3 * torch.randn(2, 16, generator=torch.Generator().manual_seed(0)))
        return functional.normalize(torch.cat([phases.sin(), phases.cos()], -1), dim=-1)

    centres = [
        ((2 * column + 1) / side - 1, (2 * row + 1) / side - 1)
        for side in GOAL_GRIDS
        for row in range(side)
        for column in range(side)
    ]
    shifts = torch.tensor([(x, 0) for x in (0, 0.3, 0.6, 1.2)])[:, None, None]
    predicted = describe_points(create_cell_grid().movedim(0, 2) + shifts)
    costs = FeatureCost("cpu")(predicted, describe_points(torch.tensor(centres)))
    assert (costs.diff() > 0.02).all()


def test_the_planner_is_seeded_and_its_plan_depends_on_the_goal_and_the_cost(flags):
    def decide_plan(goal_image, **options):
        agent = AgentConfig("nwm_cem", Robot(), str(flags.out), **options).create_agent()
        assert agent.spec.name == "nwm-mini + CEM"
        agent.reset(0, 0)
        return agent.act({0: Observation(VIEWS[:1], goal_image, np.zeros(3), 0, True)})[0]

    decision = decide_plan(VIEWS[0])
    assert decision.predicted_views.shape == (1, 64, 64, 3)
    assert np.array_equal(decision.waypoints, decide_plan(VIEWS[0]).waypoints)
    assert not np.array_equal(
        decision.waypoints, decide_plan(VIEWS[0], cem_cost="pixels").waypoints
    )
    plans = [decide_plan(goal, cem_cost="features").waypoints for goal in (VIEWS[0], 0 * VIEWS[0])]
    assert not np.array_equal(*plans)
    with pytest.raises(UserError, match="Use features, features-contact, pixels or lpips"):
        decide_plan(VIEWS[0], cem_cost="dino")
