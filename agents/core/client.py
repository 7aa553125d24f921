"""A client for an agent behind any openpi server, such as harness.serve."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import uuid
from dataclasses import asdict
from typing import Any, Callable, Mapping, TypeVar

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from agents.core import auth, messages, serialization
from agents.core.protocol import (
    AgentError,
    Decision,
    GoalEstimates,
    GoalQuery,
    Observation,
    RemoteAgentError,
    RemoteDecision,
    ServerUnavailableError,
)
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

_CONNECT_TIMEOUT_S = 10
_Reply = TypeVar("_Reply")


def open_connection(url: str, timeout_s: float) -> ClientConnection:
    """Return a connection, which is a context manager. Only the key for `url` is sent."""
    return connect(
        url,
        additional_headers=auth.get_authorization_headers(url),
        compression=None,
        max_size=serialization.MAX_MESSAGE_BYTES,
        open_timeout=timeout_s,
        close_timeout=1,
        # A server may not answer pings during inference.
        **serialization.filter_supported_options(connect, ping_interval=None, proxy=None),
    )


class RemoteAgent:
    """Opens one connection per episode, so that a failure affects only that episode."""

    def __init__(self, url: str, timeout_s: float, robot: Robot | None = None) -> None:
        """If `robot` is given, reject a server that declares a different robot."""
        self._origin = auth.parse_origin(url)
        self._url, self._timeout_s, self._robot = url, timeout_s, robot
        self._connections: dict[int, ClientConnection] = {}
        self._episode_fields: dict[int, dict[str, Any]] = {}
        try:
            connection, declared = self._connect_to_server()
            connection.close()
            self._fingerprint = declared.get("fingerprint")
            overrides = {
                # Without a fingerprint the model may have changed, so results are never reused.
                "fingerprint": self._fingerprint or f"undeclared-{uuid.uuid4().hex[:12]}",
                # openpi's own server shares one policy, and its state, between connections.
                "large": not declared,
                "batched": False,
                "privileged": False,
            }
            self.spec = messages.decode_spec({"name": url, **declared, **overrides})
        except AgentError as error:
            raise UserError(f"{error}.") from error
        except ValueError as error:
            raise UserError(f"The metadata of {url} cannot be used: {error}.") from error

    def reset(self, slot: int, seed: int) -> None:
        self._episode_fields[slot] = {"episode_id": uuid.uuid4().hex, "seed": int(seed)}
        if slot in self._connections:
            self._connections.pop(slot).close()
        connection, declared = self._connect_to_server()
        if declared.get("fingerprint") != self._fingerprint:
            connection.close()
            raise ServerUnavailableError(f"{self._url} now serves another agent than at the start")
        self._connections[slot] = connection

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        return {
            slot: self._send_query(slot, messages.encode_observation(observation), _decode_decision)
            for slot, observation in batch.items()
        }

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return {
            slot: self._send_query(
                slot,
                messages.encode_goal_query(query),
                functools.partial(messages.decode_goal_estimates, count=len(query.candidates)),
            )
            for slot, query in batch.items()
        }

    def close(self) -> None:
        while self._connections:
            _abort_connection(self._connections.popitem()[1])

    def _send_query(
        self, slot: int, query: dict[str, Any], decode: Callable[[dict[str, Any]], _Reply]
    ) -> _Reply:
        if slot not in self._connections:
            raise RemoteAgentError(f"{self._url} lost this episode's connection")
        connection = self._connections[slot]
        request = serialization.pack_message({**query, **self._episode_fields[slot]})
        timed_out = threading.Event()

        def abort_query() -> None:  # a hung server blocks sending as well as receiving
            timed_out.set()
            _abort_connection(connection)

        timer = threading.Timer(self._timeout_s, abort_query)
        timer.daemon = True
        timer.start()
        try:
            connection.send(request)
            return decode(_decode_reply(connection.recv()))
        except (AgentError, WebSocketException, OSError, ValueError) as error:
            _abort_connection(self._connections.pop(slot))
            reason = f"gave no answer within {self._timeout_s:g} s"
            reason = reason if timed_out.is_set() else f"failed: {error}"
            raise RemoteAgentError(f"{self._url} {reason}") from error
        finally:
            timer.cancel()

    def _connect_to_server(self) -> tuple[ClientConnection, dict[str, Any]]:
        """Return a new connection, and the AgentSpec fields that the server declares."""
        with contextlib.ExitStack() as cleanup:
            try:
                connection = cleanup.enter_context(open_connection(self._url, _CONNECT_TIMEOUT_S))
                metadata = _decode_reply(connection.recv(_CONNECT_TIMEOUT_S))
            except AgentError as error:
                raise ServerUnavailableError(f"{self._url} refused: {error}") from error
            except (WebSocketException, OSError, ValueError) as error:
                if isinstance(error, InvalidStatus) and error.response.status_code == 401:
                    raise ServerUnavailableError(
                        f"{self._url} requires its API key. Add {self._origin}=KEY to "
                        f"${auth.CLIENT_KEYS_VARIABLE}, where KEY is the server's key"
                    ) from error
                raise ServerUnavailableError(
                    f"No openpi server answers at {self._url} ({error}). "
                    "Start it, or check the host and port"
                ) from error
            is_harness_server = metadata.get("protocol") == serialization.PROTOCOL
            if is_harness_server and metadata.get("version") != serialization.PROTOCOL_VERSION:
                raise ServerUnavailableError(
                    f"{self._url} uses protocol version {metadata.get('version')!r:.20}. "
                    "Use the same release on both sides"
                )
            self._check_robot(metadata.get("robot"))
            cleanup.pop_all()
        return connection, metadata["spec"] if isinstance(metadata.get("spec"), dict) else {}

    def _check_robot(self, served_robot: object) -> None:
        """Raise if any field of `served_robot`, except the name, differs from the local robot."""
        if self._robot is None or not isinstance(served_robot, dict):
            return
        differences = [
            f"{field} is {served_robot[field]!r:.40} there and {value:g} here"
            for field, value in asdict(self._robot).items()
            if field != "name" and served_robot.get(field, value) != value
        ]
        if differences:
            raise ServerUnavailableError(
                f"{self._url} serves an agent for a robot other than '{self._robot.name}': "
                f"{'; '.join(differences)}. Start the server with the --robot that is used here"
            )


def _decode_reply(data: str | bytes) -> dict[str, Any]:
    if isinstance(data, str):  # an openpi error; a traceback ends with its cause
        raise AgentError((data.strip().splitlines() or [""])[-1][:500])
    return serialization.unpack_message(data)


def _decode_decision(reply: dict[str, Any]) -> Decision:
    return RemoteDecision(**vars(messages.decode_decision(reply)), queue_s=_get_queue_s(reply))


def _get_queue_s(reply: dict[str, Any]) -> float:
    timing = reply.get("server_timing")
    queue_ms = timing.get("queue_ms") if isinstance(timing, dict) else None
    return queue_ms / 1000 if isinstance(queue_ms, float) and queue_ms > 0 else 0.0


def _abort_connection(connection: ClientConnection) -> None:
    with contextlib.suppress(OSError):
        connection.socket.shutdown(socket.SHUT_RDWR)
