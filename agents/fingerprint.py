"""Identify one version of an agent: its code, its weights and its training data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from policies.training import provenance
from scenes.cache import get_cached_directory, hash_file, hash_values
from scenes.source_code import fingerprint_source

_LARGE_FILE_BYTES = 20_000_000


def fingerprint_agent_source() -> str:
    """Return a hash of the packages from which our agents are built."""
    return fingerprint_source("agents", "policies", "scenes/robot")


def fingerprint_files(files: Iterable[Path]) -> str:
    """Return a hash of the names and contents of `files`, wherever their directory is."""
    hashes = []
    for file in filter(Path.is_file, files):
        is_large = file.stat().st_size > _LARGE_FILE_BYTES
        hashes.append((file.name, fingerprint_weights(file) if is_large else hash_file(file)))
    return hash_values(sorted(hashes))


def fingerprint_weights(path: Path) -> str:
    """Return a hash of the file or directory `path`. It is cached: weights can be many GB."""
    entries = path.rglob("*") if path.is_dir() else [path]
    files = sorted(file for file in entries if file.is_file() and ".git" not in file.parts)
    key = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def write_digest(directory: Path) -> None:
        hashes = [hash_file(file) for file in files]
        (directory / "digest").write_text(hash_values(hashes) if path.is_dir() else hashes[0])

    return (get_cached_directory("weights", key, write_digest) / "digest").read_text()


def get_provenance_fields(training: dict[str, Any]) -> dict[str, Any]:
    """Return the AgentSpec fields that describe a checkpoint's `training` record."""
    return {
        "trained_on": provenance.describe_training_data(training),
        "training_scenes": provenance.get_fingerprints(training),
        "training_domains": provenance.get_domains(training),
    }
