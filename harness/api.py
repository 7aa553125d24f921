"""`harness.evaluate`: the closed_loop command as a function, which also takes live agents."""

import contextlib
import inspect
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

import reports
from agents.process_state import preserve_random_state
from harness.cli.command import prepare_flags
from harness.cli.config_file import read_config_file
from harness.cli.flag_values import convert_flag_value, describe_flag_names
from harness.closed_loop import Flags, create_job, open_report
from harness.evaluation.closed_loop.caller_pool import CallerExecutionConfig
from harness.evaluation.closed_loop.job import run_evaluation
from scenes.common.errors import UserError, require
from scenes.simulators.habitat_environment import PYTHON_VARIABLE

__all__ = ["UserError", "evaluate"]

_FLAG_FIELDS = {field.name: field for field in fields(Flags) if field.name != "agent"}
_evaluation_lock = threading.RLock()  # a process has one agent cache and one open scene


def evaluate(
    agents: Mapping[str, Any] | Sequence[str] | str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> pd.DataFrame:
    """Evaluate `agents` in closed loop, write a run directory, and return `reports.load` of it.

    `agents` maps names to agents: each an object, a class or a value of --agent. A list holds
    values of --agent. `flags` are those of `python -m harness.closed_loop`, and override the YAML
    file `config`. The result's `attrs["run_directory"]` is the directory. Invalid input and an
    agent that keeps failing raise UserError.
    """
    values = read_config_file(Path(config).expanduser(), Flags) if config is not None else {}
    values |= _convert_keywords(flags)
    sources = None if agents is None else _name_agents(agents)
    if sources:
        values["agent"] = tuple(sources)
    robot = values.pop("robot", None)  # a `Robot` is not a valid value of the flag
    with _evaluation_lock, preserve_random_state(), _preserve_variable(PYTHON_VARIABLE):
        checked_flags = replace(prepare_flags(Flags(**values)), robot=robot)
        job, execution = create_job(checked_flags, sources)
        result = run_evaluation(job, CallerExecutionConfig(**vars(execution), agents=job.agents))
    if result and checked_flags.open:
        open_report(result[0])
    table = reports.load(job.directory)
    table.attrs["run_directory"] = str(job.directory)
    return table


def _convert_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(keywords.keys() - _FLAG_FIELDS.keys()):
        remedy = describe_flag_names(name, [*_FLAG_FIELDS, "agents"])
        raise TypeError(f"evaluate() got an unexpected keyword argument '{name}'. {remedy}")
    return {
        name: value if name == "robot" else convert_flag_value(Flags, name, value)
        for name, value in keywords.items()
        if value is not None
    }


def _name_agents(agents: Any) -> dict[str, Any]:
    """Return the object, class or value of --agent for each name."""
    if not isinstance(agents, Mapping):
        names = list(agents) if isinstance(agents, list | tuple) else [agents]
        require(
            all(isinstance(name, str) for name in names),
            "An agent that is an object needs a name. Give agents as {'mine': agent}.",
        )
        agents = dict(zip(names, names))
    require(agents, "agents is empty. Give at least one, such as {'mine': agent}.")
    for name in agents:
        require(
            isinstance(name, str) and name.strip(),
            f"agents has the key {name!r:.80}. Name each agent with a non-empty string.",
        )
    return dict(agents)


@contextlib.contextmanager
def _preserve_variable(name: str) -> Iterator[None]:
    previous = os.environ.get(name)
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if previous is None else {name: previous})


def _build_signature() -> inspect.Signature:
    """Return the signature of `evaluate` with every flag, for `help` and for completion."""
    signature, kind = inspect.signature(evaluate), inspect.Parameter.KEYWORD_ONLY
    flags = [inspect.Parameter(name, kind, default=f.default) for name, f in _FLAG_FIELDS.items()]
    return signature.replace(parameters=[*[*signature.parameters.values()][:-1], *flags])


vars(evaluate)["__signature__"] = _build_signature()
