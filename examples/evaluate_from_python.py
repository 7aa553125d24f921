"""Evaluate a model of your own beside two built-in agents: python evaluate_from_python.py"""

import torch

import agents
import harness


class Policy(torch.nn.Module):
    """An untrained network that steers by the difference between the view and the goal image."""

    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(3, 1)

    @torch.no_grad()
    def act(self, observation: agents.Observation) -> list[list[float]]:
        assert observation.goal_image is not None
        difference = (observation.views[-1] / 255 - observation.goal_image / 255).mean((0, 1))
        turn_rad = 0.3 * self.head(torch.tensor(difference).float()).tanh().item()
        return [[0.25, 0.125 * turn_rad, turn_rad]]  # forward m, left m, yaw rad


table = harness.evaluate(
    {"mine": Policy(), "navwam": agents.load_agent("navwam"), "forward": "forward"},
    scenes="houses",
    split="dev",
    houses=1,
    tiers=["ahead"],
    episodes=4,
)
print(table.groupby("agent")[["success", "spl"]].mean())
print(f"Report: {table.attrs['run_directory']}/report.html")
