"""Serve an agent over the openpi protocol. Each connection has a slot, and so its own state."""

from __future__ import annotations

import contextlib
import hmac
import logging
import socket
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Iterator
from urllib.parse import urlsplit

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from agents.core import auth, messages, serialization
from agents.core.protocol import Agent, AgentError
from scenes.common.errors import require

_logger = logging.getLogger(__name__)
_UNITS = "actions: (horizon, 3) increments of forward m, left m and leftward yaw rad"


@dataclass(frozen=True)
class ServerLimits:
    max_message_bytes: int = serialization.MAX_MESSAGE_BYTES
    idle_timeout_s: float = 600.0
    max_connections: int = 64


class AgentServer:
    """Runs queries serially at batch size 1, so that no client's replies depend on another's."""

    def __init__(
        self,
        agent: Agent,
        host: str = "127.0.0.1",
        port: int = 8000,
        key: str | None = None,
        limits: ServerLimits = ServerLimits(),
        robot: dict[str, Any] | None = None,
        allow_unauthenticated: bool = False,
    ) -> None:
        auth.check_server_key(host, key, allow_unauthenticated)
        require(
            not agent.spec.privileged,
            f"{agent.spec.name} needs the map, which is never sent. Run it in process.",
        )
        self._agent, self._key, self._limits = agent, key, limits
        self._is_local_only = auth.is_loopback(host) and not key
        self._metadata = {
            "protocol": serialization.PROTOCOL,
            "version": serialization.PROTOCOL_VERSION,
            "units": _UNITS,
            "spec": messages.encode_spec(agent.spec),
            "robot": robot,
        }
        self._inference_lock, self._slot_lock = threading.Lock(), threading.Lock()
        self._connections: dict[int, ServerConnection] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        port = listener.getsockname()[1]
        self.url = f"ws://[{host}]:{port}" if ":" in host else f"ws://{host}:{port}"
        self._server = serve(
            self._handle_connection,
            sock=listener,
            compression=None,
            max_size=limits.max_message_bytes,
            close_timeout=1,
            process_request=self._check_request,
            **serialization.filter_supported_options(serve, ping_interval=None),
        )

    def serve_forever(self) -> None:
        self._server.serve_forever()

    def shutdown(self) -> None:
        for connection in list(self._connections.values()):
            connection.close(CloseCode.GOING_AWAY)
        self._server.shutdown()

    def _check_request(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        # Any web page may open a socket to loopback, and only browsers send an Origin header.
        allowed_origins = [
            f"{scheme}://{host}"
            for scheme in ("http", "https")
            for host in request.headers.get_all("Host")
            # A page whose DNS name resolves to loopback has the same Origin and Host.
            if not self._is_local_only or auth.is_loopback(urlsplit(f"//{host}").hostname or "")
        ]
        if any(origin not in allowed_origins for origin in request.headers.get_all("Origin")):
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        authorization = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        expected = auth.format_authorization(self._key or "").encode()
        if self._key and not hmac.compare_digest(authorization, expected):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send Authorization: Api-Key KEY\n")
        return None

    def _handle_connection(self, connection: ServerConnection) -> None:
        try:
            with self._acquire_slot(connection) as slot:
                connection.send(serialization.pack_message(self._metadata))
                self._serve_queries(connection, slot)
        except ConnectionClosed:
            pass
        except Exception as error:
            # Send only the cause: a traceback would reveal the server's paths to any client.
            reason = f"{type(error).__name__}: {error}"
            _logger.warning("Closed %s: %s", connection.remote_address, reason)
            with contextlib.suppress(ConnectionClosed):
                connection.send(reason)
                connection.close(CloseCode.INTERNAL_ERROR)

    @contextlib.contextmanager
    def _acquire_slot(self, connection: ServerConnection) -> Iterator[int]:
        with self._slot_lock:
            free_slots = set(range(self._limits.max_connections)) - self._connections.keys()
            if not free_slots:
                raise AgentError(f"all {self._limits.max_connections} connections are in use")
            slot = min(free_slots)
            self._connections[slot] = connection
        try:
            yield slot
        finally:
            with self._slot_lock:
                del self._connections[slot]

    def _serve_queries(self, connection: ServerConnection, slot: int) -> None:
        current_key, step, timing = None, 0, {}
        timeout_s = self._limits.idle_timeout_s
        while True:
            try:
                data = connection.recv(timeout_s)
            except TimeoutError:
                connection.close(CloseCode.GOING_AWAY, f"idle for {timeout_s:g} s")
                return
            received_at = time.perf_counter()
            if isinstance(data, str):
                raise ValueError("The message is text. Send a binary msgpack map.")
            request = serialization.unpack_message(data)
            episode_key = (str(request.get("episode_id")), int(request.get("seed", 0)))
            step = step if episode_key == current_key else 0
            if "candidate_images" in request:
                reply = self._estimate_goals(slot, request, episode_key != current_key)
                connection.send(serialization.pack_message(reply))
                current_key = episode_key
                continue
            observation = messages.decode_observation(request, self._agent.spec, step)
            queued_at = time.perf_counter()
            with self._inference_lock:
                started_at = time.perf_counter()
                timing["queue_ms"] = (started_at - queued_at) * 1000
                if episode_key != current_key:
                    self._agent.reset(slot, episode_key[1])
                decision = self._agent.act({slot: observation})[slot]
                timing["infer_ms"] = (time.perf_counter() - started_at) * 1000
            if not np.isfinite(decision.waypoints).all():  # a client may be driving a real robot
                raise AgentError("its waypoints hold NaN or infinity")
            current_key, step = episode_key, observation.step + 1
            reply = {**messages.encode_decision(decision), "server_timing": timing}
            connection.send(serialization.pack_message(reply))
            timing["prev_total_ms"] = (time.perf_counter() - received_at) * 1000

    def _estimate_goals(self, slot: int, request: dict[str, Any], is_first: bool) -> dict[str, Any]:
        """Return the reply to a query with candidates. `is_first` starts an episode."""
        spec = self._agent.spec
        if not spec.can_estimate_goals:
            raise ValueError(f"{spec.name} has no estimate_goals. Send no candidate_images.")
        query = messages.decode_goal_query(request, spec)
        with self._inference_lock:
            if is_first:
                self._agent.reset(slot, int(request.get("seed", 0)))
            estimates = messages.request_goal_estimates(self._agent, {slot: query})
        return messages.encode_goal_estimates(estimates[slot])
