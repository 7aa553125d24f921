"""The worker's side of subprocess calls: create one service, then run its methods on request."""

from __future__ import annotations

import importlib
import os
import select
import sys
import threading
import traceback
from typing import IO, Any

from scenes.common.errors import UserError
from scenes.common.rpc_messages import read_message, write_message


def serve_requests(target: str, replies: IO[bytes]) -> None:
    """Answer requests from standard input until the parent closes it.

    The first request holds the keyword arguments of `target`, a `module:factory`.
    """
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a prompt or a debugger must not read requests
    if sys.platform != "win32":
        threading.Thread(target=_exit_on_hangup, args=(requests,), daemon=True).start()
    service = None
    while True:
        try:
            request = read_message(requests)
        except EOFError:
            _exit_process()
        try:
            result: Any = None
            if service is None:
                module, _, factory = target.partition(":")
                service = getattr(importlib.import_module(module), factory)(**request)
            else:
                result = getattr(service, request["method"])(*request["arguments"])
            write_message(replies, {"result": result})
        except UserError as error:
            write_message(replies, {"error": str(error)})
        except Exception as error:
            traceback.print_exc()
            description = f"{type(error).__name__}: {error}"
            is_import_error = isinstance(error, ImportError)
            write_message(replies, {"error": description, "is_import_error": is_import_error})


def _exit_on_hangup(requests: IO[bytes]) -> None:
    """End the worker with its parent, even in the middle of a call."""
    poller = select.poll()
    poller.register(requests, select.POLLHUP)
    poller.poll()
    _exit_process()


def _exit_process() -> None:
    sys.stdout.flush()
    os._exit(0)
