"""python -m harness.doctor"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.cli.command import run_command
from harness.diagnostics import checks
from scenes.common.errors import UserError


@dataclass(frozen=True)
class Flags:
    """Check this installation, and print the remedy for each fault."""

    hm3d_root: Path | None = None
    """The directory of HM3D's splits. Else $HM3D_ROOT, else data/scene_datasets/hm3d."""
    habitat_python: str | None = None
    """habitat-sim's interpreter or environment, as for the other commands."""


def main(flags: Flags) -> None:
    checks_by_name: dict[str, Callable[[], str]] = {
        "cache": checks.check_cache,
        "houses-v1": checks.check_benchmark,
        "embedded": lambda: checks.check_renderer("embedded"),
        "habitat-sim": checks.check_habitat,
        "torch": checks.check_torch,
        "HM3D": lambda: checks.check_hm3d(flags.hm3d_root),
    }
    faults = []
    for name, check in checks_by_name.items():
        try:
            status, message = "ok", check()
        except checks.NotInstalledError as error:
            status, message = "absent", str(error)
        except UserError as error:
            status, message = "FAULT", str(error)
        except Exception as error:  # a broken library must not hide the other checks
            status, message = "FAULT", f"{error!r}. Reinstall into a new environment."
        faults += [name] * (status == "FAULT")
        print(f"{status:7}{name:13}{message}", flush=True)
    if faults:
        sys.exit(f"Faults in: {', '.join(faults)}.")


if __name__ == "__main__":
    run_command(Flags, main)
