import threading

import pytest

from scenes.simulators.threads import map_in_threads


def test_map_in_threads_runs_tasks_concurrently_and_keeps_their_order():
    barrier = threading.Barrier(2, timeout=60)

    def square_after_barrier(value):
        barrier.wait()
        return value**2

    assert map_in_threads(square_after_barrier, range(6), 2) == [0, 1, 4, 9, 16, 25]


def test_map_in_threads_raises_the_error_of_a_background_thread():
    barrier, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def fail_in_background(_):
        barrier.wait()
        if threading.current_thread() is not caller:
            raise ValueError("background task")

    with pytest.raises(ValueError, match="background task"):
        map_in_threads(fail_in_background, range(2), 2)
