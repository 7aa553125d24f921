import json
from pathlib import Path

import numpy as np
import pytest

from reports import figures, run_format

FORMAT_1 = Path(__file__).parent / "format1"
TIERS = ["ahead", "turn"]


def _make_trace(agent, episode_index, success, scene, tier, **columns):
    """Return a straight path along -Z towards a goal 3 m away, which collides unless `success`."""
    offsets_m = np.arange(10 if success else 5) * 0.25
    return {
        "agent": agent,
        "episode_id": f"{scene}/{tier}/{episode_index}",
        "scene": scene,
        "tier": tier,
        "outcome": "success" if success else "collision",
        "path_m": offsets_m[-1],
        "latency_ms": 10.0 * len(agent) + episode_index / 100,
        "contacts": int(not success),
        "goal": [0, 0, -3, 0],
        "shortest_path": [[0, 0, 0], [0, 0, -3]],
        "poses": [[0, 0, -z, 0] for z in offsets_m],
        "distances_m": (3 - offsets_m).tolist(),
        "waypoints": [[0.25, 0, 0.1] * 4] * (len(offsets_m) - 1),
        "values": (offsets_m[1:] / 3).tolist(),
        **columns,
    }


def _add_replay(trace):
    views = [np.full((8, 8, 3), 25 * step % 256, np.uint8) for step in range(len(trace["poses"]))]
    frames = [
        run_format.encode_replay_frame(step, v, 255 - v, v // 2) for step, v in enumerate(views)
    ]
    return {**trace, "frames": frames, "goal_view": run_format.encode_view(views[-1])}


@pytest.fixture(scope="session")
def make_run(tmp_path_factory):
    """A factory of runs in which `agents` maps names to success flags. Scenes are round-robin."""

    def write_run(
        agents, name="run", scenes=6, controls=(), stress=(), metadata=(), rows=(), **settings
    ):
        run_directory = tmp_path_factory.mktemp("runs") / name
        names = [f"s{index}" for index in range(scenes)] if isinstance(scenes, int) else scenes
        tiers = settings.get("tiers", TIERS)

        def make_traces(agent, successes, **columns):
            scene_tiers = [
                (names[n % len(names)], tiers[n // len(names) % len(tiers)])
                for n in range(len(successes))
            ]
            return [
                _make_trace(agent, n, successes[n], *scene_tier, **dict(rows), **columns)
                for n, scene_tier in enumerate(scene_tiers)
            ]

        main_traces = [make_traces(agent, successes) for agent, successes in agents.items()]
        parts = {
            "traces": [
                [*map(_add_replay, agent_traces[:1]), *agent_traces[1:]]
                for agent_traces in main_traces
            ],
            "controls": [
                make_traces(agent, successes, control=kind) for agent, kind, successes in controls
            ],
            "stress": [
                make_traces(a, successes, stress=kind, severity=s)
                for a, kind, s, successes in stress
            ],
            "floors": [],
        }
        for part, files in parts.items():
            (run_directory / part).mkdir(parents=True)
            for index, file in enumerate(files):
                run_format.write_traces(run_directory / part / f"{index:02d}.parquet", file)
        square = [[[-2, 0, 1], [2, 0, 1], [2, 0, -4], [-2, 0, -4]]]
        for index, scene in enumerate(names):
            floor = json.dumps({"scene": scene, "polygons": square})
            (run_directory / f"floors/{index}.json").write_text(floor)

        run_metadata = json.loads((FORMAT_1 / "run.json").read_text())
        run_metadata["settings"].update(
            {"tiers": tiers, "scenes": dict.fromkeys(names, ""), **settings}
        )
        specs = {a: {"name": a, "fingerprint": a, "standing": "zero-shot"} for a in agents}
        run_metadata.update({"format_version": 2, "agents": specs, **dict(metadata)})
        (run_directory / "run.json").write_text(json.dumps(run_metadata))
        return run_directory

    return write_run


@pytest.fixture(scope="session")
def robot_run(make_run):
    rows = {"outcome": "timeout", "verdict": "drift", "distances_m": [3, 4], "goal": None}
    settings = {"simulator": "robot", "protocol": {"name": "operator", "radius_m": 1}}
    return make_run({"a": [0]}, rows={**rows, "shortest_path": None}, **settings)


@pytest.fixture
def no_figures(monkeypatch):
    """Skip figure drawing, which dominates a small report's time."""
    monkeypatch.setattr(figures, "draw_figures", lambda *_: [])
