import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import stats

from agents.core.protocol import Observation
from agents.registry import AgentConfig
from policies.flops import count_flops
from policies.navwam import canvas, diffusion
from policies.navwam.canvas import CONDITIONING_MASKS, Canvas, CanvasValues
from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.config import MODELS, NavwamConfig
from policies.navwam.network import Latents
from policies.navwam.policy import NavwamPolicy, move_to_device
from policies.registry import make_network
from policies.weights import find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

PAPER = MODELS["navwam-2b"]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(3, 32, 32), (16, 28, 28)])
@pytest.mark.parametrize("horizon", [4, 7, 16])
def test_canvas_has_nine_frames_and_round_trips_values(horizon, shape):
    layout, views = Canvas(NavwamConfig(horizon=horizon), shape), torch.rand(2, 2, *shape)
    values = CanvasValues(torch.randn(2, horizon, 3) / 9, torch.randn(2, 3), views, torch.rand(2))
    known = layout.write_known_frames(values.state, Latents(views[:, 0], views, views))
    generated = layout.write_generated_frames(values)
    assert known.shape[1] + generated.shape[1] == 9
    for written, read in zip(values, layout.read_generated_frames(generated)):
        assert read.allclose(written, atol=1e-5)


@pytest.mark.parametrize(("size", "repeats"), [(12, 1045), (48, 261), (3, 4181)])
def test_untile_averages_only_complete_repeats(size, repeats):
    cells = canvas.tile_vector(torch.arange(size)[None].double(), (16, 28, 28)).flatten()
    assert cells.equal(torch.arange(12_544).double() % size)
    cells[0] += repeats
    cells[size * repeats :] = 1e9
    assert canvas.untile_vector(cells[None], size)[0].tolist() == pytest.approx(
        [1, *range(1, size)]
    )


def test_frame_errors_equal_rectified_flow_loss_on_generated_frames():
    clean, noise, velocity = torch.randn(3, 3, 5, 3, 4, 4, dtype=torch.float64)
    sigmas = torch.tensor([[0.1], [3], [80]], dtype=torch.float64) * ~CONDITIONING_MASKS
    noisy = diffusion.add_noise(clean, sigmas, noise)
    estimate = diffusion.denoise_frames(lambda *_: velocity, None, noisy, sigmas)
    expected = (velocity - (noise - clean)).square().mean((2, 3, 4)) * ~CONDITIONING_MASKS
    assert diffusion.compute_frame_errors(estimate, clean, sigmas).allclose(expected)
    assert estimate[CONDITIONING_MASKS].equal(clean[CONDITIONING_MASKS])


def test_action_frame_has_loss_weight_five():
    losses = [diffusion.compute_canvas_loss(row[None]).item() for row in torch.eye(5)]
    assert losses == pytest.approx([50 / 9, 10 / 9, 10 / 9, 10 / 9, 10 / 9])


def test_training_sigmas_follow_paper_distribution():
    def compute_cdf(sigma):
        log_normal = stats.norm.cdf(np.log(sigma / 3), math.log(4), 1.2)
        return 0.7 * log_normal + 0.3 * stats.uniform.cdf(sigma / 3, 1, 84)

    sigmas = diffusion.sample_training_sigmas(PAPER, 50_000, torch.Generator().manual_seed(0))
    assert stats.kstest(sigmas.numpy(), compute_cdf).statistic < 0.008


def test_sigma_schedule_matches_paper():
    sigmas = diffusion.compute_sigma_schedule(PAPER.sigma_max, PAPER.sigma_min, PAPER.sampler_steps)
    assert sigmas == pytest.approx([80, 42.291, 20.972, 9.618, 4], abs=1e-3)
    assert diffusion.compute_sigma_schedule(80, 4, 1) == pytest.approx([80])


@pytest.mark.parametrize("steps", [1, 5])
def test_sampler_matches_two_step_exponential_integrator(steps):
    def predict_velocity(_context, scaled, times):
        return scaled.sin() + times[..., None, None, None]

    def estimate_clean(x, sigma):
        t = sigma / (1 + sigma)
        return (1 - t) * x - t * (((1 - t) * x).sin() + t)

    # The solver in its usual form, with the functions phi of the step h in -ln(sigma).
    noise, sigmas = (
        torch.randn(1, 5, 2, 2, 2).double(),
        diffusion.compute_sigma_schedule(80, 4, steps),
    )
    x, previous = 80 * noise, None
    for index, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        h, current = math.log(sigma / next_sigma), estimate_clean(x, sigma)
        phi_1 = math.expm1(-h) / -h
        previous_weight = (
            0 if previous is None else (phi_1 - 1) / math.log(sigmas[index - 1] / sigma)
        )
        x = math.exp(-h) * x + h * (
            (phi_1 - previous_weight) * current
            + previous_weight * (previous if previous_weight else 0)
        )
        previous = current
    sampled = diffusion.sample_frames(
        predict_velocity, None, noise, CONDITIONING_MASKS[canvas.POLICY], noise, sigmas
    )
    assert sampled.allclose(estimate_clean(x, sigmas[-1]), atol=1e-9)


