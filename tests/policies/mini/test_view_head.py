"""The future-view head and its loss."""

import math

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from policies.mini.view_head import FUTURE_PX, ViewHead, ViewPrediction, create_cell_grid
from policies.mini.view_loss import compute_source_grid, compute_view_loss
from scenes.robot.camera import compute_ray_slopes

_HALF_VIEW = torch.tensor([[1.0, 0.75]])
_CONDITION_WIDTH = 4


def predict_view(head: ViewHead, view: Tensor, motion: Tensor) -> ViewPrediction:
    size = len(view)
    log_depths, noisy = torch.zeros(size, 1, 24, 24), torch.zeros(size, 3, FUTURE_PX, FUTURE_PX)
    condition = torch.ones(size, _CONDITION_WIDTH)
    return head(view, log_depths, motion, _HALF_VIEW.expand(size, 2), condition, noisy)


def compute_wall_grid(motion: list[float], depth_m: float = 2.0) -> Tensor:
    depths_m = torch.full((1, 24, 24), depth_m)
    return compute_source_grid(depths_m, torch.tensor([motion]), _HALF_VIEW)[0]


@pytest.mark.parametrize(
    ("motion", "scale", "x_offset"),
    [([0.0, 0.0, 0.0], 1, 0), ([2.0, 0.0, 0.0], 0.5, 0), ([0.0, 0.0, math.pi / 2], 1, -2)],
)
def test_source_grid_matches_pinhole_geometry(motion, scale, x_offset):
    expected = scale * create_cell_grid() + torch.tensor([x_offset, 0])[:, None, None]
    torch.testing.assert_close(compute_wall_grid(motion), expected, atol=1e-4, rtol=0)


def test_every_parameter_has_a_finite_gradient_with_unknown_depth():
    head, view = ViewHead(_CONDITION_WIDTH), torch.rand(2, 3, 96, 96) * 2 - 1
    motion = torch.tensor([[0.0, 0.0, 0.0], [-1.0, 0.5, math.pi]])
    prediction = predict_view(head, view, motion)
    half_view = _HALF_VIEW.expand(2, 2)
    losses = compute_view_loss(prediction, -view, torch.zeros(2, 24, 24), motion, half_view)
    losses.sum().backward()
    assert losses.shape == (2,)
    assert prediction.pixels.shape == (2, 3, FUTURE_PX, FUTURE_PX)
    assert prediction.pixels.abs().max() <= 1
    assert all(weight.grad.isfinite().all() for weight in head.parameters())


def render_panorama(phases: Tensor, yaw: Tensor) -> Tensor:
    """Return (B, 3, 96, 96) views at `yaw` of cylinders whose colour varies with the bearing."""
    slopes = torch.tensor(compute_ray_slopes(96, 1.0), dtype=torch.float32)
    bearings = yaw[:, None, None, None] + slopes.atan()
    return (3 * bearings + phases[..., None, None]).sin().div(3).expand(-1, -1, 96, -1)


def test_trained_head_beats_the_copy_and_the_mirrored_motion():
    torch.manual_seed(0)
    head, size = ViewHead(_CONDITION_WIDTH), 4
    optimizer = torch.optim.Adam(head.parameters(), 0.002, (0.8, 0.99))
    yaw = torch.tensor([-0.4, -0.2, 0.2, 0.4])
    motion, half_view = functional.pad(yaw[:, None], (2, 0)), _HALF_VIEW.expand(size, 2)
    depths_m = torch.full((size, 24, 24), 2.0)

    def sample_views() -> tuple[Tensor, Tensor]:
        phases = math.tau * torch.rand(size, 3)
        return render_panorama(phases, torch.zeros(size)), render_panorama(phases, yaw)

    for _ in range(40):
        view, future_view = sample_views()
        prediction = predict_view(head, view, motion)
        losses = compute_view_loss(prediction, future_view, depths_m, motion, half_view)
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()

    view, future_view = sample_views()
    copy, expected = (functional.interpolate(image, FUTURE_PX) for image in (view, future_view))
    predicted, mirrored = (predict_view(head, view, sign * motion).pixels for sign in (1, -1))
    # Only the central columns are in the current view at every `yaw`.
    error, *baseline_errors = (
        (image - expected)[..., 20:44].square().mean() for image in (predicted, copy, mirrored)
    )
    assert error < min(baseline_errors) / 2
