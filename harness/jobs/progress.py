"""Progress on standard error: a bar in a terminal, and occasional lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_INTERVAL_S = 15


def report_already_done(title: str, total: int) -> None:
    if total:
        print(
            f"{title}: all {total:,} were already done with these settings and this code, so the "
            "stored results are used. To repeat them, give a new --out.",
            file=sys.stderr,
        )


@contextlib.contextmanager
def show_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar by its argument."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(title, total=total, completed=completed)
        last_log_s = time.monotonic()

        def advance_progress(amount: int) -> None:
            nonlocal last_log_s
            progress.advance(task, amount)
            if not console.is_terminal and time.monotonic() - last_log_s > _LOG_INTERVAL_S:
                console.print(f"{title} {progress.tasks[0].completed:.0f}/{total}", highlight=False)
                last_log_s = time.monotonic()

        yield advance_progress
