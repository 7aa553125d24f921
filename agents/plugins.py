"""Load a user's agent: `package.module:Class`, `file.py:Class`, or an installed entry point."""

import functools
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from agents import user_packages
from agents.core.adapter import SingleEpisodeAdapter, get_signature
from agents.core.protocol import Agent, AgentSpec
from agents.fingerprint import fingerprint_agent_source, fingerprint_files, fingerprint_weights
from agents.options import AgentOptions
from agents.user_files import find_imported_files, record_user_files
from scenes.cache import hash_values
from scenes.common.errors import UserError, require
from scenes.robot.profiles import Robot
from scenes.source_code import PACKAGES

ENTRY_POINT_GROUP = "navwam_harness.agents"
_import_time_files: dict[ModuleType, set[Path]] = {}  # a module is imported once, for many agents


@functools.cache
def find_entry_points() -> dict[str, str]:
    """Return the `module:attribute` target of each installed agent, by lower-case name."""
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name.lower(): f"{entry.module}:{entry.attr}" for entry in entry_points}


def create_plugin_agent(target: str, robot: Robot, options: AgentOptions) -> Agent:
    """Return the agent that `target` constructs. It receives every set option but the timeout."""
    factory, imported_files = _load_factory(target)
    parameters = get_signature(factory).parameters
    values = replace(options, deadline=None).to_dict()
    has_var_keyword = any(param.kind is param.VAR_KEYWORD for param in parameters.values())
    for key in values:
        flag = "--" + key.replace("_", "-")
        require(
            key in parameters or has_var_keyword,
            f"{target} has no parameter {key}. Add one, or give {flag} as AGENT=VALUE.",
        )
    arguments = values | ({"robot": robot} if "robot" in parameters else {})
    with record_user_files() as files:
        agent = instantiate_agent(functools.partial(factory, **arguments), target)
    code_hash = fingerprint_files(imported_files | find_imported_files(None, files))
    path, spec = Path(values.get("checkpoint", "")).expanduser(), agent.spec
    weights_hash = fingerprint_weights(path) if "checkpoint" in values and path.exists() else ""
    hashes = spec.fingerprint, fingerprint_agent_source(), code_hash, weights_hash
    spec = replace(spec, fingerprint=hash_values(*hashes, values))
    if spec.name == target and "checkpoint" in values:  # the agent declares no model name
        spec = replace(spec, name=f"{target.rpartition(':')[2]} from {path.name}")
    agent.spec = replace(spec, checkpoint_hash=spec.checkpoint_hash or weights_hash)
    return agent


def adapt_agent(agent: Any) -> Agent:
    """Return an Agent for a class or an instance, whether single-episode or batched."""
    if isinstance(agent, type):
        return instantiate_agent(agent, agent.__name__)
    return instantiate_agent(lambda: agent, type(agent).__name__)


def instantiate_agent(factory: Callable[[], Any], name: str) -> Agent:
    try:
        agent = factory()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} could not be constructed. {describe_exception(error)}") from error
    require(callable(getattr(agent, "act", None)), f"{name} needs a method act(observation).")
    if isinstance(getattr(agent, "spec", None), AgentSpec):
        return agent
    try:
        return SingleEpisodeAdapter(agent, factory, name)
    except ValueError as error:
        raise UserError(f"{name} cannot be used: {error}.") from error


def describe_exception(error: BaseException) -> str:
    """Return the type and message of `error`, and the source line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    has_source = frames and not frames[-1].filename.startswith("<")
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if has_source else ""
    return f"{type(error).__name__}: {error}{location}"


def _load_factory(target: str) -> tuple[Callable[..., Any], set[Path]]:
    """Return the factory that `target` names, and the user's files on which its module depends."""
    source, _, attribute = target.rpartition(":")
    file = Path(source).expanduser().resolve() if source.endswith(".py") else None
    require(not file or file.is_file(), f"There is no file {source}. Check the path in --agent.")
    name, directories = _locate_module(file) if file else (source, [])
    _extend_import_path(directories)
    try:
        with record_user_files() as files:
            module = user_packages.import_user_module(name)
    except Exception as error:
        raise UserError(
            f"{source} does not import. {describe_exception(error)}\n"
            "Run from its directory, install it, or give the file, as in path/agent.py:Class."
        ) from error
    origin = getattr(module, "__file__", None)
    require(
        not file or (origin and Path(origin).resolve() == file),
        f"Python already has a module named {module.__name__}. Rename {source}.",
    )
    try:
        factory: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        factory = None
    require(callable(factory), f"{origin or source} has no class or function '{attribute}'.")
    package = name.partition(".")[0]
    user_spec = user_packages.find_user_spec(package)
    spec = user_spec if package in PACKAGES else sys.modules[package].__spec__
    files = _import_time_files.setdefault(module, files | ({Path(origin)} if origin else set()))
    return factory, find_imported_files(spec, files)


def _locate_module(file: Path) -> tuple[str, list[str]]:
    """Return the dotted name of `file`, and the directories from which it may import."""
    names, root = [file.stem], file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names, root = [root.name, *names], root.parent
    if names[0] in PACKAGES and user_packages.is_project_root(root):
        return file.stem, [str(file.parent)]
    directories = [root, file.parent, *[root.parent] * (root.name in PACKAGES)]
    return ".".join(names), list(map(str, directories))


def _extend_import_path(directories: list[str]) -> None:
    """Put the working directory first on sys.path, as `python -m` does, and `directories` last."""
    working_directory = os.getcwd()
    user_packages.expose_user_packages([*directories, working_directory, *sys.path])
    sys.path[:] = dict.fromkeys([working_directory, *sys.path, *directories])
