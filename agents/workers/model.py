"""The base class of upstream model adapters: images in, a path in waypoint units out."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Optional, Tuple

import numpy as np
import torch
from PIL import Image

from agents.core.protocol import AgentError, AgentSpec, Decision, Observation
from agents.workers.waypoints import to_increments
from scenes.common.errors import UserError

_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # type: ignore[arg-type]
_TRAINING_ASPECT = 4 / 3
_STOP_DISTANCE_FRAMES = 3  # visualnav-transformer's close_threshold
GNM_DOMAINS = ("go_stanford", "recon", "sacson", "scand", "tartan_drive")
# (B, H, 2 or 4) paths for `to_increments`, and the distance to each goal in frames.
Prediction = Tuple[torch.Tensor, Optional[torch.Tensor]]


def check_device(device: str) -> str:
    """Return `device`, or raise UserError if torch cannot allocate on it."""
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"--device {device} cannot be used ({reason}). Try cpu.") from error
    return device


class UpstreamModel(abc.ABC):
    spec: AgentSpec

    def __init__(self, spacing_m: float, view_aspect: float, device: str | None) -> None:
        self._spacing_m, self._seeds = spacing_m, {}  # type: ignore[var-annotated]
        # The fractions of width and height that span a 4:3 field of view, at any pixel aspect.
        ratio = view_aspect / _TRAINING_ASPECT
        ratio = 1.0 if abs(ratio - 1) < 0.02 else ratio
        self._crop_fractions = min(1 / ratio, 1), min(ratio, 1)
        default_device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(check_device(device or default_device))

    @abc.abstractmethod
    def predict(self, batch: list[Observation], rngs: list[np.random.Generator]) -> Prediction: ...

    def set_spec(self, spec: AgentSpec, *networks: torch.nn.Module) -> None:
        """Store `spec`, with the parameter count of `networks` and the FLOPs of one query."""
        self.spec = spec
        views = np.zeros((spec.history, 224, 224, 3), np.uint8)
        query = [Observation(views, views[0], np.zeros(3), 0)], [np.random.default_rng(0)]
        count = sum(tensor.numel() for network in networks for tensor in network.parameters())
        flops = _count_flops(lambda: self.predict(*query))
        self.spec = replace(spec, waypoint_spacing_m=self._spacing_m, parameters=count, flops=flops)

    def reset(self, slot: int, seed: int) -> None:
        self._seeds[slot] = seed

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        rngs = [np.random.default_rng([self._seeds[slot], batch[slot].step]) for slot in batch]
        with torch.no_grad():
            paths, distances = self.predict(list(batch.values()), rngs)
        distances = torch.full((len(batch),), math.inf) if distances is None else distances
        stops = (distances.flatten() < _STOP_DISTANCE_FRAMES).tolist()
        return {
            slot: Decision(to_increments(path, self._spacing_m), stop)
            for slot, path, stop in zip(batch, paths.float().cpu().numpy(), stops)
        }

    def crop_view(self, view: np.ndarray | None) -> Image.Image:
        if view is None:
            raise AgentError(f"{self.spec.name} needs a goal image")
        height, width = view.shape[:2]
        left = round(width * (1 - self._crop_fractions[0]) / 2)
        top = round(height * (1 - self._crop_fractions[1]) / 2)
        return Image.fromarray(view[top : height - top, left : width - left])

    def preprocess_views(self, stacks: Sequence[Any], size: Sequence[int]) -> torch.Tensor:
        """Return a (B, 3N, height, width) ImageNet-normalised tensor for B `stacks` of N views."""
        bicubic = 3  # Pillow's default, which upstream relies on
        resized = [
            [np.asarray(self.crop_view(view).resize((size[0], size[1]), bicubic)) for view in stack]
            for stack in stacks
        ]
        array = (np.array(resized, np.float32) / 255 - _MEAN) / _STD
        return torch.from_numpy(array).permute(0, 1, 4, 2, 3).flatten(1, 2).to(self.device)


def _count_flops(function: Any) -> float | None:
    """Return the FLOPs of one call. Gradients stay on: attention's fast path is uncounted."""
    try:
        from torch.utils.flop_counter import FlopCounterMode
    except ImportError:  # before torch 2.1
        function()
        return None

    def count_attention_flops(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    operator = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
    mapping = {} if operator is None else {operator: count_attention_flops}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        function()
    return float(counter.get_total_flops())
