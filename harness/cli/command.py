"""Parse a command's flags, run it, and report user errors without a traceback."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import tyro

from harness.cli.config_file import read_config_file
from reports.run_format import RunFormatError
from scenes.common.constraints import check_constraints
from scenes.common.errors import UserError, require
from scenes.simulators.habitat_environment import select_habitat_python

_CONFIG_HELP = "A YAML file of 'flag: value' lines. Flags on the command line override it."


def run_command[Flags](flags_class: type[Flags], command: Callable[[Flags], None]) -> None:
    with exit_on_user_error():
        command(prepare_flags(parse_flags(flags_class, sys.argv[1:])))


def parse_flags[Flags](flags_class: type[Flags], arguments: Sequence[str]) -> Flags:
    """Return the flags in `arguments`, whose defaults come from the file that --config names."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", type=Path, action="append", default=[])
    try:
        known, _ = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        raise UserError("--config needs the path of a YAML file.") from None
    require(len(known.config) < 2, "--config is given twice. Merge the files, and keep one.")
    values = read_config_file(known.config[0].expanduser(), flags_class) if known.config else {}
    # The subclass has the file's values as defaults, and lists --config in the help.
    hints = get_type_hints(flags_class, include_extras=True)
    overrides = [(name, hints[name], field(default=value)) for name, value in values.items()]
    config_type = Annotated[Path | None, tyro.conf.arg(help=_CONFIG_HELP, metavar="FILE")]
    parser_class = make_dataclass(
        flags_class.__name__,
        [*overrides, ("config", config_type, field(default=None))],
        bases=(flags_class,),
        frozen=True,
        kw_only=True,
    )
    parsed: Any = tyro.cli(parser_class, args=arguments, description=flags_class.__doc__)
    return flags_class(**{name: value for name, value in vars(parsed).items() if name != "config"})


def prepare_flags[Flags](flags: Flags) -> Flags:
    """Return `flags` after checking their ranges and applying --habitat-python."""
    check_constraints(flags)
    if hasattr(flags, "habitat_python"):
        select_habitat_python(flags.habitat_python)
    return flags


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, RunFormatError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free space.")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
