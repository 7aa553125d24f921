"""Compare route following with visualnav-transformer's own deployment/src/navigate.py.

NAVWAM_VISUALNAV_CHECKOUT names a checkout with diffusion_policy cloned inside it. The tests also
need torchvision, efficientnet_pytorch, einops and diffusers. Only ROS and logging are mocked.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image

from agents import upstream
from agents.core.protocol import AgentSpec, GoalEstimates, Observation, Route
from agents.core.route_follower import RouteFollower
from agents.core.subgoal_selection import create_selector
from agents.workers import visualnav
from agents.workers.visualnav import Nomad, VisualNav

CHECKOUT = os.environ.get("NAVWAM_VISUALNAV_CHECKOUT")
MOCKED_MODULES = ("rospy", "sensor_msgs", "sensor_msgs.msg", "std_msgs", "std_msgs.msg", "wandb")
MOCKED_MODULES += ("prettytable", "cv2", "vint_train.models.vint.vit")
SPACING_M = 0.12

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="NAVWAM_VISUALNAV_CHECKOUT is not set")


@pytest.fixture
def navigate(monkeypatch):
    """Upstream's navigate.py, imported from its own directory as its paths require."""
    for name in MOCKED_MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock(__spec__=ModuleSpec(name, None)))
    for name in ("train", "diffusion_policy", "deployment/src"):
        monkeypatch.syspath_prepend(Path(CHECKOUT, name))
    monkeypatch.chdir(Path(CHECKOUT, "deployment/src"))
    yield importlib.import_module("navigate")
    for name in [n for n in sys.modules if n.startswith(("vint_train", "diffusion_policy"))]:
        del sys.modules[name]
    del sys.modules["navigate"], sys.modules["utils"]


def generate_images(count, seed):
    thumbnails = np.random.default_rng(seed).integers(0, 256, (count, 3, 4, 3), np.uint8)
    return np.stack([np.asarray(Image.fromarray(image).resize((96, 72))) for image in thumbnails])


def run_upstream(navigate, name, model, route_images, histories, directory):
    """Return the candidates, distances, subgoal and arrival flag of each step of its main loop."""
    for index, image in enumerate(route_images):
        Image.fromarray(image).save(directory / f"{index}.png")
    steps = []

    def read_next_history():
        navigate.context_queue[:] = map(Image.fromarray, histories[len(steps)])

    def record_step():
        state = SimpleNamespace(**sys._getframe(1).f_locals)
        candidates = range(state.start, state.end + 1)
        if name == "nomad":
            distances, subgoal_index = state.dists, candidates[state.sg_idx]
        else:  # the chosen waypoint is a view into the subgoal's row
            rows = [np.shares_memory(state.chosen_waypoint, row) for row in state.waypoints]
            distances, subgoal_index = state.distances.ravel(), candidates[rows.index(True)]
        steps.append((candidates, distances, subgoal_index, state.reached_goal))

    navigate.rospy.is_shutdown = lambda: len(steps) == len(histories) or read_next_history()
    navigate.rospy.Rate = lambda _: SimpleNamespace(sleep=record_step)
    navigate.load_model, navigate.TOPOMAP_IMAGES_DIR = lambda *_: model, str(directory)
    flags = {"goal_node": -1, "radius": 4, "close_threshold": 3, "waypoint": 2, "num_samples": 1}
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(navigate.os.path, "exists", lambda _: True)  # the weights' path
        navigate.main(SimpleNamespace(model=name, dir=".", **flags))
    return steps


def create_worker(name, monkeypatch):
    """Return the worker with random weights, scaled so that its distances are spread around 4."""
    torch.manual_seed(0)
    monkeypatch.setattr(visualnav, "load_weights", lambda network, _: network.eval())
    config = upstream._read_config(Path(CHECKOUT), f"train/config/{name}.yaml")
    options = {"spacing_m": SPACING_M, "view_aspect": 4 / 3, "device": "cpu"}
    worker = (Nomad if name == "nomad" else VisualNav)(CHECKOUT, "", config, **options)
    network, history = worker._network, worker.spec.history
    images = generate_images(8 * (history + 1), 0).reshape(8, history + 1, 72, 96, 3)
    inputs = [worker.preprocess_views(x, config["image_size"]) for x in np.split(images, [-1], 1)]
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):  # its initial statistics erase the input
                layer.train().momentum = 1.0
        worker._predict_distances(*inputs)
        network.eval()
        distances = worker._predict_distances(*inputs)
        head = network.dist_pred_net.network if name == "nomad" else network.dist_predictor
        head[-1].weight /= distances.std()
        head[-1].bias.copy_((head[-1].bias - distances.mean()) / distances.std() + 4)
    return worker


@pytest.mark.parametrize("name", ["gnm", "vint", "nomad"])
def test_worker_gives_upstreams_distances_and_subgoals(navigate, name, tmp_path, monkeypatch):
    worker, route = create_worker(name, monkeypatch), Route(generate_images(20, 1), 0.5)
    history = worker.spec.history
    histories = generate_images(8 * history, 2).reshape(8, history, 72, 96, 3)
    expected_steps = run_upstream(
        navigate, name, worker._network, route.images, histories, tmp_path
    )
    estimates, estimate_goals = [], worker.estimate_goals
    worker.estimate_goals = lambda batch: estimates.append(estimate_goals(batch)) or estimates[-1]
    follower = RouteFollower(worker)
    follower.reset(0, 0)
    for step, (_, distances, subgoal_index, has_arrived) in enumerate(expected_steps):
        observation = Observation(histories[step], route.images[-1], np.zeros(3), step, route=route)
        decision = follower.act({0: observation})[0]
        assert estimates[-1][0].distances_m / SPACING_M == pytest.approx(distances, abs=1e-2)
        assert (decision.subgoal_index, decision.stop) == (subgoal_index, has_arrived)
    assert len({step[2] for step in expected_steps}) > 1


class RandomDistanceModel(torch.nn.Module):
    """Has the interfaces of ViNT and NoMaD. Integer distances produce ties and the threshold."""

    def forward(self, *arguments, **named):
        if "goal_img" in named:
            return torch.zeros(len(named["goal_img"]), 1)
        if "sample" in named:
            return named["sample"]
        count = len(named["obsgoal_cond"] if named else arguments[1])
        distances = torch.randint(2, 14, (count, 1)).float()
        return distances if named else (distances, torch.zeros(count, 5, 4))


@pytest.mark.parametrize("name", ["vint", "nomad"])
def test_selector_chooses_upstreams_nodes_on_the_same_distances(navigate, name, tmp_path):
    torch.manual_seed(0)
    route, histories = Route(generate_images(14, 1), 0.5), [generate_images(6, 2)] * 200
    steps = run_upstream(navigate, name, RandomDistanceModel(), route.images, histories, tmp_path)
    selector = create_selector(name, route, AgentSpec(name, "", waypoint_spacing_m=SPACING_M))
    for candidates, distances, subgoal_index, has_arrived in steps:
        assert selector.get_candidates() == candidates
        estimates = GoalEstimates(distances.astype(float) * SPACING_M)
        assert selector.select_subgoal(None, estimates) == subgoal_index
        assert selector.should_stop(False) == has_arrived
    assert {step[3] for step in steps} == {False, True}
