"""Unit functions that crash or hang their worker. Spawned workers import them by module name."""

import os
import signal
import time

from harness.jobs.errors import attribute_errors_to_scene
from harness.jobs.worker import UnitAbortedError, get_retry_state, guard_scope, save_for_retry


def get_pid(_):
    return os.getpid()


def kill_first_attempt(path):
    with guard_scope("write"):
        if not path.exists():
            path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    path.write_text("finished")


def fail_at_step_3(failure):
    save_for_retry("retries", get_retry_state().saved_values.get("retries", 0) + 1)
    try:
        for step in range(5):
            with guard_scope("steps", step, timeout_s=1):
                if step == 3:
                    os._exit(7) if failure == "exit" else time.sleep(600)
    except UnitAbortedError as error:
        return step, str(error), get_retry_state().saved_values["retries"]


def open_scene(path):
    with attribute_errors_to_scene(path.name):
        if path.name == "crash":
            os._exit(9)
        assert path.name != "invalid", "no floor"
    path.touch()
