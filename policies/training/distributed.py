"""Run one function in several processes of this machine, joined as a torch process group."""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.multiprocessing.spawn import ProcessException, start_processes

from scenes.common.atomic_io import write_atomically
from scenes.common.errors import UserError, require

_TIMEOUT = timedelta(hours=1)  # the other ranks wait while rank 0 evaluates and saves


def count_processes(requested: int | None) -> int:
    """Return a launcher's world size if there is one, else `requested`, else the GPU count."""
    gpus = torch.cuda.device_count()
    if _is_launched():
        return int(os.environ["WORLD_SIZE"])
    require(
        not gpus or (requested or 1) <= gpus,
        f"--processes is {requested}, and there are {gpus} GPUs. Use at most one process per GPU.",
    )
    return requested or max(gpus, 1)


def is_main_process() -> bool:
    return not _is_launched() or os.environ.get("RANK", "0") == "0"


def run_distributed[Result](function: Callable[[], Result], count: int) -> Result:
    """Return rank 0's result of `function`. If any rank fails, end them all and raise its error."""
    if count == 1 or _is_launched():
        return function()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # termination notices
    with tempfile.TemporaryDirectory() as directory:
        context = start_processes(_run_rank, (function, count, Path(directory)), count, join=False)
        try:
            while not context.join():
                pass
        except ProcessException as error:
            if error_path := min(Path(directory).glob("error-*"), default=None):
                raise pickle.loads(error_path.read_bytes()) from None
            raise UserError(
                "A training process died, most often for lack of memory. Run the same command to "
                f"resume, or lower --micro-batch and change --out. Details: {error}"
            ) from None
        finally:
            for process in context.processes:
                process.kill()
                process.join()
        return pickle.loads(Path(directory, "result-0").read_bytes())


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def _run_rank(rank: int, function: Callable[[], object], count: int, directory: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, once
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A file rendezvous and the loopback interface leave no port open to the network.
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // count, 1)))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, (directory / "group").as_uri(), _TIMEOUT, count, rank)
    try:
        (directory / f"result-{rank}").write_bytes(pickle.dumps(function()))
    except (UserError, OSError) as error:
        with write_atomically(directory / f"error-{rank}") as temporary_path:
            temporary_path.write_bytes(pickle.dumps(error))
        os._exit(1)  # a normal exit could wait for the other ranks
    distributed.barrier()  # exiting would break the connections of ranks that are still running
    distributed.destroy_process_group()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
