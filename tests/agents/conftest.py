import contextlib
import threading

import numpy as np
import pytest

from agents.core.protocol import Observation
from agents.core.server import AgentServer


@pytest.fixture
def make_observation():
    """A factory for observations of seeded noise."""

    def build_observation(step=0, history=1, seed=0, size_px=32):
        images = np.random.default_rng(seed).integers(
            0, 256, (history + 1, size_px, size_px, 3), np.uint8
        )
        return Observation(images[1:], images[0], np.zeros(3), step)

    return build_observation


@pytest.fixture
def start_server():
    """A function that serves an agent on a free loopback port and returns its URL."""
    with contextlib.ExitStack() as stack:

        def serve_agent(agent, **options):
            server = AgentServer(agent, port=0, **options)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
            return server.url

        yield serve_agent
