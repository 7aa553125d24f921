"""navwam-mini's network: an encoder, a memory, an actor, nano's denoiser and a view decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from policies.mini import actor, memory
from policies.mini.actor import Actor, ActorOutput
from policies.mini.primitives import PRIMITIVE_COUNT, create_first_steps
from policies.mini.view_head import FUTURE_PX, ViewHead, ViewPrediction
from policies.navwam import canvas
from policies.navwam.config import NavwamConfig
from policies.navwam.encoder import EncoderOutput
from policies.navwam.nano import NanoNetwork
from policies.navwam.network import Context
from policies.navwam.training.collision_loss import integrate_positions
from policies.scout.perception import GoalFeatures, PerceptionNetwork
from scenes.robot.profiles import Robot


def describe_camera(robot: Robot, reference: Sequence[float]) -> tuple[float, float, float]:
    """Return the metres in one unit of the encoder's ranges, then the half view of `robot`.

    The encoder infers range from the offset below the horizon, for the `reference` camera.
    """
    height_m, _, half_height = reference
    scale = robot.camera_height_m / height_m * half_height / robot.half_view[1]
    return scale, *robot.half_view


class _TokenEmbedding(nn.Module):
    token_count = 5

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__()
        self.embed_primitives = nn.Embedding(PRIMITIVE_COUNT, config.width)
        self.features = nn.Linear(actor.WIDTH, config.width)
        self.embed_view = nn.Linear(3 * config.future_px**2, config.width)

    def forward(self, features: Tensor, primitives: Tensor, thumbnails: Tensor) -> Tensor:
        tokens = [self.embed_primitives(primitives), self.embed_view(thumbnails.flatten(1))]
        return torch.cat([torch.stack(tokens, 1), self.features(features)], 1)


class MiniNetwork(NanoNetwork):
    """The latent of a future view is its thumbnail, from which the decoder renders it."""

    patches_per_side = 1

    def __init__(self, config: NavwamConfig) -> None:
        super().__init__(config)
        self.senses, self.actor = PerceptionNetwork(), Actor()
        self.decoder = ViewHead(3 * config.future_px**2) if "views" in config.targets else None
        # The denoiser predicts each chunk's difference from its primitive's first step.
        steps = torch.tensor(create_first_steps(1, config.step_rad))
        steps[:, 2] /= config.step_rad
        self.first_steps: Tensor
        self.camera: Tensor
        chunks = functional.pad(steps, (0, 3 * config.horizon - 3))
        self.register_buffer("first_steps", chunks, persistent=False)
        self.register_buffer("camera", torch.tensor([[1, *config.camera[1:]]]), persistent=False)

    def set_robot(self, robot: Robot) -> None:
        """Use the camera of `robot` wherever no other is given."""
        self.camera = self.camera.new_tensor([describe_camera(robot, self.config.camera)])

    def _create_encoder(self) -> _TokenEmbedding:
        return _TokenEmbedding(self.config)

    def observe_views(
        self, views: Tensor, goals: GoalFeatures, odometry: Tensor, cameras: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the memory entries and the log depths of (B, 3, h, w) `views`."""
        features, geometry = self.senses.encode_view(views)
        match = self.senses.match_goal(features, goals)
        cameras = self.camera.expand(views.shape[0], -1) if cameras is None else cameras
        return memory.create_entries(geometry, match, odometry, cameras), geometry.log_depths

    def create_thumbnails(self, views: Tensor) -> Tensor:
        return functional.avg_pool2d(views, self.config.view_px // self.config.future_px)

    def build_primitive_context(
        self, features: Tensor, primitives: Tensor, thumbnails: Tensor, odometry: Tensor
    ) -> Context:
        """Return the denoiser's context, from the actor's `features` and selected `primitives`."""
        scale_m = self.config.state_scale_m
        state = functional.pad(odometry / odometry.new_tensor([scale_m, scale_m, torch.pi]), (1, 0))
        tokens = self.front_end(features, primitives, thumbnails)
        return self._attend_tokens(tokens, state)[0], self.first_steps[primitives]

    def advance_memory(
        self,
        views: Tensor,
        goals: GoalFeatures,
        odometry: Tensor,
        stored: Tensor,
        steps: Tensor,
        noise: Tensor,
    ) -> tuple[Tensor, Context, ActorOutput]:
        """Return the memory `stored` with `views` added, the context and the actor's output.

        `noise` is added to the logits of the primitives, of which the best is selected.
        """
        entries, _ = self.observe_views(views, goals, odometry)
        stored, keys = memory.write_memory(stored, entries, steps)
        output: ActorOutput = self.actor(keys)
        primitives, thumbnails = (output.logits + noise).argmax(1), self.create_thumbnails(views)
        context = self.build_primitive_context(output.features, primitives, thumbnails, odometry)
        return stored, context, output

    def build_context(self, known: Tensor, text: Tensor | None) -> tuple[Context, EncoderOutput]:
        """Return the context of an episode's first step, when the memory holds only the view."""
        goals, size = self.senses.encode_goal(known[:, canvas.GOAL]), len(known)
        stored = known.new_zeros(size, memory.SLOT_COUNT, *memory.ENTRY_SHAPE)
        steps, origins = known.new_zeros(size, dtype=torch.long), known.new_zeros(size, 3)
        _, context, output = self.advance_memory(
            known[:, canvas.VIEW], goals, origins, stored, steps, known.new_zeros(1)
        )
        return context, EncoderOutput(context[0], output.features, output.logits.log_softmax(1))

    def forward(self, context: Context, frames: Tensor, times: Tensor) -> Tensor:
        chunks = context[1] / times[:, canvas.ACTION, None].clamp(min=1e-3)
        offsets = canvas.tile_vector(chunks, frames.shape[2:])[:, None]
        padding = (0, 0, 0, 0, 0, 0, 0, canvas.GENERATED_FRAMES - 1)
        return super().forward(context, frames, times) - functional.pad(offsets, padding)

    def decode(self, pixels: Tensor, futures: Tensor, actions: Tensor) -> Tensor:
        views = pixels[:, 1].expand(len(futures), -1, -1, -1)
        log_depths = self.senses.encode_view(pixels[:, 1])[1].log_depths
        inputs = views, log_depths.expand(len(futures), -1, -1, -1), self.camera
        poses = integrate_poses(actions)[:, -2:]
        frames = [self.decode_view(*inputs, poses[:, i], futures[:, i]).pixels for i in range(2)]
        return torch.stack(frames, 1)

    def decode_view(
        self, views: Tensor, log_depths: Tensor, cameras: Tensor, poses: Tensor, latents: Tensor
    ) -> ViewPrediction:
        """Return the views from the planar `poses`, whose denoised thumbnails are `latents`."""
        assert self.decoder is not None
        half_view = cameras[:, 1:].expand(len(views), -1)
        log_depths = log_depths + cameras[:, 0, None, None, None].log()
        upsampled = functional.interpolate(latents, FUTURE_PX, mode="bilinear")
        return self.decoder(views, log_depths, poses, half_view, latents.flatten(1), upsampled)


def integrate_poses(actions: Tensor) -> Tensor:
    """Return the (B, H + 1, 3) planar poses along (B, H, 3) `actions`, from the origin."""
    yaws = functional.pad(actions[..., 2].cumsum(1), (1, 0))
    return torch.cat([integrate_positions(actions), yaws[..., None]], 2)
