"""Run agents in a caller's process, and restore the global state that they change."""

import contextlib
import functools
import gc
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from agents.user_packages import is_user_file


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch after the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Use one thread in torch, OpenMP and BLAS as a worker does, since sums depend on the count."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(1))
        if torch:
            torch.set_num_threads(1)
        yield


@contextlib.contextmanager
def use_eval_mode(root: object) -> Iterator[None]:
    """Put the torch modules that `root` refers to in eval mode, and then restore each one's."""
    torch = sys.modules.get("torch")
    modules = _find_instances(root, torch.nn.Module) if torch else []
    modules = [module for module in modules if hasattr(module, "training")]  # unless jit-frozen
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False  # `eval()` may be overridden, such as to merge LoRA weights
        yield
    finally:
        for module, mode in zip(modules, modes):
            module.training = mode


def _find_instances(root: object, instance_type: type) -> list[Any]:
    """Return the instances that `root` reaches by attributes, closures and its code's globals."""
    is_user_path = functools.cache(is_user_file)
    visited, pending = {id(root): root}, [root]
    while pending:
        value = pending.pop()
        # `isinstance` would call `__class__`, which a proxy object may override.
        if type(value) is FunctionType:
            children = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if value.__module__ == "__main__" or is_user_path(value.__code__.co_filename):
                children += _list_used_globals(value)
        elif issubclass(type(value), ModuleType):
            children = []
        else:
            children = gc.get_referents(value)
        for child in filter(gc.is_tracked, children):
            if id(child) not in visited:
                visited[id(child)] = child
                pending.append(child)
    return [value for value in visited.values() if issubclass(type(value), instance_type)]


def _list_used_globals(function: FunctionType) -> list[Any]:
    """Return the globals that `function` names, including attributes of imported modules."""
    names = _collect_names(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if type(value) is ModuleType]
    return values + [vars(module).get(name) for module in modules for name in names]


def _collect_names(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested))
