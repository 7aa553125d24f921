"""A bus, a clock and an executor for running the robot's nodes in one process, without ROS."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from harness.deploy.onboard import bases
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Message
from harness.deploy.ros_bridge_client import to_namespace

TICK_S = 0.01

_TICKS_PER_SECOND = 100
_DEFAULT_FIELDS: dict[str, Message] = {  # the unset fields that nodes read, as ROS fills them in
    bases.MOTION[1]: {
        "value": dict.fromkeys(["forward", "left", "up"], 0.0),
        "mode": dict.fromkeys(["stand_mode", "jump_mode", "split_mode"], False),
    },
    topics.TWIST_STAMPED: {"header": topics.create_header(0, "")},
}


class SimulatedBus:
    """Time advances only in `spin`, which calls each timer at its period."""

    def __init__(self) -> None:
        self._tick_count = 1000 * _TICKS_PER_SECOND
        self._pending: deque[tuple[str, Any]] = deque()
        self._subscriptions: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}
        self._new_subscriptions: list[tuple[str, Callable[[Any], None]]] = []
        self.timers: dict[str, tuple[Callable[[], Any], float]] = {}  # callback and period in s
        self.callbacks: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    @property
    def received_s(self) -> float:
        return self.get_time_s()

    def start_node[Node](self, name: str, create: Callable[[], Node], period_s: float) -> Node:
        """Call the node's `tick` every `period_s`, replacing any node called `name`."""
        self.stop_node(name)
        self._new_subscriptions = []
        node: Any = create()
        self._subscriptions[name] = list(self._new_subscriptions)
        self.timers[name] = node.tick, period_s
        return node

    def stop_node(self, name: str) -> None:
        self.timers.pop(name, None)
        for topic, callback in self._subscriptions.pop(name, []):
            self.callbacks[topic].remove(callback)

    def create_publisher(self, topic: str, type_name: str) -> Callable[[Message], None]:
        defaults = _DEFAULT_FIELDS.get(type_name, {})
        return lambda fields: self._pending.append((topic, _create_message(defaults, fields)))

    def subscribe(
        self, topic: str, type_name: str, callback: Callable[[Any], None], best_effort: bool = False
    ) -> None:
        self.callbacks[topic].append(callback)
        self._new_subscriptions.append((topic, callback))

    def count_subscribers(self, topic: str) -> int:
        return len(self.callbacks[topic])

    def get_time_s(self) -> float:
        return self._tick_count / _TICKS_PER_SECOND

    def spin(self, duration_s: float) -> None:
        for _ in range(round(duration_s * _TICKS_PER_SECOND)):
            self._tick_count += 1
            for callback, period_s in list(self.timers.values()):
                if self._tick_count % round(period_s * _TICKS_PER_SECOND) == 0:
                    callback()
            while self._pending:
                self.deliver_message(*self._pending.popleft())

    def deliver_message(self, topic: str, message: Any) -> None:
        for callback in self.callbacks[topic]:
            callback(message)


class SimulatedExecutor(Executor):
    """Runs each job `delay_s` after its submission, on the bus's clock."""

    def __init__(self, bus: SimulatedBus, delay_s: float = 0.0) -> None:
        self._bus, self.delay_s = bus, delay_s
        self._jobs: deque[tuple[float, Future[Any], Callable[[], Any]]] = deque()
        bus.timers["executor"] = self._run_due_job, TICK_S

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        due_s = self._bus.get_time_s() + self.delay_s
        self._jobs.append((due_s, future, lambda: function(*args, **kwargs)))
        return future

    def _run_due_job(self) -> None:
        if self._jobs and self._jobs[0][0] <= self._bus.get_time_s():
            _, future, job = self._jobs.popleft()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)


def _create_message(defaults: Message, fields: Message) -> Any:
    nested = {k: {**default, **fields.get(k, {})} for k, default in defaults.items()}
    return to_namespace({**fields, **nested})
