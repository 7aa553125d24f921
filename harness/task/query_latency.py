"""The inference latency that each query incurs in a real-time run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.task.stress import parse_number
from reports import run_format
from scenes.cache import hash_values
from scenes.common.errors import UserError, require

_MAX_LATENCY_S = 86_400


@dataclass(frozen=True)
class LatencyModel:
    """Latency that is declared, replayed from a recorded run, or measured at each query."""

    declared_s: float | None = None
    recorded_s: Mapping[str, Mapping[str, list[float]]] | None = None  # by scene and episode

    @property
    def kind(self) -> str:
        if self.declared_s is not None:
            return "declared"
        return "measured" if self.recorded_s is None else "recorded"

    def get_identity(self) -> str | float:
        if self.declared_s is not None:
            return self.declared_s
        return "measured" if self.recorded_s is None else f"recorded {hash_values(self.recorded_s)}"

    def select_scene(self, scene: str) -> LatencyModel:
        """Return a copy with only the latencies of `scene`, to send to a worker."""
        if self.recorded_s is None:
            return self
        return replace(self, recorded_s={scene: self.recorded_s.get(scene, {})})

    def get_delay_s(self, scene: str, episode_id: str, step: int, measured_s: float) -> float:
        if self.recorded_s is None:
            return measured_s if self.declared_s is None else self.declared_s
        delays_s = self.recorded_s[scene].get(episode_id)
        if delays_s is None:
            raise UserError(
                f"The run in --thinking-from has no episode {episode_id}. Finish that run, and "
                "give this one the same scenes, episodes and tiers."
            )
        return delays_s[min(step, len(delays_s) - 1)] if delays_s else 0.0


def create_latency_models(
    agents: Sequence[str], declared: Sequence[str], run_directory: Path | None
) -> dict[str, LatencyModel]:
    """Return each agent's model. Precedence: AGENT=SECONDS, SECONDS, recorded, measured."""
    names = {**{name.lower(): name for name in agents}, **{name: name for name in agents}}
    seconds: dict[str | None, float] = {}
    for entry in declared:
        prefix, separator, text = entry.rpartition("=")
        name = names.get(prefix) or names.get(prefix.lower())
        require(name or not separator, f"--thinking {entry} names none of: {' '.join(agents)}.")
        require(name not in seconds, f"--thinking has two times for {name or 'all'}. Keep one.")
        message = f"--thinking has '{text}'. Give 0 to {_MAX_LATENCY_S:,} seconds, such as 0.25."
        seconds[name] = parse_number(text, 0, _MAX_LATENCY_S, message)
    models = {name: LatencyModel(seconds.get(name, seconds.get(None))) for name in agents}
    if run_directory:
        undeclared = [name for name in agents if models[name].declared_s is None]
        require(undeclared, "--thinking declares every agent's time. Drop it or --thinking-from.")
        models.update(_read_recorded_models(run_directory.expanduser(), undeclared))
    return models


def _read_recorded_models(run_directory: Path, agents: Sequence[str]) -> dict[str, LatencyModel]:
    record = run_format.read_run_metadata(run_directory)
    require(
        record["settings"].get("realtime"),
        f"{run_directory} recorded no latencies. Give --thinking-from a run made with --realtime.",
    )
    for name in agents:
        require(
            name in record["agents"],
            f"{run_directory} has no agent {name}. Give --thinking {name}=SECONDS.",
        )
    by_agent: dict[str, dict[str, dict[str, list[float]]]] = {name: {} for name in agents}
    columns = ["agent", "scene", "episode_id", "delays_s", "waypoints"]
    for path in run_format.list_trace_files(run_directory):
        for row in run_format.read_trace_file(path, columns).to_pylist():
            if row["agent"] in by_agent:
                # Steps added during a long query have neither a delay nor waypoints.
                steps = zip(row["delays_s"], row["waypoints"])
                delays = [delay_s for delay_s, chunk in steps if delay_s or chunk]
                by_agent[row["agent"]].setdefault(row["scene"], {})[row["episode_id"]] = delays
    return {name: LatencyModel(recorded_s=delays_s) for name, delays_s in by_agent.items()}
