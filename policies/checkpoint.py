"""Checkpoint files: safetensors whose metadata holds the configuration and training record."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from scenes.common.atomic_io import check_version, write_atomically
from scenes.common.errors import UserError


@dataclass(frozen=True)
class CheckpointFormat:
    metadata_key: str
    version: int
    description: str  # this and `remedy` complete the error message for an unreadable file
    remedy: str

    def write_checkpoint(
        self, path: Path, config: Any, weights: Mapping[str, Tensor], training: dict[str, Any]
    ) -> None:
        record = {"format_version": self.version, "config": asdict(config), "training": training}
        tensors = {name: tensor.contiguous().cpu() for name, tensor in weights.items()}
        with write_atomically(path) as temporary_path:
            temporary_path.touch()
            mode = temporary_path.stat().st_mode  # safetensors makes files owner-only
            try:
                save_file(tensors, temporary_path, {self.metadata_key: json.dumps(record)})
            except SafetensorError as error:
                raise OSError(f"{path} could not be written: {error}") from error
            temporary_path.chmod(mode)

    @contextlib.contextmanager
    def open_checkpoint(self, path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the open file and its record. Loading errors in the block become `UserError`."""
        try:
            with safe_open(path, "pt") as file:
                record = json.loads(file.metadata()[self.metadata_key])
                check_version(record["format_version"], self.version, path)
                yield file, record
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{path} is damaged or is not {self.description} ({error!r:.160}). {self.remedy}"
            ) from error
