import contextlib
import os
import subprocess
import sys
import threading
import urllib.request
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

import scenes
from agents import plugins
from agents.core import serialization
from agents.core.client import RemoteAgent
from agents.core.messages import decode_observation
from agents.core.protocol import AgentError, AgentSpec
from agents.core.server import AgentServer, ServerLimits
from agents.registry import AgentConfig
from harness.rollout.loop import run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

VIEW = np.zeros((8, 8, 3), np.uint8)
QUERY = {"views": VIEW, "goal_image": VIEW}
FAULTY_AGENT = """
import os, time
print("imports may print")
class FaultyAgent:
    def reset(self, seed):
        self.seed = seed
    def act(self, observation):
        [lambda: 0, lambda: 1 / 0, lambda: time.sleep(600), lambda: os._exit(3), int][self.seed]()
        return [[float("nan") if self.seed == 4 else 0.1, 0, 0]]
"""


class CountingAgent:
    history = 2

    def reset(self, seed):
        self.count = seed

    def act(self, observation):
        self.count += 1
        return [[self.count, observation.step, len(observation.views)]]


@contextlib.contextmanager
def open_client(url, **options):
    with connect(url, max_size=None, **options) as connection:
        connection.recv(5)

        def send_query(message):
            connection.send(
                serialization.pack_message(message) if isinstance(message, dict) else message
            )
            reply = connection.recv(5)
            return reply if isinstance(reply, str) else serialization.unpack_message(reply)

        yield send_query


def test_array_encoding_matches_openpi():
    array = np.arange(6, dtype="<f4").reshape(2, 3).T
    expected = {
        "a": {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": "<f4", b"shape": [3, 2]},
        "b": {b"__npgeneric__": True, b"data": 5, b"dtype": "<i2"},
    }
    assert msgpack.unpackb(serialization.pack_message({"a": array, "b": np.int16(5)})) == expected
    decoded = serialization.unpack_message(msgpack.packb(expected))
    assert np.array_equal(decoded["a"], array) and type(decoded["b"]) is np.int16


@pytest.mark.parametrize("name", ["scout", "navwam"])
def test_served_agent_matches_local_agent(start_server, house, name):
    config = AgentConfig(name, Robot())
    local = config.create_agent()
    remote = AgentConfig(start_server(config.create_agent()), Robot()).create_agent()
    assert replace(remote.spec, batched=True) == local.spec
    with scenes.open_simulator(house, "embedded") as simulator:
        sampler = EpisodeSampler(simulator.scene, "house")
        for episode in (sampler.sample("turn", 0, index) for index in range(2)):
            (local_rollout,), (remote_rollout,) = (
                run_episodes(
                    simulator, agent, [episode], PROTOCOLS["paper"], 0, predicted_view_episodes=1
                )
                for agent in (local, remote)
            )
            assert np.array_equal(local_rollout.state.poses, remote_rollout.state.poses)
            assert np.array_equal(
                *(r.decisions[0].predicted_views for r in (local_rollout, remote_rollout))
            )
    remote.close()


def test_connections_have_separate_episode_state(start_server):
    url = start_server(plugins.adapt_agent(CountingAgent))
    with open_client(url) as first, open_client(url) as second:
        queries = [(first, {}), (first, {}), (second, {"seed": 10}), (first, {})]
        replies = [
            send_query({**QUERY, **extra})
            for send_query, extra in [*queries, (first, {"episode_id": 1})]
        ]
    rows = [reply["actions"][0].tolist() for reply in replies]
    assert rows == [[1, 0, 2], [2, 1, 2], [11, 0, 2], [3, 2, 2], [1, 0, 2]]
    assert list(replies[0]["server_timing"]) == ["queue_ms", "infer_ms"]
    assert "prev_total_ms" in replies[1]["server_timing"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"image": VIEW}, "views is missing"),
        ({**QUERY, "views": VIEW / 255}, "float64"),
        ({**QUERY, "goal_image": VIEW.transpose(2, 0, 1)}, "(height, width, 3)"),
        ({**QUERY, "odometry": [0, np.nan, 0]}, "three finite numbers"),
        (
            {"views": {b"__ndarray__": True, b"data": bytes(8), b"dtype": "O", b"shape": [1]}},
            "object",
        ),
        (b"\xc1", "not openpi's msgpack"),
        (msgpack.packb([1]), "not a msgpack map"),
        ("{}", "binary"),
    ],
)
def test_invalid_message_is_reported_and_closes_only_its_connection(start_server, message, reason):
    url = start_server(plugins.adapt_agent(CountingAgent))
    with open_client(url) as send_valid, open_client(url) as send_invalid:
        assert reason in send_invalid(message)
        with pytest.raises(ConnectionClosed, match="1011"):
            send_invalid(QUERY)
        assert send_valid(QUERY)["actions"].shape == (1, 3)


