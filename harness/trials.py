"""python -m harness.trials"""

from harness.cli.command import run_command
from harness.deploy.trials import TrialsConfig as Flags
from harness.deploy.trials import run_experiment as main

if __name__ == "__main__":
    run_command(Flags, main)
