"""The scout: nano's denoiser, with the memory in frame 0 and thumbnails in frames 2 and 3."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.navwam import canvas
from policies.navwam.config import NavwamConfig
from policies.navwam.encoder import EncoderOutput
from policies.navwam.nano import NanoNetwork
from policies.scout.mapping import spatial_memory
from policies.scout.mapping.spatial_memory import HEADING_FEATURES, SCALAR_FEATURES
from policies.scout.perception import PerceptionNetwork

_WIDTH = 48
_DILATIONS = (1, 3, 1)  # in headings, of each layer
_AHEAD = [-2, -1, 0, 1, 2]  # the headings that a step can sweep


class MemoryEncoder(nn.Module):
    """Scores all headings with shared filters, and encodes the memory and images as tokens."""

    token_count = 5

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        width, pixels = config.width, 3 * config.view_px**2
        self.embed_ways = nn.Linear(HEADING_FEATURES + 3, _WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in _DILATIONS)
        self.overviews = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in _DILATIONS)
        self.unembed_score = nn.Linear(_WIDTH, 1)
        self.embed_best = nn.Linear(_WIDTH + 4, width)
        self.near = nn.Linear(len(_AHEAD) * _WIDTH, width)
        self.embed_others = nn.Linear(SCALAR_FEATURES, width)
        self.embed_images = nn.Linear(pixels, width)
        angles = torch.tensor(spatial_memory.HEADINGS_RAD, dtype=torch.float32)
        self.ways: Tensor
        self.apart: Tensor
        directions = torch.stack([angles.cos(), angles.sin(), angles.abs() / 2], 1)
        self.register_buffer("ways", directions, persistent=False)
        apart = (angles[:, None] - angles).cos() < (1.5 * angles[1]).cos()
        self.register_buffer("apart", apart.float(), persistent=False)

    def score_headings(self, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each heading's features, score, and weight in the selected direction."""
        features = memory[:, :-SCALAR_FEATURES].unflatten(1, (HEADING_FEATURES, -1)).mT
        directions = self.ways.expand(len(features), -1, -1)
        features = self.embed_ways(torch.cat([2 * features, directions], 2))
        for dilation, block, overview in zip(_DILATIONS, self.blocks, self.overviews):
            hidden = functional.gelu(features)
            window = torch.cat([hidden.roll(dilation, 1), hidden, hidden.roll(-dilation, 1)], 2)
            features = features + block(window) + overview(hidden.amax(1, keepdim=True))
        scores = 4 * self.unembed_score(functional.gelu(features))[..., 0]
        # The mean of two good headings is a bad one, so only the best and its neighbours count.
        return features, scores, (scores - 1e4 * self.apart[scores.argmax(1)]).softmax(1).detach()

    def forward(self, known: Tensor) -> EncoderOutput:
        memory = canvas.untile_vector(known[:, canvas.BLANK], spatial_memory.FEATURE_COUNT)
        features, scores, weights = self.score_headings(memory)
        aim = weights @ self.ways[:, :2]
        side = (aim[:, 1:] * aim.new_tensor([3, 10])).tanh()
        best = torch.cat([(weights[..., None] * features).sum(1), 3 * aim, 3 * side], 1)
        tokens = [self.embed_best(best), self.near(features[:, _AHEAD].flatten(1))]
        tokens.append(self.embed_others(memory[:, -SCALAR_FEATURES:]))
        images = self.embed_images(known[:, canvas.GOAL :].flatten(2))
        all_tokens = torch.cat([torch.stack(tokens, 1), images], 1)
        return EncoderOutput(all_tokens, features, scores.log_softmax(1))


class ScoutNetwork(NanoNetwork):
    """The perception network runs before the canvas is written, because it feeds the memory."""

    patches_per_side = 1

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__(config)
        self.senses = PerceptionNetwork()

    def _create_encoder(self) -> MemoryEncoder:
        return MemoryEncoder(self.config)

    def _encode_known_frames(self, known: Tensor) -> EncoderOutput:
        return self.front_end(known)

    def _constrain_actions(self, actions: Tensor) -> Tensor:
        """Return arcs. Otherwise the collision loss teaches lateral steps, which undo a turn."""
        forward, _, turn = actions.unflatten(1, (-1, 3)).unbind(2)
        left = forward * (turn * (self.config.step_rad / 2)).clamp(-1, 1).tan()
        return torch.stack([forward, left, turn], 2).flatten(1)
