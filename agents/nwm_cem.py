"""NWM with CEM: execute the plan whose predicted final view is closest to the goal image."""

import functools
from pathlib import Path
from typing import Any

import torch

from agents.core.protocol import AgentSpec, Observation
from agents.fingerprint import fingerprint_agent_source, fingerprint_weights, get_provenance_fields
from agents.nwm_mini import NwmMiniAgent
from agents.options import NwmOptions
from agents.planning import FULL_SIZE_DEFAULTS, PlanningAgent, ViewPredictor
from agents.workers.model import check_device
from policies.nwm import released
from policies.nwm.checkpoint import load_nwm_checkpoint, read_model_name
from policies.nwm.config import NWM_MINI_NAME
from policies.nwm.model import NwmWorldModel
from policies.weights import find_checkpoint, select_checkpoint
from scenes.cache import hash_values
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

# One sampler step predicts the mean, which needs no repeats.
_NANO_VALUES = {"cem_candidates": 32, "cem_repeats": 1, "cem_prior": "brisk", "cem_cost": "pixels"}
_RELEASED_PROVENANCE: dict[str, Any] = {
    "trained_on": "real robots' recordings (RECON, SACSoN, SCAND and TartanDrive)",
    "training_domains": ("recon", "sacson", "scand", "tartan_drive"),
}


def load_nwm_agent(options: NwmOptions, robot: Robot) -> PlanningAgent:
    """Return an instance of the planner class that `options.checkpoint` needs."""
    path = _find_checkpoint(options.checkpoint)
    is_mini = path.suffix.lower() == ".safetensors" and read_model_name(path) == NWM_MINI_NAME
    return (NwmMiniAgent if is_mini else NwmCemAgent)(path, options, robot)


class NwmCemAgent(PlanningAgent):
    def __init__(self, path: Path, options: NwmOptions, robot: Robot) -> None:
        if path.suffix.lower() == ".safetensors":
            network, training = load_nwm_checkpoint(path)
            provenance_fields = get_provenance_fields(training)
        else:
            network = released.load_released_checkpoint(path)
            provenance_fields = _RELEASED_PROVENANCE
        config, is_full_size = network.config, network.config.released
        spacing_m = options.waypoint_spacing or config.spacing_m
        steps = options.sampler_steps or config.sampler_steps
        default_device = "cuda" if is_full_size and torch.cuda.is_available() else "cpu"
        device = check_device(options.device or default_device)
        defaults = FULL_SIZE_DEFAULTS if is_full_size else _NANO_VALUES
        step_rad = robot.max_turn_rad_s * config.frame_s
        super().__init__(defaults | options.to_dict(), spacing_m, step_rad, device)

        # Nano was trained in metres, so another spacing changes only the length of its plans.
        unit_m = spacing_m if is_full_size else config.spacing_m
        vae = released.load_vae(path) if is_full_size else None
        self._model = NwmWorldModel(network, vae, unit_m, steps, device)
        settings, sampler = self._settings, f"{self._description}; {steps} DDPM step(s)"
        checkpoint_hash = fingerprint_weights(path)
        rollout_count = settings.candidates * settings.repeats * settings.iterations
        self.spec = AgentSpec(
            f"{config.name} + CEM",
            f"{checkpoint_hash}-{hash_values(fingerprint_agent_source(), sampler, spacing_m)}",
            history=config.context,
            history_interval_s=config.frame_s,
            horizon=settings.horizon,
            waypoint_interval_s=config.frame_s,
            waypoint_spacing_m=spacing_m if is_full_size else options.waypoint_spacing,
            checkpoint_hash=checkpoint_hash,
            preprocessing=f"bilinear resize to {config.view_px} px"
            + f", {released.VAE_REPOSITORY}" * is_full_size,
            sampler=sampler,
            parameters=sum(tensor.numel() for tensor in network.parameters()),
            flops=self._model.count_flops(rollout_count, settings.horizon),
            large=is_full_size,
            batched=False,  # one episode's candidates fill a batch
            **provenance_fields,
        )

    def _create_predictor(self, observation: Observation, seed: int) -> ViewPredictor:
        context = self._model.encode_context(observation.views, (seed, observation.step, 1))
        return functools.partial(self._model.predict_views, context)


def _find_checkpoint(checkpoint: str | None) -> Path:
    try:
        return find_checkpoint(select_checkpoint("nwm_cem", checkpoint))
    except UserError as error:
        raise UserError(
            f"There is no checkpoint at {checkpoint}. Give harness.train's output directory, "
            "or a released file, such as cdit_xl_100000.pth.tar from "
            "https://huggingface.co/facebook/nwm"
        ) from error
