"""The loss of the view head: the true flow as a teacher, pixel error and texture contrast."""

import torch
from torch import Tensor
from torch.nn import functional

from policies.mini.view_head import FUTURE_PX, GRID_CELLS, ViewPrediction, create_cell_grid

_UNKNOWN_DEPTH_M = 5.0
_WEIGHTS = {"flow": 3.0, "curvature": 2.0, "pixel": 4.0, "gain": 0.2}


def compute_source_grid(future_depths_m: Tensor, motion: Tensor, half_view: Tensor) -> Tensor:
    """Return the (B, 2, GRID_CELLS, GRID_CELLS) x and y in the current view of each future cell.

    A point beside the current view has |x| > 1, such that reflection padding shows the room
    mirrored at the view's edge, in correct perspective. That is the target for unseen content.
    """
    known_m = torch.where(future_depths_m > 0, future_depths_m, _UNKNOWN_DEPTH_M)
    depth_m = (
        1
        / functional.interpolate(
            1 / known_m[:, None], GRID_CELLS, mode="bilinear", align_corners=True
        )[:, 0]
    )
    x, y = create_cell_grid(motion.device)
    half_width = half_view[:, :1, None]
    forward_m, left_m, yaw = motion.T[..., None, None]
    # The offset from the current camera, on the future camera's axes.
    ahead_m = depth_m + yaw.cos() * forward_m + yaw.sin() * left_m
    beside_m = -x * half_width * depth_m - yaw.sin() * forward_m + yaw.cos() * left_m
    half_angle = half_width.atan()
    # After a turn of one field of view, the target is the whole view, mirrored once.
    bearing = yaw.clamp(-2 * half_angle, 2 * half_angle) + torch.atan2(beside_m, ahead_m)
    tile = (bearing / (2 * half_angle)).round()
    angle = bearing - 2 * half_angle * tile
    source_depth_m = (torch.hypot(ahead_m, beside_m) * angle.cos()).clamp(min=0.1)
    return torch.stack([-2 * tile - angle.tan() / half_width, y * depth_m / source_depth_m], 1)


def compute_flow_loss(
    source_grids: Tensor, future_depths_m: Tensor, motion: Tensor, half_view: Tensor
) -> Tensor:
    """Return the (B,) losses of the flow. `future_depths_m` is (B, 24, 24), and 0 where unknown."""
    target_grid = compute_source_grid(future_depths_m, motion, half_view)
    # One flow serves a whole column, so it should fit the rows near the horizon, not the floor.
    row_weights = (-2 * create_cell_grid(motion.device)[1].square()).exp()
    errors = ((source_grids - target_grid[:, None]).abs() * row_weights).mean((1, 2, 3, 4))
    far_grid = compute_source_grid(torch.zeros_like(future_depths_m), motion, half_view)
    curvature = (source_grids[:, -1] - far_grid).diff(2, 3).abs().mean((1, 2, 3))
    return _WEIGHTS["flow"] * errors + _WEIGHTS["curvature"] * curvature


def compute_pixel_loss(prediction: ViewPrediction, future_view: Tensor) -> Tensor:
    target = functional.interpolate(future_view, FUTURE_PX, mode="bilinear")
    errors = functional.avg_pool2d(prediction.pixels - target, 2).square().mean((1, 2, 3))
    # Pixel error alone would drive the gain to 0 in unseen regions, which is a blur.
    gain_errors = (prediction.gain - 1).square().mean((1, 2, 3))
    return _WEIGHTS["pixel"] * errors + _WEIGHTS["gain"] * gain_errors


def compute_view_loss(
    prediction: ViewPrediction,
    future_view: Tensor,
    future_depths_m: Tensor,
    motion: Tensor,
    half_view: Tensor,
) -> Tensor:
    """Return the (B,) sums of the flow loss and the pixel loss."""
    flow_losses = compute_flow_loss(prediction.source_grids, future_depths_m, motion, half_view)
    return flow_losses + compute_pixel_loss(prediction, future_view)
