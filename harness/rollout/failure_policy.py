"""An agent error fails one episode. Repeated errors end the job, and are not stored."""

import contextlib
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from agents.core.protocol import AgentError
from harness.jobs.errors import MachineMemoryError
from harness.jobs.worker import get_retry_state, save_for_retry
from scenes.common.errors import UserError

_MAX_FAILED_EPISODES = 10
_MAX_FAILED_UNITS = 3  # so that failures in a single scene do not end a job


class RepeatedAgentError(UserError):
    agent_name: str


def run_batch_or_singly[Row](
    scope: str,
    episode_count: int,
    run_batch: Callable[[str], Iterable[Row]] | None,
    run_single: Callable[[int, str], Row],
) -> Iterator[Row]:
    """Yield the rows of `run_batch(scope)`, or if it fails, of `run_single(index, subscope)`.

    `run_single` records an AgentError in its row. Those rows survive a restart of the worker.
    """
    state = get_retry_state()
    if run_batch and scope not in state.saved_values and scope not in state.failures:
        try:
            rows = _retry_out_of_memory(run_batch, scope)
        except AgentError, MachineMemoryError:  # single episodes need less memory
            save_for_retry(scope, True)
        else:
            yield from rows
            return
    for index in range(episode_count):
        subscope = f"{scope}/{index}"
        row = state.saved_values.get(subscope) or _retry_out_of_memory(run_single, index, subscope)
        save_for_retry(subscope, row)
        yield row


def _retry_out_of_memory[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` again if memory ran out, since another process may have held it."""
    with contextlib.suppress(MachineMemoryError):
        return function(*arguments)
    gc.collect()  # the failed call's traceback may still refer to its tensors
    return function(*arguments)


def raise_if_all_failed(name: str, errors: Sequence[str | None], is_partial: bool = False) -> None:
    """Raise if agent `name` has an error in every episode. A partial job needs several of them."""
    if len(errors) >= (_MAX_FAILED_EPISODES if is_partial else 1) and all(errors):
        episodes = f"{len(errors)} episodes in a row" if len(errors) > 1 else "its only episode"
        error = RepeatedAgentError(
            f"{name} failed in {episodes}: {errors[-1]}\nIts failed episodes were discarded. "
            "Fix the cause and rerun the command, or add --keep-going to record them as errors."
        )
        error.agent_name = name
        raise error


class FailureTracker:
    """Detects an agent that fails in consecutive units, from the units' output files."""

    def __init__(self, read_errors: Callable[[Path], Iterable[tuple[str, str | None]]]) -> None:
        """`read_errors(path)` returns the agent name and the error, or None, of each episode."""
        self._read_errors = read_errors
        self._streaks: dict[str, list[Sequence[str | None]]] = defaultdict(list)

    def track_unit(self, paths: Iterable[Path]) -> None:
        unit_errors = defaultdict(list)
        for agent_name, error in (row for path in paths for row in self._read_errors(path)):
            unit_errors[agent_name].append(error)
        for agent_name, errors in unit_errors.items():
            streak = [*self._streaks[agent_name], errors] if all(errors) else []
            self._streaks[agent_name] = streak
            if len(streak) >= _MAX_FAILED_UNITS:
                raise_if_all_failed(agent_name, [*itertools.chain(*streak)], is_partial=True)

    def discard_errors(self, job_error: UserError, paths: Iterable[Path]) -> None:
        """Delete the `paths` with errors of a repeatedly failing agent, so resuming reruns them."""
        if isinstance(job_error, RepeatedAgentError):
            for path in filter(Path.exists, paths):
                if job_error.agent_name in {name for name, e in self._read_errors(path) if e}:
                    path.unlink()