def test_server_enforces_limits(start_server):
    url = start_server(
        plugins.adapt_agent(CountingAgent),
        limits=ServerLimits(max_message_bytes=1000, max_connections=1),
    )
    with open_client(url) as send_query:
        with pytest.raises(UserError, match="connections are in use"):
            RemoteAgent(url, 5)
        with pytest.raises(ConnectionClosed, match="1009"):
            send_query({**QUERY, "views": np.zeros((32, 32, 3), np.uint8)})
    with connect(
        start_server(plugins.adapt_agent(CountingAgent), limits=ServerLimits(idle_timeout_s=0.1))
    ) as idle:
        idle.recv(5)
        with pytest.raises(ConnectionClosed, match="idle"):
            idle.recv(30)


def test_api_key_is_required_except_for_health_check(start_server, monkeypatch):
    url = start_server(plugins.adapt_agent(CountingAgent), key="right")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http{url[2:]}/healthz") as health:
        assert health.read() == b"OK\n"
    for keys in ("", f"{url}=wrong"):
        monkeypatch.setenv("NAVWAM_API_KEYS", keys)
        with pytest.raises(UserError, match=rf"Add {url}=KEY to \$NAVWAM_API_KEYS"):
            RemoteAgent(url, 5)
    monkeypatch.setenv("NAVWAM_API_KEYS", f"{url}=right")
    assert RemoteAgent(url, 5).spec.history == 2


def test_server_rejects_web_origins_and_privileged_agents(start_server):
    with (
        pytest.raises(InvalidStatus, match="403"),
        open_client(start_server(plugins.adapt_agent(CountingAgent)), origin="null"),
    ):
        pass
    with pytest.raises(UserError, match="needs the map"):
        AgentServer(AgentConfig("oracle", Robot()).create_agent(), port=0)


def test_client_queries_third_party_server_with_timeout(make_observation):
    def handle_connection(connection):
        connection.send(msgpack.packb({}))
        with contextlib.suppress(ConnectionClosed):
            for data in connection:
                seed = serialization.unpack_message(data)["seed"]
                if seed == 0:
                    connection.send(
                        serialization.pack_message({"actions": np.ones((2, 3), np.float32)})
                    )
                elif seed == 1:
                    connection.send("Traceback:\n  File x\nKeyError: 'prompt'\n")

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        agent = RemoteAgent(url, 1)
        # It might be another model next time, so its results must not be reused.
        assert agent.spec.fingerprint != RemoteAgent(url, 1).spec.fingerprint
        for seed, reason in ((1, "KeyError: 'prompt'"), (2, "no answer within 1 s")):
            agent.reset(0, seed)
            with pytest.raises(AgentError, match=reason):
                agent.act({0: make_observation()})
        agent.reset(0, 0)
        assert agent.act({0: make_observation()})[0].waypoints.shape == (2, 3)
        agent.close()


def test_serve_recovers_from_agent_exception_timeout_and_exit(tmp_path, make_observation):
    (tmp_path / "faulty.py").write_text(FAULTY_AGENT)
    flags = ["--agent", f"{tmp_path}/faulty.py:FaultyAgent", "--port", "0", "--deadline", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "harness.serve", *flags],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "NAVWAM_API_KEY": ""},
    ) as server:
        try:
            agent = RemoteAgent(server.stdout.readline().split()[-1], 60)
            reasons = ["ZeroDivisionError", "no answer within 1 s", "exit code 3", "NaN"]
            for seed, reason in enumerate(reasons, 1):
                agent.reset(0, seed)
                with pytest.raises(AgentError, match=reason):
                    agent.act({0: make_observation()})
                agent.reset(0, 0)
                assert agent.act({0: make_observation()})[0].waypoints[0, 0] == 0.1
        finally:
            server.terminate()
    assert server.returncode == 0
    agent.close()


def test_missing_odometry_is_rejected_after_first_step():
    spec = AgentSpec("scout", "", needs_odometry=True)
    assert not decode_observation(QUERY, spec).odometry.any()
    with pytest.raises(ValueError, match="needs odometry"):
        decode_observation(QUERY, spec, step=1)
