"""Inference: sample the canvas in its three modes and read the result."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from policies.flops import count_flops
from policies.navwam import canvas, diffusion
from policies.navwam.canvas import POLICY, VALUE_MODE, WORLD_MODEL, Canvas, CanvasValues
from policies.navwam.config import NavwamConfig
from policies.navwam.network import Context, EncoderPrefix, Latents, Network, select_context_rows
from scenes.common.errors import UserError, require
from scenes.robot.images import resize_image

Seeds = Sequence[Sequence[int]]

_STOP_DISTANCE_M = 0.7


def estimate_distance_m(actions: Tensor, value: Tensor, config: NavwamConfig) -> Tensor:
    """Return the distance to the goal. `value` holds at the end of the chunk `actions`."""
    return (1 - value) * config.d_max_m + actions[..., :2].square().sum(-1).sqrt().sum(-1)


def has_arrived(actions: Tensor, value: Tensor, config: NavwamConfig) -> Tensor:
    return estimate_distance_m(actions, value, config) < _STOP_DISTANCE_M


def move_to_device(network: Network, device: str | None) -> Network:
    """Return `network` on `device` in eval mode. Cosmos defaults to a GPU, in bfloat16."""
    is_large = not network.config.is_small
    device = device or ("cuda" if is_large and torch.cuda.is_available() else "cpu")
    if is_large and device.startswith("cuda"):
        for module in network.children():
            module.bfloat16()
    try:
        return network.to(device).eval()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{network.config.name} cannot run on '{device}' ({str(error).splitlines()[0]}). "
            "Give --device cpu, cuda or cuda:N."
        ) from error


class NavwamPolicy:
    def __init__(
        self, network: Network, sampler_steps: int | None = None, best_of: int = 1
    ) -> None:
        config = self.config = network.config
        require(
            best_of == 1 or "value" in config.targets,
            f"{config.name} predicts no value, so it cannot choose among chunks. Drop --best-of.",
        )
        self._network, self._canvas = network, Canvas(config, network.frame_shape)
        self._canvas.move_constants(network.device)
        self._best_of, self.sampler_steps = best_of, sampler_steps or config.sampler_steps
        require(
            best_of == 1 or self.sampler_steps > 1 or config.noise != "nano",
            f"With one sampler step {config.name} returns the same chunk for any noise, so "
            f"--best-of {best_of} would change nothing. Add --sampler-steps 4, or drop --best-of.",
        )
        self._sigmas = diffusion.compute_sigma_schedule(
            config.sigma_max, config.sigma_min, self.sampler_steps
        )

    def preprocess_image(self, image: np.ndarray) -> np.ndarray:
        return resize_image(image, self.config.view_px)

    @torch.inference_mode()
    def encode_prefix(self, images: np.ndarray) -> EncoderPrefix | None:
        """Return what `predict` can reuse in the episode of (2, h, w, 3) `images`, if anything."""
        constant = images[None, : int(self.config.goal == "image")]
        pixels = canvas.to_pixels(torch.tensor(constant, device=self._network.device))
        return self._network.encode_prefix(pixels)

    @torch.inference_mode()
    def predict(
        self,
        images: np.ndarray,
        states: np.ndarray,
        seeds: Seeds,
        text: Tensor | None = None,
        actions: np.ndarray | None = None,
        with_views: bool = True,
        memories: np.ndarray | None = None,
        prefixes: Sequence[EncoderPrefix] = (),
    ) -> CanvasValues:
        """Return one prediction per seed, on the CPU. Views are empty unless `with_views`.

        `images` is (B, 2, h, w, 3) from `preprocess_image`: the goal or previous view, then the
        view. B may be 1 for all `seeds`. With (B, H, 3) `actions` it runs in world-model mode.
        `prefixes` has each row's `encode_prefix`, or is empty.
        """
        device, parts = self._network.device, []
        for start in range(0, len(seeds), self._network.max_batch_size):
            rows = slice(start, start + self._network.max_batch_size)
            if start == 0 or len(images) > 1:
                text_rows = None if text is None else text[rows].to(device)
                pixels = canvas.to_pixels(torch.tensor(images[rows], device=device))
                known = self._canvas.write_known_frames(
                    torch.tensor(states[rows], dtype=torch.float32, device=device),
                    self._encode_pixels(pixels, prefixes[rows]),
                    None if memories is None else torch.tensor(memories[rows], device=device),
                )
                context, _ = self._network.build_context(known, text_rows)
            indices = torch.arange(len(seeds[rows]), device=device) % len(pixels)
            row_context = select_context_rows(context, indices)
            chunks = None if actions is None else actions[rows]
            parts.append(self.sample(row_context, pixels, seeds[rows], chunks, with_views))
        return CanvasValues(*(torch.cat(field).cpu() for field in zip(*parts)))

    def sample(
        self,
        context: Context,
        pixels: Tensor,
        seeds: Seeds,
        actions: np.ndarray | None,
        with_views: bool,
    ) -> CanvasValues:
        """Return `predict`'s result on the network's device, for one `context` row per seed."""
        frames = pixels.new_zeros(len(seeds), *self._canvas.generated_shape)
        if actions is None:
            frames = self._sample_actions(context, frames, seeds)
        else:
            chunks = torch.tensor(actions, dtype=torch.float32, device=pixels.device)
            frames[:, canvas.ACTION] = self._canvas.write_actions(chunks)
            frames = self._sample_frames(context, frames, WORLD_MODEL, seeds)
        values = self._canvas.read_generated_frames(frames)
        if with_views and "views" in self.config.targets:
            return values._replace(views=self._network.decode(pixels, values.views, values.actions))
        return values._replace(views=values.views[:, :0])

    @torch.no_grad()
    def count_flops(self) -> int:
        """Return the FLOPs of a chunk at batch size 1, without the prefix, views or T5."""
        config, device = self.config, self._network.device
        pixels = torch.zeros(1, 2, 3, config.view_px, config.view_px, device=device)
        frames = pixels.new_zeros(1, *self._canvas.generated_shape)
        text_shape = (1, config.text_tokens, config.text_width)
        text = pixels.new_ones(text_shape) if config.reads_text else None
        prefix = self._network.encode_prefix(pixels[:, : int(config.goal == "image")])
        context: list[Tensor] = []

        def build_context() -> None:
            latents = self._encode_pixels(pixels, [prefix] if prefix else [])
            known = self._canvas.write_known_frames(pixels.new_zeros(1, 3), latents)
            context.extend(self._network.build_context(known, text)[0])

        context_flops = count_flops(build_context)
        times = pixels.new_ones(frames.shape[:2])
        step_flops = count_flops(lambda: self._network(tuple(context), frames, times))
        run_count = 1 if self._best_of == 1 else 3 * self._best_of
        return context_flops + step_flops * self.sampler_steps * run_count

    def _encode_pixels(self, pixels: Tensor, prefixes: Sequence[EncoderPrefix]) -> Latents:
        if prefixes:
            return self._network.encode_after_prefixes(pixels, prefixes)
        return self._network.encode(pixels)

    def _sample_actions(self, context: Context, blank: Tensor, seeds: Seeds) -> Tensor:
        """Return policy-mode frames; with best-of-N, the candidate of highest predicted value."""
        if self._best_of == 1:
            return self._sample_frames(context, blank, POLICY, seeds)
        best, best_values = blank.clone(), [-np.inf] * len(seeds)
        candidate_indices = torch.arange(len(seeds) * self._best_of)
        for candidates in candidate_indices.split(self._network.max_batch_size):
            examples = candidates // self._best_of
            row_context, frames = select_context_rows(context, examples), blank[examples]
            for mode in (POLICY, WORLD_MODEL, VALUE_MODE):
                indices = [divmod(index, self._best_of) for index in candidates.tolist()]
                mode_seeds = [(*seeds[example], sample, mode) for example, sample in indices]
                frames = self._sample_frames(row_context, frames, mode, mode_seeds)
            # Unclamped, so that values past 1 near the goal still rank. NaN is never selected.
            values = frames[:, canvas.VALUE].flatten(1).mean(1).tolist()
            for example, value, candidate in zip(examples.tolist(), values, frames):
                if value > best_values[example]:
                    best[example], best_values[example] = candidate, value
        best[torch.tensor(best_values).isinf()] = torch.nan
        return best

    def _sample_frames(self, context: Context, frames: Tensor, mode: int, seeds: Seeds) -> Tensor:
        # Sampled with NumPy, so that every runtime gets the same noise.
        shape = self._canvas.generated_shape
        samples = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds]
        noise = torch.from_numpy(np.stack(samples)).to(frames.device, non_blocking=True)
        mask = self._canvas.conditioning_masks[mode]
        return diffusion.sample_frames(self._network, context, frames, mask, noise, self._sigmas)
