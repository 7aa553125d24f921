"""A per-process thread pool for kernels that release the GIL."""

import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait


def get_thread_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def submit_task[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start `function` in the background, and return its future."""
    return _get_executor(os.getpid()).submit(function)


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], thread_count: int
) -> list[Result]:
    """Return `function` of each of `tasks`, computed by `thread_count` threads including this."""
    remaining_indices, results = iter(range(len(tasks))), {}

    def consume_tasks() -> None:
        for index in remaining_indices:
            results[index] = function(tasks[index])

    futures = [submit_task(consume_tasks) for _ in range(min(thread_count, len(tasks)) - 1)]
    try:
        consume_tasks()
    finally:
        deque(remaining_indices, 0)  # after an error or Ctrl-C, no thread starts another task
        started_futures = [future for future in futures if not future.cancel()]
        wait(started_futures)
    for future in started_futures:
        future.result()
    return [results[index] for index in range(len(tasks))]


@functools.cache
def _get_executor(_pid: int) -> ThreadPoolExecutor:
    """Return the pool of process `_pid`, because a forked child inherits no threads."""
    return ThreadPoolExecutor(get_thread_count(), "navwam")
