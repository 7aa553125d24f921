"""A simulated robot with its episodes, and the ground-truth distance to the current goal."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bus import Bus, Message
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.watchdog import ARMED
from harness.deploy.simulated_robot import SimulatedBase, SimulatedDiablo
from harness.task.episodes import Episode
from scenes.simulators.base import Simulator

TRIALS_FILE = "trials.yaml"


class SimulationSession:
    """A mission that names a trial resets the robot to that trial's start."""

    def __init__(
        self,
        bus: Bus,
        simulator: Simulator,
        target: str,
        settings: NodeSettings,
        episodes: Sequence[Episode],
    ) -> None:
        self.simulator, self.episodes = simulator, episodes
        self.episode, self._driving, self.quiet = episodes[0], False, False
        self._trials = {f"{e.tier}-{index}": e for index, e in enumerate(episodes, 1)}
        robot_class = SimulatedDiablo if target == "diablo" else SimulatedBase
        self.robot = robot_class(bus, simulator, settings, np.array(self.episode.start))
        topics.subscribe_json(bus, topics.MISSION, self._on_mission)
        topics.subscribe_json(bus, topics.SAFETY, self._on_safety)

    @property
    def distance_m(self) -> float:
        return self.episode.compute_distance_m(self.simulator, self.robot.pose)

    def reset_robot(self, episode: Episode) -> None:
        self.episode, self.robot.pose, self.robot.contacts = episode, np.array(episode.start), 0

    def write_trials(self, directory: Path) -> list[Path]:
        """Write the goal photos and a trial file to `directory`, and return the photos' paths."""
        photos, entries = [], []
        for name, episode in self._trials.items():
            photos.append(directory / f"{name}.png")
            Image.fromarray(episode.render_goal_image(self.simulator)).save(photos[-1])
            distance_m = float(episode.compute_distance_m(self.simulator, episode.start))
            entry = {
                "name": name,
                "start": "its start (the rehearsal moves it there)",
                "goal": photos[-1].name,
                "distance_m": round(distance_m, 2),
                "time_limit_s": episode.time_limit_s,
            }
            entries.append({**entry, "scene": episode.scene, "tier": episode.tier})
        (directory / TRIALS_FILE).write_text(yaml.safe_dump(entries, sort_keys=False), "utf-8")
        return photos

    def _on_mission(self, record: Message) -> None:
        if episode := self._trials.get(str(record.get("trial"))):
            self.reset_robot(episode)

    def _on_safety(self, record: Message) -> None:
        was_driving, self._driving = self._driving, record.get("state") == ARMED
        if was_driving and not (self._driving or self.quiet):
            print(
                f"Stopped {self.distance_m:.2f} m from the goal, after {self.robot.contacts} "
                f"contacts: {record.get('reason')}",
                flush=True,
            )
