"""Attribution of an agent's errors to the machine, for local and remote agents."""

import contextlib
import errno
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.sync.server import serve

import scenes
from agents.core import serialization
from agents.core.protocol import AgentError, Observation
from agents.registry import AgentConfig
from harness.jobs.errors import raise_if_machine_error
from harness.rollout import loop
from harness.rollout.guarded_agent import GuardedAgent, close_cached_agents
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

VIEWS = np.zeros((1, 8, 8, 3), np.uint8)
BATCH = {0: Observation(VIEWS, VIEWS[0], np.zeros(3), 0)}


@pytest.fixture
def start_server():
    """A function that starts a loopback server with a fixed `reply`, and returns its config."""
    with contextlib.ExitStack() as stack:

        def start_agent_server(reply):
            def handle_connection(connection):
                with contextlib.suppress(Exception):  # the client aborts its connections
                    connection.send(serialization.pack_message({}))
                    for _ in connection:
                        connection.send(reply)

            server = stack.enter_context(serve(handle_connection, "127.0.0.1", 0))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(close_cached_agents)
            return AgentConfig(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", Robot())

        yield start_agent_server


@pytest.mark.parametrize(
    "message",
    [
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        "_ArrayMemoryError: Unable to allocate 8.00 GiB for an array",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "OSError: [Errno 5] Input/output error",
        "vint died with exit code -9",
    ],
)
def test_machine_errors_are_recognised_from_message_text(message):
    with pytest.raises(UserError, match="This machine"):
        raise_if_machine_error(AgentError(message))


@pytest.mark.parametrize(
    ("reply", "error_type", "message"),
    [
        ("OSError: [Errno 5] Input/output error", AgentError, "Input/output error"),
        ("OSError: [Errno 28] No space left on device", AgentError, "No space left"),
        ("OutOfMemoryError: CUDA out of memory.", UserError, "server ran out of memory"),
    ],
)
def test_server_errors_are_not_local_machine_errors(start_server, reply, error_type, message):
    agent = GuardedAgent(start_server(reply), "scope")
    agent.reset(0, 0)
    with pytest.raises(error_type, match=message):
        agent.act(BATCH)


def test_out_of_memory_is_an_agent_error_only_for_batches(start_server):
    agent = GuardedAgent(start_server("CUDA out of memory"), "scope")
    for batch in (BATCH, {**BATCH, 1: BATCH[0]}):
        agent.reset(0, 0)
        with pytest.raises(UserError) as raised:
            agent.act(batch)
        assert isinstance(raised.value, AgentError) == (len(batch) > 1)


def test_local_socket_error_is_a_machine_error(start_server, monkeypatch):
    def fail_to_connect(*arguments, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    agent = GuardedAgent(start_server(""), "scope")
    monkeypatch.setattr("agents.core.client.connect", fail_to_connect)
    with pytest.raises(UserError, match="This machine failed"):
        agent.reset(0, 0)


def test_unreachable_server_ends_the_run_unless_keep_going(start_server, monkeypatch):
    def fail_to_connect(*arguments, **options):
        raise ConnectionRefusedError

    config = start_server("")
    strict, lenient = (GuardedAgent(config, "scope", keep_going) for keep_going in (False, True))
    monkeypatch.setattr("agents.core.client.connect", fail_to_connect)
    with pytest.raises(UserError, match="once the server is back"):
        strict.reset(0, 0)
    with pytest.raises(AgentError, match="No openpi server answers"):
        lenient.reset(0, 0)


def test_latency_excludes_server_queue_time(start_server, house, monkeypatch):
    reply = {"actions": np.array([[0.25, 0, 0]]), "server_timing": {"queue_ms": 900.0}}
    agent = GuardedAgent(start_server(serialization.pack_message(reply)), "scope")
    seconds = iter(range(10_000))  # every query takes 1 s
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: next(seconds)))
    with scenes.open_simulator(house, "embedded") as simulator:
        episode = EpisodeSampler(simulator.scene, "house").sample("ahead", 0, 0)
        (rollout,) = loop.run_episodes(
            simulator, agent, [episode], PROTOCOLS["paper"], 0, measure_latency=True
        )
    assert [rollout.latency_ms, rollout.query_durations_s[0]] == pytest.approx([100, 0.1])
