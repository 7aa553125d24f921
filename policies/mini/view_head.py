"""The head that predicts a future view: a learned flow over the current view, then colours.

Regressed pixels are a blurred mean, while sampled ones keep the room's texture. The flow is a
network's output, so no camera geometry runs at inference. It has one source column and one
vertical scale per column: a free 2-D flow has lower pixel error, but bends vertical edges, and
then scores below a copy of the view on subject consistency.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

FUTURE_PX = 64
GRID_CELLS = 12  # per side of the predicted maps; the outer cells lie on the image's edges
_SOURCE_CELLS = 24  # per side of `log_depths`
_COLUMN_WIDTH, _CELL_WIDTH, _SOURCE_WIDTH, CONTEXT_WIDTH = 80, 32, 32, 96
_REFINEMENT_COUNT = 2
_OUTPUT_SCALE = 0.1  # keeps AdamW's steps on the output layers small


class ViewPrediction(NamedTuple):
    pixels: Tensor  # (B, 3, FUTURE_PX, FUTURE_PX) in [-1, 1]
    gain: Tensor  # (B, 1, GRID_CELLS, GRID_CELLS) contrast of the sampled view
    source_grids: Tensor  # (B, stages, 2, GRID_CELLS, GRID_CELLS) x, y; the view spans [-1, 1]


def create_cell_grid(device: torch.device | None = None) -> Tensor:
    """Return the (2, GRID_CELLS, GRID_CELLS) x and y of the cells, from -1 to 1."""
    axis = torch.linspace(-1, 1, GRID_CELLS, device=device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"))


def _sample_image(image: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Return (B, C, h, w) `image` at (B, 2, H, W) `grid`, with reflection padding."""
    return functional.grid_sample(image, grid.movedim(1, 3), mode, "reflection", False)


def sample_features(features: Tensor, grid: Tensor) -> Tensor:
    """Return (B, H, W, C + 3): `features` at `grid`, the position, and whether it is unseen."""
    grid = grid.detach()
    unseen = (8 * (grid[:, :1].abs() - 1)).sigmoid()
    return torch.cat([_sample_image(features, grid), grid, unseen], 1).movedim(1, 3)


