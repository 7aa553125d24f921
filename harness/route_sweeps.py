"""python -m harness.route_sweeps: plot route success against three variables."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

from harness import closed_loop
from harness.cli.command import run_command
from harness.evaluation.closed_loop.job import run_evaluation
from harness.task.routes import TaskName
from reports.route_figure import draw_route_figure
from scenes.common.errors import require


@dataclass(frozen=True)
class Flags(closed_loop.Flags):
    """Run each agent on routes, in its own directory under --out, and plot success against route
    length and each stress condition. The other flags are those of harness.closed_loop."""

    task: TaskName = "route"
    stress: tuple[str, ...] | None = ("subgoal_spacing=2,4", "people=2,5")
    out: Path | None = Path("runs/routes")
    figure: Path | None = None
    """The SVG, PDF or PNG file to write. By default routes.svg under --out."""
    include: tuple[Path, ...] = ()
    """Finished runs of the same routes, to plot without running them again."""


def run_sweeps(flags: Flags) -> Path:
    """Run or resume each agent's job, and return the path of the figure."""
    require(flags.task == "route" and not flags.shard, "Drop --task and --shard.")
    root, directories = flags.out or Path(), list(flags.include)
    job_flags = closed_loop.Flags(
        **{f.name: getattr(flags, f.name) for f in fields(closed_loop.Flags)}
    )
    job, execution = closed_loop.create_job(job_flags)
    for agent in job.agents:
        directories.append(root / re.sub(r"[^\w.@-]+", "_", agent.name))
        if result := run_evaluation(replace(job, agents=[agent], out=directories[-1]), execution):
            print(result[1])
    path = flags.figure or root / "routes.svg"
    draw_route_figure(directories, path)
    return path


def main(flags: Flags) -> None:
    print(f"Figure: {run_sweeps(flags)}")


if __name__ == "__main__":
    run_command(Flags, main)
