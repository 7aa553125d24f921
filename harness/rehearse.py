"""python -m harness.rehearse"""

from harness.cli.command import run_command
from harness.deploy.rehearsal import RehearsalConfig as Flags
from harness.deploy.rehearsal import run_rehearsal as main

if __name__ == "__main__":
    run_command(Flags, main)