def test_sampler_with_exact_denoiser_recovers_data_distribution():
    def predict_exact_velocity(_context, scaled, times):  # for data that is Normal(2, 0.5)
        t = times.clamp(min=1e-6)[..., None, None, None]
        sigma = t / (1 - t)
        return (scaled - (2 + 0.25 / (0.25 + sigma**2) * (scaled * (1 + sigma) - 2))) / t

    clean, noise = torch.randn(2, 50, 5, 3, 8, 8, dtype=torch.float64)
    sigmas = diffusion.compute_sigma_schedule(500, 0.01, 100)
    frames = diffusion.sample_frames(
        predict_exact_velocity, None, clean, CONDITIONING_MASKS[canvas.WORLD_MODEL], noise, sigmas
    )
    assert frames[:, 0].allclose(clean[:, 0])
    assert (frames[:, 1:].mean(), frames[:, 1:].std()) == pytest.approx((2, 0.5), abs=0.007)


def test_world_model_mode_predicts_state_from_actions():
    policy = NavwamPolicy(load_checkpoint(find_checkpoint("navwam-nano"))[0])
    images = np.full((1, 2, 64, 64, 3), 128, np.uint8)
    actions = np.array([[[0, 0, 0.4]] * 4, [[0, 0, -0.4]] * 4])
    values = policy.predict(images, np.zeros((1, 3)), [(0,), (0,)], actions=actions)
    assert values.actions.numpy() == pytest.approx(actions, abs=1e-5)
    assert values.state[:, 2].tolist() == pytest.approx([1.6, -1.6], abs=0.4)


def test_best_of_n_selects_highest_value_chunk_per_example():
    def forward(_context, frames, times):
        """Return random actions, and a value equal to the first action component in value mode."""
        clean = frames.clone()
        if times[0, canvas.FUTURE_STATE] == 0:
            first_actions = canvas.untile_vector(frames[:, canvas.ACTION], 12)[:, 0]
            clean[:, canvas.VALUE] = first_actions.masked_fill(first_actions < 0, torch.nan)[
                :, None, None, None
            ]
            scored_actions.extend(first_actions.tolist())
        return (frames - clean) / times.clamp(min=1e-3)[..., None, None, None]

    network, scored_actions = make_network(NavwamConfig()), []
    network.forward, network.max_batch_size = forward, 5
    images = np.zeros((2, 2, 64, 64, 3), np.uint8)
    network.config = replace(network.config, noise="paper")  # nano noise rejects one step
    values = NavwamPolicy(network, best_of=8).predict(images, np.zeros((2, 3)), [(0,), (1,)])
    assert len(set(scored_actions)) == 16 and min(scored_actions) < 0
    best = [max(scored_actions[:8]), max(scored_actions[8:])]
    assert (values.actions[:, 0, 0] / 0.25).tolist() == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(("steps", "best_of"), [(1, 1), (3, 2)])
def test_reported_flops_match_measured_query(steps, best_of):
    policy = NavwamPolicy(make_network(NavwamConfig()).eval(), steps, best_of)
    images = np.zeros((1, 2, 64, 64, 3), np.uint8)
    assert policy.count_flops() == count_flops(
        lambda: policy.predict(images, np.zeros((1, 3)), [(0,)])
    )


def test_unsupported_inference_options_are_rejected():
    with pytest.raises(UserError, match="--best-of"):
        NavwamPolicy(make_network(MODELS["direct"]), best_of=2)
    with pytest.raises(UserError, match="--sampler-steps"):
        NavwamPolicy(make_network(NavwamConfig()), best_of=2)
    with pytest.raises(UserError, match="--device"):
        move_to_device(make_network(replace(NavwamConfig(), layers=1)), "gpu")


def test_format_1_checkpoint_reproduces_recorded_output():
    blocks = np.random.default_rng(0).integers(0, 255, (2, 8, 8, 3), np.uint8)
    view, goal = np.kron(blocks, np.ones((1, 28, 28, 1), np.uint8))
    agent = AgentConfig("navwam", Robot(), "navwam-nano").create_agent()
    agent.reset(0, 0)
    decision = agent.act({0: Observation(view[None], goal, np.array([1.0, -2, 0.5]), 3)})[0]
    expected = [-0.00211, 0.00162, 0.43725, 0.07632, 0.01691, 0.34287]
    assert decision.waypoints[[0, 3]].ravel() == pytest.approx(expected, abs=6e-4)
    assert decision.value == pytest.approx(0.66681, abs=1e-4)


def test_shipped_weights_are_small_and_newer_formats_are_rejected(tmp_path):
    shipped = list(find_checkpoint("navwam-nano").parent.glob("*.safetensors"))
    assert max(path.stat().st_size for path in shipped) < 10_000_000
    save_file({}, tmp_path / "new.safetensors", {"navwam": '{"format_version": 99}'})
    with pytest.raises(UserError, match="Upgrade"):
        load_checkpoint(tmp_path / "new.safetensors")
