from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from agents.policy_loader import load_checkpoint_agent
from harness.diagnostics.foresight import save_example_grid
from harness.diagnostics.view_prediction import predict_future_view
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from scenes.robot.images import resize_image
from scenes.simulators.factory import open_simulator
from tests.support.mini import write_mini_checkpoint


def test_mini_predicts_from_the_memory_of_its_rollout(house, tmp_path):
    agent, features = load_checkpoint_agent(str(write_mini_checkpoint(tmp_path))), []
    agent.network.actor.register_forward_hook(lambda *call: features.append(call[2].features))
    with torch.no_grad():  # at zero, the flow would ignore the motion
        layer = agent.network.decoder.flow.unembed_flows[0]
        layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    with open_simulator(house, "embedded") as sim:
        episode = replace(EpisodeSampler(sim.scene, "house").sample("ahead", 0, 0), time_limit_s=4)
        protocol = replace(PROTOCOLS["paper"], contact_fails=False)
        (rollout,) = run_episodes(sim, agent, [episode], protocol, 0)
        rollout_features = features[-len(rollout.decisions) :]
        views = predict_future_view(agent.network, rollout, 3)
        expected = [resize_image(view, 64) for view in sim.render(rollout.state.poses[3:8:4])]
    torch.testing.assert_close(features[-1], rollout_features[3], atol=1e-3, rtol=0)
    assert np.array_equal(views[:2], expected)
    assert not np.array_equal(views.predicted, views.mirrored)
    assert not np.array_equal(views.predicted, views.stationary)
    save_example_grid([views] * 20, tmp_path / "grid.png")
    assert Image.open(tmp_path / "grid.png").size == (80 + 8 * 130, 4 * 130)
