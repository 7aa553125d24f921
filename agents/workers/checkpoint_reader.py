"""Read the tensors of a torch checkpoint without importing or running any code that it names."""

from __future__ import annotations

import pickle
import types
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scenes.common.errors import UserError, require

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("builtins", "set"),
    ("__builtin__", "set"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Placeholder(dict):
    """Replaces every other pickled class and function. It stores state and has no effects."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: Any) -> _Placeholder:
        return self

    append = extend = add = __call__

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED_GLOBALS:
            return super().find_class(module, name)
        return type("Placeholder", (_Placeholder,), {})


def read_tensors(path: str | Path) -> dict[str, torch.Tensor]:
    """Return the state dict in `path`, or that of its `model` entry, which may be a module."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_torchscript = any(name.endswith("/constants.pkl") for name in archive.namelist())
        require(not is_torchscript, f"{path} is a TorchScript program. Give the checkpoint itself.")
        pickle_module = types.SimpleNamespace(__name__=__name__, Unpickler=_RestrictedUnpickler)
        checkpoint = torch.load(path, "cpu", pickle_module=pickle_module, weights_only=False)
        model = checkpoint.get("model", checkpoint)
        tensors = dict(_walk_module(model, "") if "_modules" in model else model)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged or is not a torch checkpoint ({str(error)[:200]}). Download it "
            "again. If it is only a few lines of text, run git lfs pull in its directory."
        ) from error
    return {
        key[len("module.") :] if key.startswith("module.") else key: value
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor)
    }


def _walk_module(module: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, tensor in {**module["_parameters"], **module["_buffers"]}.items():
        if name not in module.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in module["_modules"].items():
        if child is not None:
            yield from _walk_module(child, f"{prefix}{name}.")


def load_weights(model: torch.nn.Module, path: str | Path) -> torch.nn.Module:
    """Return `model` for inference. Unlike upstream's loaders, never leave a layer random."""
    tensors, expected = read_tensors(path), model.state_dict()
    shapes = [{(key, value.shape) for key, value in state.items()} for state in (tensors, expected)]
    mismatched = sorted({key for key, _ in shapes[0] ^ shapes[1]})
    require(
        not mismatched,
        f"{path} does not fit {type(model).__name__}: {len(mismatched)} tensors are missing, "
        f"extra or of another shape, such as {mismatched[:1]}. Use this model's checkpoint.",
    )
    model.load_state_dict(tensors)
    return model.eval()
