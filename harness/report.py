"""python -m harness.report"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from harness.cli.command import run_command
from reports.page import PAGE_FILE, write_report
from scenes.cache import hash_values
from scenes.common.errors import require


@dataclass(frozen=True)
class Flags:
    """Write the report of a run, finished or not, or compare several."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Output directories of harness.closed_loop."""
    out: Path | None = None
    """By default the run itself, or for several a directory in runs/ named after them."""
    replay: str | None = None
    """Render this episode_id as a video, instead of writing a report."""
    agent: tuple[str, ...] = ()
    """For a replay: the agents to render. By default all."""
    scenes: str | None = None
    """For a replay: a scene file or a directory of them, if the run's scenes have moved."""
    hm3d_root: Path | None = None
    """For a replay: the HM3D directory, if it has moved."""

    @property
    def output_directory(self) -> Path:
        paths = sorted({str(run.resolve()) for run in self.runs})
        comparison = Path("runs", f"comparison-{hash_values(paths)[:8]}")
        return self.out or (self.runs[0] if len(paths) == 1 else comparison)


def main(flags: Flags) -> None:
    require(flags.runs, "Name at least one run directory, such as runs/navwam-1a2b3c4d.")
    directory, replay_options = flags.output_directory, (flags.agent, flags.scenes, flags.hm3d_root)
    if flags.replay is None:
        require(
            not any(replay_options),
            "--agent, --scenes and --hm3d-root apply only to replays. Add --replay EPISODE.",
        )
        print(write_report(flags.runs, directory), f"\nReport: {directory / PAGE_FILE}", sep="\n")
        return
    from harness.evaluation.replay_video import render_replays  # a report needs no simulator

    render_replays(flags.runs, flags.replay, directory / "replays", *replay_options)


if __name__ == "__main__":
    run_command(Flags, main)
