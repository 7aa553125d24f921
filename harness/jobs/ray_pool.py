"""A worker pool on a Ray cluster. Each actor supervises one local worker process."""

import itertools
import logging
import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness.import_path import COMMAND_VARIABLE
from harness.jobs.memory import WORKER_MEMORY_BYTES
from harness.jobs.pool import LocalPool, WorkerPool, check_worker_count
from harness.jobs.scheduler import UnitScheduler
from harness.jobs.worker_handle import PendingUnit
from scenes.common.errors import UserError, require
from scenes.simulators.habitat_environment import PYTHON_VARIABLE
from scenes.source_code import PACKAGES, fingerprint_source

_CONNECT_TIMEOUT_S, _POLL_INTERVAL_S, _SCAN_INTERVAL_S = 5.0, 0.5, 2.0
_IDLE_WARNING_S = 30.0  # with no actor ready
_MAX_LOSSES = 5  # of one unit, or of actors that never became ready on one node
_PATHS_HINT = "Every node needs the working directory, the inputs and --out at the same paths."


class _WorkerActor:
    """Errors are returned instead of raised, because Ray would wrap them in RayTaskError."""

    def __init__(self) -> None:
        self._pool, self._name = LocalPool(1, shares_cores=True), f"Ray node {socket.gethostname()}"

    def prepare_node(self, directory: str, source_hash: str) -> tuple[Any, Exception | None]:
        if not os.path.isdir(directory):
            return None, UserError(f"{self._name} has no directory {directory}. {_PATHS_HINT}")
        if source_hash != fingerprint_source(*PACKAGES):
            return None, UserError(f"{self._name} has another navwam-harness. Install this one.")
        os.chdir(directory)
        return tuple(ray.get_gpu_ids()), None

    def run_unit(self, function: Callable[[Any], Any], unit: Any) -> tuple[Any, Exception | None]:
        try:
            (pending,) = self._pool.execute_units(UnitScheduler([PendingUnit(function, unit)], []))
        except FileNotFoundError as error:
            return None, UserError(f"{self._name}: {error}. {_PATHS_HINT}")
        except Exception as error:
            return None, error
        return pending.result, None


@dataclass(eq=False)
class _ActorState:
    actor: Any
    node: str
    future: Any  # of `prepare_node` or `run_unit`
    gpus: tuple[Any, ...] | None = None  # None until it is ready
    pending: PendingUnit | None = None
    is_primary: bool = False


