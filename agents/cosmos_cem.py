"""The paper's same-backbone baseline: CEM over a world model without goal conditioning."""

import numpy as np

from agents.core.protocol import AgentSpec, Observation
from agents.fingerprint import fingerprint_agent_source, get_provenance_fields
from agents.options import PlannerOptions
from agents.planning import FULL_SIZE_DEFAULTS, PlanningAgent, ViewPredictor
from policies.navwam.world_model import NavwamWorldModel
from policies.weights import find_checkpoint
from scenes.cache import hash_file, hash_values
from scenes.common.errors import require

# The pixel cost needs no download, and arcs can turn to face a goal behind the robot.
_SMALL_DEFAULTS = {"cem_prior": "arcs", "cem_cost": "pixels"}


class CosmosCemAgent(PlanningAgent):
    def __init__(self, options: PlannerOptions) -> None:
        require(
            options.checkpoint,
            "cosmos_cem has no shipped weights. Train its world model with python -m harness.train "
            "--model world-nano (or world-2b), and give its directory as --checkpoint.",
        )
        path = find_checkpoint(str(options.checkpoint))
        self._model = NavwamWorldModel(path, options.sampler_steps, options.device)
        config, device = self._model.config, str(self._model.network.device)
        is_full_size = config.name.endswith("2b")
        defaults = FULL_SIZE_DEFAULTS if is_full_size else _SMALL_DEFAULTS
        super().__init__(defaults | options.to_dict(), config.step_m, config.step_rad, device)
        steps, checkpoint_hash = options.sampler_steps or config.sampler_steps, hash_file(path)
        sampler = f"{self._description}; {steps} denoising step(s)"
        self.spec = AgentSpec(
            f"{config.name} + CEM",
            f"{checkpoint_hash}-{hash_values(fingerprint_agent_source(), sampler)}",
            history=self._model.history,
            history_interval_s=config.step_s,
            horizon=self._settings.horizon,
            waypoint_interval_s=config.step_s,
            checkpoint_hash=checkpoint_hash,
            preprocessing=f"bilinear resize to {config.view_px} pixels",
            sampler=sampler,
            parameters=sum(tensor.numel() for tensor in self._model.network.parameters()),
            large=is_full_size,
            batched=False,  # one episode's candidates fill a batch
            **get_provenance_fields(self._model.training),
        )

    def _create_predictor(self, observation: Observation, seed: int) -> ViewPredictor:
        return lambda plans, seeds: self._model.predict_views(
            observation.views, plans, np.unique(seeds).tolist()
        )
