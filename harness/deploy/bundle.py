"""Writes the bundle: the ROS 2 package that is copied to the robot."""

import os
import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from agents.core.messages import encode_spec
from agents.core.onnx_agent import FORMAT_VERSION, MANIFEST_FILE, compute_sha256
from agents.names import POLICY_AGENTS, format_agent_label
from agents.registry import AgentConfig, strip_label
from harness.deploy.onboard.settings import read_settings
from harness.versions import get_versions
from scenes.common.atomic_io import write_json
from scenes.common.errors import UserError, require
from scenes.source_code import PACKAGE_ROOT

CODE_DIRECTORY = "code"
_ONBOARD_PACKAGES = (
    "scenes/common",
    "scenes/robot",
    "policies/scout/mapping",
    "agents/core",
    "harness/deploy/onboard",
)
_PROGRAMS = ("supervisor", "policy", "console", "recorder")
_TEMPLATE_NAMES = {
    **{name: name for name in ("package.xml", "CMakeLists.txt", "README.md")},
    "config/params.yaml": "params.yaml",
    "launch/navwam.launch.py": "launch",
    **{f"scripts/{name}": "program" for name in _PROGRAMS},
}
_SERVE_HINT = (
    "Serve it instead, and export a bundle that queries the server:\n"
    "  NAVWAM_API_KEY=KEY python -m harness.serve --agent {} --host 0.0.0.0\n"
    "  python -m harness.export --agent ws://HOST:8000\n"
    "On the robot, set NAVWAM_API_KEYS=ws://HOST:8000=KEY"
)


def write_bundle(agent_config: AgentConfig, target: str, directory: Path) -> None:
    """Write a bundle to the new or empty `directory` atomically, and print a summary."""
    require(
        not directory.exists() or (directory.is_dir() and not any(directory.iterdir())),
        f"{directory} already exists, and may hold parameters that you edited. "
        "Delete it, or change --out.",
    )
    agent, graphs = _export_policy(agent_config)
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "target": target,
        "robot": asdict(agent_config.robot),
        "server": None if graphs else strip_label(agent_config.name),
        "versions": get_versions(),
        **agent,
    }
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory.parent) as temporary:
        staging = Path(temporary, "bundle")
        copy_code(staging / CODE_DIRECTORY)
        for name, graph in graphs.items():
            (staging / name).write_bytes(graph)
        paths = sorted(path for path in staging.rglob("*") if path.is_file())
        manifest["sha256"] = {
            path.relative_to(staging).as_posix(): compute_sha256(path) for path in paths
        }
        _write_package(staging, manifest, agent_config)
        write_json(staging / MANIFEST_FILE, manifest)
        if directory.exists():
            for child in list(staging.iterdir()):
                os.replace(child, directory / child.name)
        else:
            os.replace(staging, directory)
    label = format_agent_label(agent_config.name, manifest["agent"]["name"])
    summary = manifest["server"] or f"{label}, trained on {manifest['agent']['trained_on']}"
    print(f"Exported {summary}\nCopy {directory} to the robot, and follow its README.md.")


def copy_code(directory: Path) -> None:
    """Copy the onboard packages under empty parent packages: the real ones import the simulator."""
    for package in _ONBOARD_PACKAGES:
        (directory / package).mkdir(parents=True)
        for parent in list(Path(package).parents)[:-1]:
            (directory / parent / "__init__.py").touch()
        for source in (PACKAGE_ROOT / package).glob("*.py"):
            shutil.copyfile(source, directory / package / source.name)


def _export_policy(agent_config: AgentConfig) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the agent's manifest entries, and its ONNX graphs by file name."""
    name = strip_label(agent_config.name)
    if "://" in name:
        require(
            re.fullmatch(r"wss?://[\w.:\[\]-]+(/[\w./-]*)?", name),
            f"{name} is not of the form ws://host:port. A key belongs in $NAVWAM_API_KEYS.",
        )
        return {"agent": {"name": agent_config.name[len(name) + 1 :] or "served"}}, {}
    require(
        name.lower() in POLICY_AGENTS and (agent_config.best_of or 1) == 1,
        f"Only {', '.join(POLICY_AGENTS)} export to ONNX, and without --best-of. "
        + _SERVE_HINT.format(name),
    )
    from agents.navwam import NavwamAgent
    from harness.deploy.onnx_export import export_graphs
    from policies.navwam.checkpoint import read_config
    from policies.weights import find_checkpoint, select_checkpoint

    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UserError("Exporting needs onnx: pip install '.[export]'") from error
    path = find_checkpoint(select_checkpoint(name.lower(), agent_config.checkpoint))
    config = read_config(path)
    require(
        config.is_small and config.goal == "image",
        f"{config.name} is too large for the robot, or takes no goal image. "
        + _SERVE_HINT.format(f"{name} --checkpoint {agent_config.checkpoint}"),
    )
    agent = agent_config.create_agent()
    require(isinstance(agent, NavwamAgent), f"{path} is a bundle already. Give its checkpoint.")
    metadata = {"agent": encode_spec(agent.spec), "camera": config.camera}
    return metadata, export_graphs(path, agent_config.sampler_steps, agent_config.robot)


def _write_package(directory: Path, manifest: dict[str, Any], agent_config: AgentConfig) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    release = re.match(r"\d+\.\d+\.\d+", manifest["versions"]["navwam-harness"])
    context = {
        **manifest,
        "graphs": [name for name in manifest["sha256"] if name.endswith(".onnx")],
        "diablo": manifest["target"] == "diablo",
        "s": read_settings({}, agent_config.robot),
        "version": release[0] if release else "0.0.0",
    }
    for name, template in _TEMPLATE_NAMES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(templates.get_template(template).render(context).encode())
    for name in _PROGRAMS:
        (directory / "scripts" / name).chmod(0o755)
