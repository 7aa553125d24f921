"""The learner that trains the scout's perception network."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policies.navwam.checkpoint import open_checkpoint, save_checkpoint
from policies.navwam.config import MODELS, NavwamConfig
from policies.navwam.training.auxiliary_losses import project_goal_cells
from policies.navwam.training.objective import build_colour_matrix
from policies.scout import pair_sampling, perception
from policies.scout.mapping.perception_output import GOAL_BINS, GOAL_COLUMNS, find_goal_bin
from policies.scout.pair_sampling import PerceptionBatch
from policies.scout.perception import GOAL_GRIDS, GoalFeatures, PerceptionNetwork, ViewFeatures
from policies.training.learner import Learner, Loss
from policies.training.optimizer import make_optimizers
from policies.training.presets import ModelOptions
from policies.training.sources import Source
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.common.errors import require
from scenes.robot.frames import to_body

_NAME = "scout-senses"
_WEIGHTS = {"range": 1.5, "depth": 1.0, "match": 0.6, "prior": 0.2, "goal": 1.0, "heading": 0.5}
_GOAL_NOISE_M, _GOAL_SAMPLES = 0.1, 8
_BIN_BLUR = 0.7
_CLOSE_M = 2.5  # errors in nearer ranges count double
_STOREY_M = 1.2


def make_learner(options: ModelOptions, *_: object) -> Learner:
    options.reject_other_options(_NAME, "init")
    if options.init is None:
        return PerceptionLearner(PerceptionNetwork(), MODELS[_NAME])
    network, _config, provenance = load_perception(find_checkpoint(options.init))
    learner = PerceptionLearner(network, MODELS[_NAME])
    learner.earlier = provenance
    return learner


def load_perception(path: Path) -> tuple[PerceptionNetwork, NavwamConfig, dict[str, Any]]:
    """Return the network, config and training record of a perception or full scout checkpoint."""
    with open_checkpoint(path) as (file, record):
        config, network = NavwamConfig.from_record(record["config"]), PerceptionNetwork()
        require(
            config.backbone in ("scout", "mini"),
            f"{path} is {config.name}, which has no perception network. "
            f"Give a checkpoint of {_NAME} or of {SCOUT_MODEL}.",
        )
        state = {key: file.get_tensor(f"senses.{key}") for key in network.state_dict()}
        network.load_state_dict(state)
        return network, config, record["training"]


class PerceptionLearner(Learner):
    together = pair_sampling.GROUP_SIZE

    def __init__(self, network: PerceptionNetwork, config: NavwamConfig) -> None:
        super().__init__()
        self.senses, self.config = network, config
        self.sampler = pair_sampling.sample_batch
        self.name, self.view_px = self.config.name, perception.VIEW_PX * pair_sampling.SUPERSAMPLING

    def prepare(self, sources: Sequence[Source]) -> dict[str, Any]:
        """Record the camera. Range is inferred from image rows, so there must be exactly one."""
        first_rows = [(s.robot, s.frames.read_rows(np.array(0))) for s in sources if s.robot]
        robots = [robot for robot, row in first_rows if row["range_mm"].any()]
        cameras = {(robot.camera_height_m, *robot.half_view) for robot in robots}
        require(
            len(cameras) == 1,
            f"{_NAME} needs simulated data with obstacle ranges, all from one camera, and this "
            f"has {len(cameras)} such cameras. Give --data one dataset from this release's "
            "harness.generate, beside any recordings.",
        )
        self.config = replace(self.config, camera=cameras.pop())
        return {"config": asdict(self.config)}

    def forward(self, batch: PerceptionBatch, generator: torch.Generator) -> Loss:
        losses = self._compute_losses(batch, generator)
        weighted = [weight * losses[name] for name, weight in _WEIGHTS.items()]
        return torch.stack(weighted).sum(), losses

    @torch.no_grad()
    def assess(self, batch: PerceptionBatch) -> tuple[dict[str, float], np.ndarray | None]:
        return {name: part.item() for name, part in self._compute_losses(batch, None).items()}, None

    def optimisers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return make_optimizers(self, learning_rate)

    def save(self, path: Path, training: dict[str, Any]) -> None:
        save_checkpoint(path, self.config, self.state_dict(), training)

    def _compute_losses(
        self, batch: PerceptionBatch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        device, size = self.senses.rows.device, len(batch.images)
        paired = pair_sampling.create_pair_indices(size)
        arrays = (batch.images, batch.depths_m, batch.ranges_m, batch.half_view[paired[1]])
        images, depths_m, ranges_m, half_view, views, goals, offsets, bins = (
            torch.tensor(array, device=device)
            for array in (*arrays, *paired, *_locate_goals(batch, *paired))
        )
        pixels = images.float() / 255
        if generator is not None:
            pixels = _augment_colours(pixels, generator)
        pixels = (2 * pixels - 1).movedim(-1, -3)
        view, geometry = self.senses.encode_view(pixels[:, 1:].flatten(0, 1))
        goal = self.senses.encode_goal(pixels[:, 0])
        match = self.senses.match_goal(
            ViewFeatures(*(part.index_select(0, views) for part in view)),
            GoalFeatures(*(part.index_select(0, goals) for part in goal)),
        )

        goal_m, view_m = depths_m[:, 0], depths_m[:, 1:].flatten(0, 1)
        coarse_goal_m, coarse_view_m = (
            functional.interpolate(depth_m[:, None], GOAL_COLUMNS, mode="nearest-exact")[:, 0]
            for depth_m in (goal_m, view_m)
        )
        cells = project_goal_cells(coarse_goal_m[goals], coarse_view_m[views], offsets, half_view)
        match_errors = [
            -matches.gather(2, _group_cells(cells, side)).mean((1, 2))
            for side, matches in zip(GOAL_GRIDS, match.matches.split([n**2 for n in GOAL_GRIDS], 1))
        ]
        simulated = goal_m.flatten(1).any(1)[goals]
        overlap = (cells < GOAL_COLUMNS**2).float().mean((1, 2))
        heading = torch.stack([offsets[:, 2].cos(), offsets[:, 2].sin()], 1)

        def compute_nll(logits: Tensor) -> Tensor:
            return -perception.append_far_logit(logits).log_softmax(1).gather(1, bins).mean()

        prior, ranges_m = geometry.prior.index_select(0, views), ranges_m[:, 1:].flatten(0, 1)
        close = (ranges_m > 0) & (ranges_m < _CLOSE_M)
        median_m = perception.estimate_ranges(geometry.range_logits.detach())[:, 1]
        range_losses = _compute_range_loss(geometry.range_logits, ranges_m)
        return {
            "range": (range_losses * (1 + close) / 2).mean(),
            "depth": _compute_depth_loss(geometry.log_depths, view_m)
            + _compute_depth_loss(goal.log_depths, goal_m) / 2,
            "match": ((2 * match_errors[0] + sum(match_errors[1:])) / 4 * simulated).mean(),
            "prior": compute_nll(prior),
            # Shrinking the evidence keeps it near zero in bins that never contain a goal.
            "goal": compute_nll(prior.detach() + match.evidence)
            + 3e-3 * match.evidence.square().mean(),
            "heading": ((match.heading - heading).abs().sum(1) * overlap).mean(),
            "close_range_m": ((median_m - ranges_m).abs() * close).sum() / close.sum().clamp(min=1),
        }


def _locate_goals(
    batch: PerceptionBatch, views: np.ndarray, goals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's goal as a planar pose in its view's frame, and noisy bin labels."""
    view_poses, goal_poses = batch.poses[:, 1:].reshape(-1, 4)[views], batch.poses[goals, 0]
    offsets = to_body(view_poses, goal_poses).astype(np.float32)
    is_unrelated = batch.group[views // 2] != batch.group[goals]
    offsets[is_unrelated | (np.abs(view_poses[:, 1] - goal_poses[:, 1]) > _STOREY_M), 0] = -100
    noise_m = np.random.default_rng(batch.group[0]).normal(0, _GOAL_NOISE_M, (2, 1, _GOAL_SAMPLES))
    bins = np.full((len(views), _GOAL_SAMPLES), GOAL_BINS)
    for half_width in np.unique(batch.half_view[:, 0]):
        mask = batch.half_view[goals, 0] == half_width
        forward_m, left_m = offsets[mask, :2].T[..., None] + noise_m
        bins[mask] = find_goal_bin(forward_m, left_m, half_width)
    return offsets, bins


def _group_cells(cells: Tensor, side: int) -> Tensor:
    """Reshape (B, G, G) `cells` to (B, side * side, cells per patch)."""
    return functional.pixel_unshuffle(cells[:, None], cells.shape[1] // side).flatten(2).mT


def _compute_range_loss(logits: Tensor, ranges_m: Tensor) -> Tensor:
    centres = torch.arange(perception.RANGE_BINS, device=logits.device) + 0.5
    offsets = (centres - perception.to_range_bins(ranges_m)[..., None]) / _BIN_BLUR
    target = (-(offsets**2) / 2).clamp(min=-30)
    return -(target.softmax(2) * logits.log_softmax(2)).sum(2) * (ranges_m > 0)


def _compute_depth_loss(log_depths: Tensor, depths_m: Tensor) -> Tensor:
    estimate = functional.interpolate(log_depths, depths_m.shape[1], mode="bilinear")[:, 0]
    return ((estimate - depths_m.clamp(0.2, 10).log()).abs() * (depths_m > 0)).mean()


def _augment_colours(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Return (B, 3, h, w, 3) `pixels` in [0, 1], with colour jitter per group and per image."""
    size = len(pixels)
    group = torch.arange(size) // pair_sampling.GROUP_SIZE
    saturation, shuffled, exposure = torch.rand(3, size, 1, 1, 1, generator=generator)[:, group]
    keys = torch.rand(size, 1, 3, generator=generator)[group]
    mix = build_colour_matrix(keys, shuffled < 0.5, (0.2 + 1.3 * saturation).clamp(max=1.15))
    # A goal image may have been captured under different lighting.
    changed = torch.rand(size, 3, 1, 1, generator=generator) < 0.12
    gain = torch.randn(size, 3, 1, 1, generator=generator) * 0.35 * changed
    mix = mix * (gain + 0.9 * exposure - 0.35).exp()
    mixed = (pixels.flatten(2, 3) @ mix.to(pixels)).view_as(pixels)
    noise = torch.randn(pixels.shape[2:], generator=generator).to(pixels)
    strength = (torch.rand(size, 3, 1, 1, 1, generator=generator) - 0.7).relu().to(pixels) / 12
    return mixed.addcmul_(strength, noise).clamp_(0, 1)
