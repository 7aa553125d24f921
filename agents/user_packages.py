"""Let a user's code import its own `agents`, `policies` and so on, which are also our names.

Ours keep those names in `sys.modules`. The user's are loaded below a private package, and import
statements in user code are redirected there. A name that the user's package lacks is ours.
"""

import builtins
import functools
import importlib
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from scenes.source_code import PACKAGE_ROOT, PACKAGES

_PRIVATE_PACKAGE = "_user_packages"
_builtin_import = builtins.__import__
_user_specs: dict[str, ModuleSpec] = {}


@functools.cache
def is_user_file(path: str | Path) -> bool:
    """Return whether `path` is outside the standard library, site-packages and our packages."""
    directories: list[str | Path] = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *(PACKAGE_ROOT / name for name in PACKAGES),
    ]
    resolved = Path(path).resolve()
    return not any(resolved.is_relative_to(Path(directory).resolve()) for directory in directories)


def is_project_root(directory: Path) -> bool:
    """Return whether `directory` is a checkout or an installation, even one that is not running."""
    return (directory / "harness/closed_loop.py").is_file() and (directory / "agents/core").is_dir()


def expose_user_packages(directories: Sequence[str]) -> None:
    """Redirect user code's imports to the packages in `directories` that have our names."""
    directories = [directory for directory in directories if not is_project_root(Path(directory))]
    for name in PACKAGES:
        if name not in _user_specs and (spec := PathFinder.find_spec(name, directories)):
            locations = map(Path, spec.submodule_search_locations or ())
            if spec.origin or any(any(location.glob("*.py")) for location in locations):
                importlib.import_module(name)  # ours, before `directories` can shadow it
                _user_specs[name] = spec
    if _user_specs:
        root = ModuleSpec(_PRIVATE_PACKAGE, None, is_package=True)
        sys.modules.setdefault(_PRIVATE_PACKAGE, module_from_spec(root)).__path__ = directories
        if builtins.__import__ is not _redirect_import:
            builtins.__import__ = _redirect_import
            sys.meta_path.insert(0, _AliasImporter())


def find_user_spec(name: str) -> ModuleSpec | None:
    """Return the user's top-level package or module `name`, if it has one of our names."""
    return _user_specs.get(name)


def import_user_module(name: str) -> ModuleType:
    """Return the module `name`, as an import statement in user code would find it."""
    package_name, _, submodule = name.partition(".")
    if package_name not in _user_specs:
        return importlib.import_module(name)
    if f"{_PRIVATE_PACKAGE}.{package_name}" not in sys.modules:
        _load_user_package(package_name)
    is_user_module = not submodule or _has_submodule(_user_specs[package_name], submodule)
    return importlib.import_module(f"{_PRIVATE_PACKAGE}.{name}" if is_user_module else name)


def _load_user_package(package_name: str) -> None:
    name = f"{_PRIVATE_PACKAGE}.{package_name}"
    spec = PathFinder.find_spec(name, sys.modules[_PRIVATE_PACKAGE].__path__)
    assert spec and name not in sys.modules
    package = sys.modules[name] = module_from_spec(spec)
    vars(package)["__getattr__"] = functools.partial(_get_our_attribute, package_name)
    try:
        assert spec.loader
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise


def _get_our_attribute(package_name: str, attribute: str) -> Any:
    if attribute.startswith("__") or _has_submodule(_user_specs[package_name], attribute):
        raise AttributeError(f"module '{package_name}' has no attribute '{attribute}'")
    if _has_submodule(sys.modules[package_name].__spec__, attribute):
        return importlib.import_module(f"{package_name}.{attribute}")
    return getattr(sys.modules[package_name], attribute)


def _has_submodule(package: ModuleSpec | None, relative_name: str) -> bool:
    locations = list((package and package.submodule_search_locations) or ())
    return PathFinder.find_spec(relative_name.partition(".")[0], locations) is not None


def _redirect_import(
    name: str,
    globals: Mapping[str, Any] | None = None,  # the parameters of builtins.__import__
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    package_name = name.partition(".")[0]
    caller = package_name in _user_specs and not level and globals and globals.get("__file__")
    # C code, such as pickle's, passes an empty list and then reads `name` from sys.modules.
    if fromlist == [] or not (caller and is_user_file(caller)):
        return _builtin_import(name, globals, locals, fromlist, level)
    module = import_user_module(name)
    if fromlist:
        return _builtin_import(module.__name__, None, None, fromlist)
    return import_user_module(package_name)


class _AliasImporter(Loader):
    """Finds the user's submodules for `pickle` and `importlib`, unless we have the same name."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package_name, _dot, submodule = name.partition(".")
        is_alias = (
            package_name in _user_specs
            and submodule
            and _has_submodule(_user_specs[package_name], submodule)
            and not _has_submodule(sys.modules[package_name].__spec__, submodule)
        )
        return ModuleSpec(name, self) if is_alias else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_user_module(module.__name__)
