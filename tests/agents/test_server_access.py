"""API keys, listening addresses and robot profiles. Every socket here is on 127.0.0.1."""

import socket
import threading
from dataclasses import asdict, replace

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from agents import plugins
from agents.core import serialization
from agents.core.client import RemoteAgent
from agents.core.protocol import AgentError
from agents.core.server import AgentServer
from agents.registry import AgentConfig
from harness import serve as serve_command
from scenes.common.errors import UserError
from scenes.robot.profiles import PROFILES, Robot


class ForwardAgent:
    def act(self, observation):
        return [[0.1, 0, 0]]


class BindAttempted(Exception):
    pass


@pytest.fixture
def mock_server():
    """A third-party server's URL, the Authorization headers that it received, and its metadata."""
    headers, metadata = [], {}

    def handle_connection(connection):
        headers.append(connection.request.headers.get("Authorization"))
        connection.send(serialization.pack_message(metadata))

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", headers, metadata


@pytest.fixture
def no_bind(monkeypatch):
    """Raises BindAttempted in place of opening a listening socket."""

    def create_server(address, **options):
        raise BindAttempted(address[0])

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.delenv("NAVWAM_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("keys", "expected_header"),
    [
        ("", None),
        ("ws://127.0.0.1:1=other-port ws://localhost:{port}=other-host", None),
        ("wss://127.0.0.1:{port}=tls-only", None),
        ("ws://127.0.0.1:1=other\n WS://127.0.0.1:{port}/=c2VjcmV0==", "Api-Key c2VjcmV0=="),
    ],
)
def test_key_is_sent_only_to_its_origin(mock_server, monkeypatch, keys, expected_header):
    url, headers, _ = mock_server
    monkeypatch.setenv("NAVWAM_API_KEY", "key-of-a-local-server")
    monkeypatch.setenv("NAVWAM_API_KEYS", keys.format(port=url.rpartition(":")[2]))
    RemoteAgent(url, 5)
    assert headers == [expected_header]


@pytest.mark.parametrize(
    "keys", ["secret", "secret==", "host:1=secret", "{url}=", "{url}=a {url}=secret"]
)
def test_malformed_keys_are_rejected_without_printing_them(mock_server, monkeypatch, keys):
    url, headers, _ = mock_server
    monkeypatch.setenv("NAVWAM_API_KEYS", keys.format(url=url))
    with pytest.raises(UserError, match=r"Entry \d of \$NAVWAM_API_KEYS") as raised:
        RemoteAgent(url, 5)
    assert "secret" not in str(raised.value) and not headers


@pytest.mark.usefixtures("no_bind")
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu-box.invalid"])
def test_a_non_loopback_host_requires_a_key_or_an_explicit_flag(host):
    agent = plugins.adapt_agent(ForwardAgent)
    with pytest.raises(UserError, match="--allow-unauthenticated"):
        AgentServer(agent, host, 0)
    with pytest.raises(UserError, match="--allow-unauthenticated"):
        serve_command.main(serve_command.Flags(agent=("forward",), host=host, port=0))
    for options in ({"key": "secret"}, {"allow_unauthenticated": True}):
        with pytest.raises(BindAttempted):
            AgentServer(agent, host, 0, **options)


@pytest.mark.usefixtures("no_bind")
def test_serve_forwards_allow_unauthenticated():
    flags = serve_command.Flags(agent=("forward",), host="0.0.0.0", allow_unauthenticated=True)
    with pytest.raises(BindAttempted):
        serve_command.main(flags)


def test_a_keyless_local_server_accepts_only_a_loopback_origin(start_server):
    port = int(start_server(plugins.adapt_agent(ForwardAgent)).rpartition(":")[2])

    def read_metadata(host):
        with (
            socket.create_connection(("127.0.0.1", port)) as sock,
            connect(f"ws://{host}:{port}", sock=sock, origin=f"http://{host}:{port}") as connection,
        ):
            return serialization.unpack_message(connection.recv(5))

    assert read_metadata("localhost")["protocol"] == serialization.PROTOCOL
    with pytest.raises(InvalidStatus, match="403"):
        read_metadata("page.invalid")


def test_client_rejects_server_with_different_robot(start_server):
    url = start_server(plugins.adapt_agent(ForwardAgent), robot=asdict(Robot()))
    with pytest.raises(UserError, match=r"hfov_deg is 80\.0 there and 90 here.*--robot"):
        AgentConfig(url, PROFILES["habitat"]).create_agent()
    assert (
        AgentConfig(url, replace(Robot(), name="renamed")).create_agent().spec.name
        == "ForwardAgent"
    )


def test_the_robot_is_compared_again_at_every_episode(mock_server):
    url, _, metadata = mock_server
    metadata["robot"] = {"radius_m": 0.27, "arms": 2}
    agent = AgentConfig(url, Robot()).create_agent()
    metadata["robot"] = {"radius_m": 0.1}
    with pytest.raises(AgentError, match=r"radius_m is 0\.1 there"):
        agent.reset(0, 0)
