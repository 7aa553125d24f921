from dataclasses import replace

import numpy as np
import pytest
import torch

from agents.core.protocol import Observation
from agents.navwam import NavwamAgent
from agents.options import NavwamOptions
from policies.navwam import cosmos_inference
from policies.navwam.config import MODELS
from policies.navwam.policy import NavwamPolicy
from policies.registry import make_network
from scenes.common.errors import UserError

pytest.importorskip("diffusers")
TINY = MODELS["navwam-tiny"]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 2, 32, 32, 3), np.uint8)


def create_network(**changes):
    torch.manual_seed(0)
    return make_network(replace(TINY, **changes)).eval()


def assert_matches_training_network(network, text):
    inputs = IMAGES, np.random.default_rng(1).normal(size=(3, 3)), [(0,), (1,), (2,)], text
    reference = NavwamPolicy(network, 2)
    policy = NavwamPolicy(network.create_inference_network(), 2)
    prefixes = [policy.encode_prefix(pair) for pair in IMAGES]
    expected = reference.predict(*inputs)
    for _ in range(2):  # a query leaves its prefixes unchanged
        torch.testing.assert_close(policy.predict(*inputs, prefixes=prefixes), expected)
    pixels = torch.tensor(IMAGES).movedim(-1, -3) / 127.5 - 1
    with torch.inference_mode():
        latents = network.create_inference_network().encode_after_prefixes(pixels, prefixes)
    torch.testing.assert_close(latents, network.encode(pixels))
    assert policy.count_flops() < reference.count_flops()


@pytest.mark.parametrize("goal", ["image", "text"])
def test_outputs_match_the_training_network(goal):
    network = create_network(goal=goal)
    text = torch.randn(3, TINY.text_tokens, TINY.text_width) if goal == "text" else None
    assert_matches_training_network(network, text=text)


def test_block_compiles_once_with_no_graph_break(monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        cosmos_inference.torch,
        "compile",
        lambda function, **options: compile_function(function, backend=record_graph, **options),
    )
    network = create_network()
    inputs = IMAGES, np.zeros((3, 3)), [(0,), (1,), (2,)]
    actual = NavwamPolicy(network.create_inference_network("compile")).predict(*inputs)
    torch.testing.assert_close(actual, NavwamPolicy(network).predict(*inputs))
    assert len(graphs) == 1


def test_agent_encodes_each_goal_once():
    network, frame_counts = create_network(), []
    agent = NavwamAgent(NavwamOptions(sampler_steps=1), network)
    network.vae.encoder.register_forward_pre_hook(lambda _, x: frame_counts.append(x[0].shape[2]))

    def query_value(goal, step):
        return agent.act({0: Observation(IMAGES[step, 1:], goal, np.zeros(3), step)})[0].value

    for goal in IMAGES[:2, 0]:
        agent.reset(0, 0)
        frame_counts.clear()
        values = [query_value(goal, step) for step in range(3)]
        assert frame_counts == [1, 4, 4] + [4] * 3
        inputs = np.array([[goal, IMAGES[2, 1]]]), np.zeros((1, 3)), [(0, 2)]
        expected = NavwamPolicy(network, 1).predict(*inputs, with_views=False).value.item()
        assert values[-1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "acceleration", "message"),
    [
        ("navwam-tiny", "fast", "Use one of: none, cuda-graphs, compile"),
        ("navwam-tiny", "cuda-graphs", "needs a GPU"),
        ("navwam-nano", "compile", "applies to Cosmos models"),
    ],
)
def test_unusable_acceleration_is_rejected(model, acceleration, message):
    with pytest.raises(UserError, match=message):
        make_network(MODELS[model]).create_inference_network(acceleration)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("acceleration", ["cuda-graphs", "compile"])
def test_cuda_graphs_match_the_training_network(acceleration):
    network = create_network().cuda()
    policy = NavwamPolicy(network.create_inference_network(acceleration))
    for pair in IMAGES:  # the later pairs replay the graphs with new inputs
        inputs = pair[None], np.zeros((1, 3)), [(int(pair[0, 0, 0, 0]),)]
        actual = policy.predict(*inputs, prefixes=[policy.encode_prefix(pair)])
        expected = NavwamPolicy(network).predict(*inputs)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
