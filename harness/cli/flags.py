"""The flags that select scenes, a simulator, a robot and the machines that run a job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.sharding import Shard
from scenes.files.placement import PlacementOverrides


@dataclass(frozen=True)
class SceneFlags:
    scenes: str | None = None
    """houses (generated), houses-v1, hm3d, a scene file, a directory, a dataset config or a house
    specification (.yaml)."""
    up: str | None = None
    """The axis that points up in the scene files, such as y or z, where that is ambiguous."""
    scale: float | None = None
    """Metres per unit of the scene files, such as 0.001, where that is ambiguous."""
    scene_config: Path | None = None
    """A scene_dataset_config.json. Default: one in a parent directory that lists the scene."""
    hm3d_root: Path | None = None
    """The directory of HM3D's splits. Else $HM3D_ROOT, else data/scene_datasets/hm3d."""
    sim: Literal["habitat", "embedded", "embedded-gpu"] | None = None
    """By default habitat-sim if its environment is found, and otherwise the embedded simulator."""
    habitat_python: str | None = None
    """habitat-sim's interpreter or environment. Else $NAVWAM_HABITAT_PYTHON, else the conda
    environment that environment.yml creates."""
    robot: str | None = None
    """diablo, habitat, habitat-instance or a YAML file. By default diablo, or the one that an
    episode file was made for."""

    @property
    def placement_overrides(self) -> PlacementOverrides:
        return PlacementOverrides(
            self.up, self.scale, self.scene_config and self.scene_config.absolute()
        )


@dataclass(frozen=True)
class SimulationFlags(SceneFlags):
    seed: int = 0
    workers: int | None = None
    """The number of worker processes. By default one per core, as memory allows."""
    out: Path | None = None
    """The output directory, by default named after the settings. An unfinished job resumes."""


@dataclass(frozen=True)
class ClusterFlags:
    ray: str | None = None
    """Run on the Ray cluster whose head is at HOST:PORT, or auto. Its nodes share the files."""
    shard: str | None = None
    """I/N: run one of N parts of the job, as in a Slurm array. The last to finish finalizes it."""

    def create_execution_config(self, workers: int | None) -> ExecutionConfig:
        return ExecutionConfig(workers, self.ray, Shard.parse(self.shard))