class RayPool(WorkerPool):
    """One worker per CPU of each node, as its memory allows. Nodes may join or leave."""

    def __init__(self, address: str, workers: int | None) -> None:
        check_worker_count(workers)
        _connect_to_cluster(address)
        self._max_actors, self._source_hash = workers or math.inf, fingerprint_source(*PACKAGES)
        self._actors: list[_ActorState] = []
        self._loss_counts: Counter[Any] = Counter()
        self._last_scan_s = -math.inf

    def __exit__(self, *_: object) -> None:
        ray.shutdown()  # also terminates the actors and their workers

    def stop_workers(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop().actor)
        self._last_scan_s = -math.inf

    def execute_units(self, scheduler: UnitScheduler) -> Iterator[PendingUnit]:
        warning_time_s = time.monotonic() + _IDLE_WARNING_S
        while scheduler or any(state.pending for state in self._actors):
            self._start_actors()
            if any(state.gpus is not None for state in self._actors):
                warning_time_s = time.monotonic() + _IDLE_WARNING_S
            elif time.monotonic() > warning_time_s:
                print("Waiting for Ray to free a CPU. For details: ray status", file=sys.stderr)
                warning_time_s = math.inf
            for state in self._actors:
                if not state.future and (pending := scheduler.take_unit(state, state.is_primary)):
                    state.pending = pending
                    state.future = state.actor.run_unit.remote(pending.function, pending.unit)
            running = {state.future: state for state in self._actors if state.future}
            if not running:
                time.sleep(_POLL_INTERVAL_S)
                continue
            for future in ray.wait(list(running), timeout=_POLL_INTERVAL_S)[0]:
                if pending := self._receive_result(running[future], scheduler):
                    yield pending

    def _receive_result(self, state: _ActorState, scheduler: UnitScheduler) -> PendingUnit | None:
        """Resolve `state.future`, and return the unit that it finished, if any."""
        pending, future, state.pending, state.future = state.pending, state.future, None, None
        try:
            result, unit_error = ray.get(future)
        except RayError as error:  # the actor or its node died, or the node ran out of memory
            self._remove_actor(state, pending, str(error).strip()[-600:])
            if pending:
                scheduler.requeue_unit(pending, state.is_primary)
            return None
        if unit_error:
            raise unit_error
        if pending:
            pending.result = result
        else:
            state.gpus = result
            self._assign_primaries()
        return pending

    def _remove_actor(self, state: _ActorState, pending: PendingUnit | None, reason: str) -> None:
        self._actors.remove(state)
        self._assign_primaries()
        ray.kill(state.actor)
        if pending or any(node["Alive"] and node["NodeID"] == state.node for node in ray.nodes()):
            key = id(pending) if pending else state.node
            self._loss_counts[key] += 1
            require(
                self._loss_counts[key] < _MAX_LOSSES + (0 if pending else len(self._actors)),
                f"Ray workers keep dying: {reason}\nFinished work is kept. "
                "Check that navwam-harness is installed on every node, or lower --workers.",
            )

    def _assign_primaries(self) -> None:
        """Ensure one primary actor per GPU, or per node without GPUs. None is ever demoted."""
        covered = {(state.node, state.gpus) for state in self._actors if state.is_primary}
        for state in self._actors:
            if state.gpus is not None and (state.node, state.gpus) not in covered:
                state.is_primary = True
                covered.add((state.node, state.gpus))

    def _start_actors(self) -> None:
        if time.monotonic() - self._last_scan_s < _SCAN_INTERVAL_S:
            return
        self._last_scan_s = time.monotonic()
        slots = [self._list_free_slots(node) for node in ray.nodes() if node["Alive"]]
        require(self._actors or any(slots), "The Ray cluster has no CPUs. Add a node to it.")
        variables = {COMMAND_VARIABLE: "1", PYTHON_VARIABLE: os.environ.get(PYTHON_VARIABLE)}
        runtime_env = {"env_vars": {name: value for name, value in variables.items() if value}}
        actor_class: Any = ray.remote(_WorkerActor)
        for node, gpus in filter(None, itertools.chain(*itertools.zip_longest(*slots))):
            if len(self._actors) < self._max_actors:
                strategy = NodeAffinitySchedulingStrategy(node, soft=False)
                options = {"num_cpus": 1, "num_gpus": gpus, "scheduling_strategy": strategy}
                actor = actor_class.options(runtime_env=runtime_env, **options).remote()
                future = actor.prepare_node.remote(os.getcwd(), self._source_hash)
                self._actors.append(_ActorState(actor, node, future))

    def _list_free_slots(self, node: dict[str, Any]) -> list[tuple[str, float]]:
        """Return the node id and the GPU fraction for each actor that `node` can still take."""
        cpus, gpus, memory = (node["Resources"].get(key, 0) for key in ("CPU", "GPU", "memory"))
        capacity = int(min(cpus, max(memory // WORKER_MEMORY_BYTES, 1)))
        gpu_fraction = 1 / math.ceil(capacity / gpus) if capacity and gpus else 0
        actor_count = sum(state.node == node["NodeID"] for state in self._actors)
        return [(node["NodeID"], math.floor(gpu_fraction * 1e4) / 1e4)] * (capacity - actor_count)


def _connect_to_cluster(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # ray.init would retry for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            require(parts.port, f"--ray is '{address}'. Give the head's HOST:PORT, or auto.")
            socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        remedy = "Start a cluster with: ray start --head"
        raise UserError(f"Cannot connect to --ray {address} ({error}). {remedy}") from error
