"""navwam-harness COMMAND, which is python -m harness.COMMAND."""

import difflib
import os
import subprocess
import sys
from importlib import metadata

COMMANDS = {
    "closed_loop": "Drive agents to goal images, and write a report",
    "route_sweeps": "Plot route success against length, spacing and people",
    "report": "Compare runs, and render replays",
    "inspect_scene": "Draw a scene, and print its placement, navmesh and tiers",
    "episodes": "Export episodes for habitat-lab",
    "generate": "Record expert trajectories",
    "export_data": "Write a dataset in GNM's or LeRobot's format",
    "train": "Train a model on trajectories",
    "practise": "Train the scout baseline's denoiser by DAgger",
    "ablation": "Run the paper's ablation",
    "offline": "Score agents on recorded trajectories",
    "check_agent": "Test an agent for common mistakes",
    "serve": "Serve an agent over a websocket",
    "export": "Export a policy as a robot bundle",
    "rehearse": "Run a bundle on a simulated robot",
    "trials": "Run and record trials on a robot",
    "import_bags": "Convert ROS bags to a dataset",
    "import_route": "Convert a ROS bag to a route for a robot",
    "doctor": "Check the installation",
    "bench": "Measure speed, beside Habitat",
    "diagnostics.backbone": "Measure a model's inference and training cost",
    "diagnostics.foresight": "Score a policy's predicted views and values",
}


def format_usage() -> str:
    width = max(map(len, COMMANDS))
    lines = [f"  {name:{width}}  {summary}" for name, summary in COMMANDS.items()]
    header = "usage: navwam-harness COMMAND [FLAGS]\n\nEach command has --help.\n"
    return "\n".join([header, *lines])


def main() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h", "help"):
        print(format_usage())
        return
    if name == "--version":
        print(metadata.version("navwam-harness"))
        return
    command = name.replace("-", "_")
    if command not in COMMANDS:
        matches = difflib.get_close_matches(command, COMMANDS, 1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        sys.exit(f"error: unknown command '{name}'.{hint}\n{format_usage()}")
    # A new interpreter, because spawned workers import the main module. -P lets the command run
    # in a directory that has its own harness package.
    arguments = [sys.executable, "-P", "-m", f"harness.{command}", *flags]
    if sys.platform == "win32":
        sys.exit(subprocess.call(arguments))
    os.execv(sys.executable, arguments)


if __name__ == "__main__":
    main()
