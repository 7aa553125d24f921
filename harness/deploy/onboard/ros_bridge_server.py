"""Serves ROS topics to harness.deploy.ros_bridge_client, whose Python cannot import rclpy."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from harness.deploy.onboard.ros import RosBus, to_dict
from scenes.common.errors import UserError

PICKLE_PROTOCOL = 4  # only ever between a parent and its child, over their private socket
_POLL_PERIOD_S = 0.2


def main(descriptor: str, node_name: str) -> None:
    pipe, publishers = Connection(int(descriptor)), {}  # type: ignore[var-annotated]

    def send_event(*event: Any) -> None:
        with contextlib.suppress(OSError):  # the other thread ends the process
            pipe.send_bytes(pickle.dumps(event, PICKLE_PROTOCOL))

    def forward_message(index: int, message: Any) -> None:
        send_event("message", index, time.monotonic(), to_dict(message))

    def publish_messages() -> None:
        try:
            while True:
                topic, fields = pipe.recv()
                publishers[topic](fields)
        except (EOFError, OSError):
            time.sleep(_POLL_PERIOD_S)  # so that a final stop is transmitted
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    try:
        advertised, subscribed = pipe.recv()
        bus = RosBus(node_name)
        for topic, type_name in advertised.items():
            publishers[topic] = bus.create_publisher(topic, type_name)
        for index, (topic, type_name, best_effort) in enumerate(subscribed):
            bus.subscribe(topic, type_name, functools.partial(forward_message, index), best_effort)
    except UserError as error:
        send_event("error", str(error))
        return
    threading.Thread(target=publish_messages, daemon=True).start()
    while True:
        send_event("readers", {topic: bus.count_subscribers(topic) for topic in publishers})
        bus.spin(_POLL_PERIOD_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
