"""Auxiliary targets, from which the encoder learns geometry much faster than from actions.

Their heads are not part of the network and are not saved in its checkpoint.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.datasets.shards import CLEARANCE_FORWARD_M, CLEARANCE_LEFT_M
from policies.navwam.config import NavwamConfig
from policies.navwam.encoder import EncoderOutput
from scenes.robot.camera import compute_ray_slopes

_OCCLUSION_RATIO = 1.3  # depth is sampled coarsely, so only much nearer surfaces count as occluding


class AuxiliaryHeads(nn.Module):
    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        self._cells, self._goal = config.view_px // 4, config.goal
        self.depth = nn.Conv2d(config.channels[1], 4, 1)
        self.goal = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, 5))
        tokens = (self._cells // 4) ** 2
        self.room = nn.Sequential(
            nn.LayerNorm(config.width),
            nn.Linear(config.width, 16),
            nn.Flatten(),
            nn.Linear(16 * tokens, len(CLEARANCE_FORWARD_M) * len(CLEARANCE_LEFT_M)),
        )

    def forward(self, encoded: EncoderOutput, data: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each auxiliary loss. `data` holds the fields of a `NavwamBatch`."""
        tokens, features, matches = encoded
        goal_pose, distance_m, half_view = data["goal_pose"], data["distance_m"], data["half_view"]
        goal_depth_m, view_depth_m = functional.interpolate(data["depths_m"], self._cells).unbind(1)
        log_depth = functional.pixel_shuffle(self.depth(features), 2)[:, 0]
        depth_error = (log_depth - view_depth_m.clamp(0.2, 8).log()).abs() * (view_depth_m > 0)

        cells = project_goal_cells(goal_depth_m, view_depth_m, goal_pose, half_view)
        # Each of the goal's descriptors covers two by two depth samples.
        cells = functional.pixel_unshuffle(cells[:, None], 2).flatten(2).mT
        match_error = -matches.gather(2, cells).mean((1, 2))

        bearing, yaw = torch.atan2(goal_pose[:, 1], goal_pose[:, 0]), goal_pose[:, 2]
        angles = [bearing.cos(), bearing.sin(), yaw.cos(), yaw.sin()]
        goal_target = torch.stack([*angles, distance_m.clamp(0, 8) / 3], 1)
        goal_error = functional.smooth_l1_loss(self.goal(tokens[:, -1]), goal_target, beta=0.2)
        clearance_error = (self.room(tokens[:, 1:-1]) / 4 - data["room_m"].flatten(1)).abs().mean(1)
        # Masked, not skipped, so that every weight has a gradient in every process.
        return {
            "depth": depth_error.mean(),
            "match": (match_error * data["simulated"]).mean() * (self._goal == "image"),
            "goal": goal_error * (self._goal != "none"),
            "room": (clearance_error * data["simulated"]).mean(),
        }


def project_goal_cells(
    goal_depth_m: Tensor, view_depth_m: Tensor, goal_pose: Tensor, half_view: Tensor
) -> Tensor:
    """Return the view cell that shows each cell of (B, G, G) `goal_depth_m`, or G * G if none."""
    side = goal_depth_m.shape[1]
    slope = goal_depth_m.new_tensor(compute_ray_slopes(side, 1.0))
    half_width, half_height = half_view.T[..., None, None]
    x, y, yaw = goal_pose.T[..., None, None]
    left, up = goal_depth_m * slope * half_width, goal_depth_m * slope[:, None] * half_height
    forward = x + yaw.cos() * goal_depth_m - yaw.sin() * left
    left = y + yaw.sin() * goal_depth_m + yaw.cos() * left
    u = left / forward.clamp(min=0.01) / half_width
    v = up / forward.clamp(min=0.01) / half_height
    column, row = ((1 - torch.stack([u, v]).clamp(-1, 1)) * side / 2).long().clamp(max=side - 1)
    cell = row * side + column
    observed_m = view_depth_m.flatten(1).gather(1, cell.flatten(1)).view_as(cell)
    visible = (goal_depth_m > 0) & (forward > 0.05) & (u.abs() < 1) & (v.abs() < 1)
    return torch.where(visible & (forward < observed_m * _OCCLUSION_RATIO + 0.1), cell, side * side)
