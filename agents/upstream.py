"""Published models, run in a worker process from the user's checkout and weights."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from agents.fingerprint import fingerprint_weights
from agents.options import UpstreamOptions
from agents.process import WORKER_SOURCE, ProcessAgent
from scenes.cache import hash_file, hash_values
from scenes.common.errors import UserError, require
from scenes.interpreters import find_python
from scenes.robot.profiles import Robot
from scenes.source_code import fingerprint_source


@dataclass(frozen=True)
class _UpstreamSource:
    worker: str  # the adapter, as module:Class
    repository: str
    marker_file: str  # a file that identifies the checkout
    code: tuple[str, ...]  # the checkout's directories that determine the model's outputs
    weights: tuple[str, ...]  # where upstream's README puts them
    download: str
    spacing_m: float


def _describe_visualnav(worker: str, name: str, *files: str) -> _UpstreamSource:
    return _UpstreamSource(
        f"agents.workers.visualnav:{worker}",
        "https://github.com/robodhruv/visualnav-transformer",
        f"train/config/{name}.yaml",
        ("train/vint_train/models",),
        tuple(f"deployment/model_weights/{file}.pth" for file in (*files, name)),
        f"download {name}'s weights from the link in its README into deployment/model_weights",
        0.12,  # GO Stanford's: indoors, and at 4 Hz nearly the default robot's speed
    )


def _describe_omnivla(worker: str, script: str, hub_name: str, weights: str) -> _UpstreamSource:
    return _UpstreamSource(
        f"agents.workers.omnivla:{worker}",
        "https://github.com/NHirose/OmniVLA",
        f"inference/{script}.py",
        ("inference", "prismatic"),
        (weights,),
        f"git clone https://huggingface.co/NHirose/{hub_name} inside it, with Git LFS",
        0.1,  # as in its inference scripts
    )


UPSTREAM_MODELS = {
    "omnivla": _describe_omnivla("OmniVla", "run_omnivla", "omnivla-original", "omnivla-original"),
    "omnivla_edge": _describe_omnivla(
        "OmniVlaEdge", "model_omnivla_edge", "omnivla-edge", "omnivla-edge/omnivla-edge.pth"
    ),
    "gnm": _describe_visualnav("VisualNav", "gnm", "gnm_large"),
    "vint": _describe_visualnav("VisualNav", "vint"),
    "nomad": _describe_visualnav("Nomad", "nomad"),
}


def start_upstream_agent(
    name: str, options: UpstreamOptions, robot: Robot, timeout_s: float
) -> ProcessAgent:
    model = UPSTREAM_MODELS[name]
    root, weights = _locate_model_files(name, options)
    python = _select_python(options.agent_python, root)
    behaviour: dict[str, Any] = {
        "spacing_m": options.waypoint_spacing or model.spacing_m,
        "view_aspect": robot.half_view[0] / robot.half_view[1],
    }
    locations: dict[str, Any] = {"checkout": str(root), "checkpoint": str(weights)}
    if model.marker_file.endswith(".yaml"):
        behaviour["config"] = _read_config(root, model.marker_file)
        if not behaviour["config"].get("normalize", True):  # it was trained in metres
            behaviour["spacing_m"] = 1.0
    if name == "omnivla":
        locations["heads"] = _find_head_files(weights)
    advice = (
        f". {name} ran in {python}. Set up its environment as {model.repository} describes, "
        "and name that with --agent-python."
    )
    arguments = {**behaviour, **locations, "device": options.device}
    agent = ProcessAgent(name, model.worker, arguments, timeout_s, python, advice)
    files = sorted(file for directory in model.code for file in (root / directory).rglob("*.py"))
    adapter_hash = fingerprint_source(*WORKER_SOURCE, "scenes/robot")
    code_hash = hash_values(adapter_hash, [hash_file(file) for file in files], behaviour)
    weights_hash = fingerprint_weights(weights)
    fingerprint = f"{weights_hash}-{code_hash}"
    agent.spec = replace(agent.spec, fingerprint=fingerprint, checkpoint_hash=weights_hash)
    return agent


def _to_absolute_path(path: str) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # symbolic links are not resolved


def _locate_model_files(name: str, options: UpstreamOptions) -> tuple[Path, Path]:
    """Return the checkout and weights paths. Either implies the other in upstream's layout."""
    model, checkout = UPSTREAM_MODELS[name], options.checkout
    remedy = (
        f"{name} runs from your copy of its code and weights:\n"
        f"  1. git clone {model.repository} and set up its environment\n"
        f"  2. {model.download}\n"
        "  3. add --checkout DIR --agent-python ENVIRONMENT (and --checkpoint, if elsewhere)"
    )
    path = _to_absolute_path(options.checkpoint) if options.checkpoint else None
    require(not path or path.exists(), f"There is no checkpoint at {path}. {remedy}")
    roots = [_to_absolute_path(checkout)] if checkout else list(path.parents) if path else []
    root = next((parent for parent in roots if (parent / model.marker_file).is_file()), None)
    if root is None:
        raise UserError(f"{checkout} holds no {model.marker_file}. " * bool(checkout) + remedy)
    candidates = [root / file for file in model.weights]
    if path:
        candidates = [path / file.name for file in candidates if name != "omnivla"] + [path]
    weights = next(filter(Path.exists, candidates), candidates[0])
    is_valid = weights.exists() and weights.is_dir() == (name == "omnivla")
    require(is_valid, f"There are no weights for {name} at {weights}. {remedy}")
    return root, weights


def _select_python(agent_python: str | None, root: Path) -> str:
    """Return `agent_python`, else a virtual environment's Python in `root`, else this one."""
    if not agent_python:
        return find_python(root / ".venv") or find_python(root / "venv") or sys.executable
    python = find_python(agent_python)
    require(
        python,
        f"--agent-python {agent_python} is neither an interpreter nor an environment directory. "
        "In that environment, `which python` prints the path.",
    )
    return str(python)


def _read_config(root: Path, marker_file: str) -> dict[str, Any]:
    """Merge the defaults, the action bounds and `marker_file`, as upstream's training does."""
    config: dict[str, Any] = {}
    shared_files = "train/config/defaults.yaml", "train/vint_train/data/data_config.yaml"
    for file in (*shared_files, marker_file):
        try:
            config.update(yaml.safe_load((root / file).read_bytes()))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"{root / file} cannot be read ({error}). Restore it.") from error
    return config


def _find_head_files(directory: Path) -> list[str]:
    """Return the action head and pose projector files of the latest step in `directory`."""
    pattern = re.compile(r"action_head--(\d+)_checkpoint\.pt")
    matches = filter(None, map(pattern.fullmatch, os.listdir(directory)))
    step = max((match[1] for match in matches), key=int, default="STEP")
    parts = ("action_head", "pose_projector", "proprio_projector")
    head, *projectors = (directory / f"{part}--{step}_checkpoint.pt" for part in parts)
    files = [head, next((file for file in projectors if file.is_file()), projectors[0])]
    for file in files:
        require(file.is_file(), f"{directory} holds no {file.name}. Download all of OmniVLA.")
    return [str(file) for file in files]