def create_zero_linear(in_width: int, out_width: int) -> nn.Linear:
    linear = nn.Linear(in_width, out_width)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class _MixerBlock(nn.Module):
    """A residual block on (B, rows, GRID_CELLS, width) cells, modulated by the context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.column_mixing = nn.Parameter(torch.zeros(GRID_CELLS, GRID_CELLS))
        self.modulation = nn.Linear(CONTEXT_WIDTH + width, 2 * width)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, cells: Tensor, context: Tensor) -> Tensor:
        modulation = self.modulation(torch.cat([context, cells.mean((1, 2))], 1))
        scale, shift = modulation[:, None, None].chunk(2, 3)
        mixed = functional.rms_norm(cells + self.column_mixing @ cells, cells.shape[3:])
        values, gates = self.expand(torch.addcmul(shift, mixed, 1 + scale)).chunk(2, 3)
        return cells + self.project(values * functional.silu(gates))


class _FlowNetwork(nn.Module):
    """Predicts a flow, then refines it with the features of the source columns that it selects."""

    def __init__(self) -> None:
        super().__init__()
        self.read_columns = nn.Conv2d(4 * _SOURCE_CELLS, _SOURCE_WIDTH, (1, 3), padding=(0, 1))
        self.embed_position = nn.Linear(1, _COLUMN_WIDTH)
        self.embed_samples = nn.ModuleList(
            nn.Linear(_SOURCE_WIDTH + 3, _COLUMN_WIDTH) for _ in range(_REFINEMENT_COUNT)
        )
        stages = range(_REFINEMENT_COUNT + 1)
        self.blocks = nn.ModuleList(_MixerBlock(_COLUMN_WIDTH) for _ in stages)
        self.unembed_flows = nn.ModuleList(create_zero_linear(_COLUMN_WIDTH, 2) for _ in stages)

    def forward(self, source: Tensor, context: Tensor) -> Tensor:
        """Return `ViewPrediction.source_grids` for the (B, 4, 24, 24) colours and depths."""
        features = functional.silu(self.read_columns(source.flatten(1, 2)[:, :, None]))
        x, y = create_cell_grid(source.device)
        columns = self.embed_position(x[:1, :, None]).expand(len(source), -1, -1, -1)
        grids: list[Tensor] = []
        flow = source.new_zeros(2)
        for stage, (block, unembed) in enumerate(zip(self.blocks, self.unembed_flows)):
            if stage:
                samples = sample_features(features, grids[-1][:, :, -1:])
                columns = columns + self.embed_samples[stage - 1](samples)
            columns = block(columns, context)
            flow = flow + _OUTPUT_SCALE * unembed(columns)
            x_offset, y_stretch = flow.unbind(3)
            grids.append(torch.stack([x + x_offset, y * (1 + y_stretch)], 1))
        return torch.stack(grids, 1)


class ViewHead(nn.Module):
    def __init__(self, condition_width: int) -> None:
        super().__init__()
        self.embed_motion = nn.Linear(8, CONTEXT_WIDTH)
        self.embed_layout = nn.Linear(4 * (_SOURCE_CELLS // 4) ** 2, CONTEXT_WIDTH)
        self.embed_condition = create_zero_linear(condition_width, CONTEXT_WIDTH)
        self.context = nn.Sequential(nn.SiLU(), nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH), nn.SiLU())
        self.flow = _FlowNetwork()
        self.embed_cells = nn.Linear(4 + 3, _CELL_WIDTH)
        self.embed_noisy = create_zero_linear(3, _CELL_WIDTH)
        self.colour_block = _MixerBlock(_CELL_WIDTH)
        self.unembed_colours = create_zero_linear(_CELL_WIDTH, 4)
        # Bilinear interpolation as a matrix, which is faster than `interpolate` on a CPU.
        centres = (torch.arange(FUTURE_PX) + 0.5) / FUTURE_PX * (GRID_CELLS - 1)
        interpolation = (1 - (centres[:, None] - torch.arange(GRID_CELLS)).abs()).relu()
        self.interpolation: Tensor
        self.register_buffer("interpolation", interpolation, persistent=False)

    def forward(
        self,
        view: Tensor,
        log_depths: Tensor,
        motion: Tensor,
        half_view: Tensor,
        condition: Tensor,
        noisy: Tensor,
    ) -> ViewPrediction:
        """Return the view after `motion`: (B, 3) forward m, left m and yaw rad.

        `view` is (B, 3, 96, 96) in [-1, 1] and `log_depths` its (B, 1, 24, 24) predicted depth.
        `condition` is the denoiser's token, and `noisy` the canvas's frame times its gain.
        """
        source, context, grids = self.predict_flow(view, log_depths, motion, half_view, condition)
        pooling = self.interpolation / self.interpolation.sum(0)
        cells = self.embed_cells(sample_features(functional.avg_pool2d(source, 2), grids[:, -1]))
        cells = cells + self.embed_noisy((pooling.T @ noisy @ pooling).movedim(1, 3))
        colours = _OUTPUT_SCALE * self.unembed_colours(self.colour_block(cells, context))
        offset, gain = colours.movedim(3, 1).split([3, 1], 1)
        gain = 1 + gain
        sampled = _sample_image(view, self._upsample_maps(grids[:, -1]), "bicubic")
        pixels = self._upsample_maps(gain) * sampled + self._upsample_maps(offset)
        return ViewPrediction(pixels.clamp(-1, 1), gain, grids)

    def predict_flow(
        self, view: Tensor, log_depths: Tensor, motion: Tensor, half_view: Tensor, condition: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the source map, the context and the source grids. `view` may have one row."""
        # The constants bring each input to about zero mean and unit range.
        source = torch.cat([functional.avg_pool2d(view, 4), log_depths - 0.7], 1)
        source = source.expand(motion.shape[0], -1, -1, -1)
        yaw = motion[:, 2:]
        scalars = [2 * motion, (2 * yaw).sin(), (2 * yaw).cos(), yaw.abs(), 4 * half_view - 3]
        context = self.context(
            self.embed_motion(torch.cat(scalars, 1))
            + self.embed_layout(functional.avg_pool2d(source, 4).flatten(1))
            + self.embed_condition(condition)
        )
        return source, context, self.flow(source, context)

    def _upsample_maps(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):  # bfloat16 would quantise the flow
            return self.interpolation @ maps.float() @ self.interpolation.T
