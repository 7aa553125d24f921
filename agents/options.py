"""Each agent's options, from which the flags, their range checks and AgentConfig are derived.

None selects the agent's default. The classes are separate from the agents, which import torch.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

CemCandidates = Annotated[int, Field(ge=2, le=100_000)]


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    deadline: Annotated[float, Field(ge=0.01, le=86_400)] | None = field(
        default=None, doc="Seconds that one query may take. By default 120, and 7200 for a planner."
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class ModelAgentOptions(AgentOptions):
    checkpoint: str | None = field(
        default=None, doc="The weights. By default the shipped ones, where there are any."
    )
    device: str | None = field(default=None, kw_only=True, doc="cpu, cuda or cuda:N.")


@dataclass(frozen=True)
class SamplerOptions(ModelAgentOptions):
    sampler_steps: Annotated[int, Field(ge=1, le=1000)] | None = field(
        default=None, doc="Denoising steps. By default the model's own."
    )


@dataclass(frozen=True)
class NavwamOptions(SamplerOptions):
    best_of: Annotated[int, Field(ge=1, le=256)] | None = field(
        default=None, doc="Sample this many chunks, and execute the one with the highest value."
    )
    acceleration: str | None = field(
        default=None,
        doc="For a Cosmos model on a GPU: cuda-graphs, or compile for fused kernels too. "
        "By default none.",
    )


@dataclass(frozen=True)
class PlannerOptions(SamplerOptions):
    cem_candidates: CemCandidates | None = field(
        default=None, doc="Plans that the planner rolls out in each iteration."
    )
    cem_elites: Annotated[int, Field(ge=1, le=100_000)] | None = field(
        default=None, doc="The best plans, to which it fits the next iteration."
    )
    cem_iterations: Annotated[int, Field(ge=1, le=1000)] | None = None
    cem_repeats: Annotated[int, Field(ge=1, le=100)] | None = field(
        default=None, doc="Rollouts of each plan, to average its cost."
    )
    cem_horizon: Annotated[int, Field(ge=1, le=64)] | None = field(
        default=None, doc="Steps in a plan."
    )
    cem_prior: str | None = field(
        default=None,
        doc="The plans to try: arcs, brisk, lines, or NWM's own for recon, sacson, scand or "
        "tartan_drive.",
    )
    cem_cost: str | None = field(
        default=None,
        doc="How a predicted view is compared with the goal: pixels or lpips, and for nwm-mini "
        "also features or features-contact.",
    )


@dataclass(frozen=True)
class WaypointUnitOptions(ModelAgentOptions):
    waypoint_spacing: Annotated[float, Field(ge=0.01, le=5)] | None = field(
        default=None, doc="Metres in one unit, for models that work in waypoint units."
    )


@dataclass(frozen=True)
class NwmOptions(WaypointUnitOptions, PlannerOptions):
    pass


@dataclass(frozen=True)
class UpstreamOptions(WaypointUnitOptions):
    checkout: str | None = field(
        default=None, doc="Your clone of the code of a model that runs in a worker."
    )
    agent_python: str | None = field(
        default=None, doc="The interpreter, or the environment directory, in which that code runs."
    )
