"""Error attribution. A machine error ends the job, and a scene error skips that scene."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from agents.core.protocol import RemoteAgentError
from agents.plugins import describe_exception
from harness.jobs.worker import UnitAbortedError, guard_scope
from scenes.cache import get_cache_root, read_cache_limit_bytes
from scenes.common.errors import UserError, require
from scenes.simulators.habitat_client import HabitatStartError

WORKER_DIED_MESSAGE = (
    "A worker died ({}), probably from memory exhaustion or a graphics driver crash. Finished work "
    "is kept: rerun the command with fewer --workers or --sim embedded."
)
_MAX_LISTED_SCENES = 5
_ERRNOS = ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EIO", "ENFILE", "EMFILE")
# Errors are matched as text, because an agent's subprocess or server returns only the message.
_SYSTEM_FAILURE = re.compile(
    "|".join(re.escape(os.strerror(n)) for n in errno.errorcode if errno.errorcode[n] in _ERRNOS)
)
# Messages of torch, CUDA's libraries, JAX, TensorFlow, onnxruntime, NumPy and C++. The last is
# an agent's process terminated by SIGKILL, which is how the kernel reclaims memory.
_OUT_OF_MEMORY = re.compile(
    r"(?:CUDA|HIP|XPU|MPS backend)(?: error:)? out of memory|MemoryError|_STATUS_ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: Out of memory"
    r"|OOM when allocating|(?:can't|Cannot|Failed to) allocate memory|std::bad_alloc"
    r"|died with exit code -9\b",
    re.IGNORECASE,
)
_GPU_FAILURE = re.compile(r"uncorrectable ECC error|CUDA-capable device.* busy or unavailable")


class SceneError(UserError):
    """`scene` cannot be used. The pool records `reason` and continues with the other units."""

    def __init__(self, scene: str, reason: str) -> None:
        super().__init__(scene, reason)
        self.scene, self.reason = scene, reason

    def __str__(self) -> str:
        return self.reason


class MachineMemoryError(UserError):
    """The host or the GPU ran out of memory. A retry, or a smaller batch, may succeed."""


def raise_if_machine_error(error: BaseException) -> None:
    """Raise UserError if a cause of `error` is a machine failure, such as a full disk."""
    causes = _list_causes(error)
    is_remote = any(isinstance(cause, RemoteAgentError) for cause in causes)
    for cause in causes:
        text = f"{type(cause).__name__}: {cause}"
        # Only the socket errors of a remote agent originate on this machine.
        is_local = not is_remote or isinstance(cause, (OSError, MemoryError))
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(text):
            subject = "This machine" if is_local else "The agent's server"
            raise MachineMemoryError(
                f"{subject} ran out of memory: {describe_exception(cause)}. Finished work is "
                "kept. Free some memory or use fewer --workers, and rerun the command."
            ) from error
        if is_local and (_SYSTEM_FAILURE.search(text) or _GPU_FAILURE.search(text)):
            raise UserError(
                f"This machine failed: {describe_exception(cause)}. Finished work is kept. Check "
                "the free disk space and the hardware, and rerun the command."
            ) from error


def _list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and its `__cause__` chain. An implicit `__context__` is not a cause."""
    return [] if error is None else [error, *_list_causes(error.__cause__)]


@contextlib.contextmanager
def attribute_errors_to_scene(scene: str) -> Iterator[None]:
    """Convert an exception or a repeated crash in the block to a SceneError for `scene`."""
    read_cache_limit_bytes()  # an invalid value is not a scene error
    try:
        with guard_scope("scene"):
            yield
    except UnitAbortedError as lost:
        require(not lost.was_killed, WORKER_DIED_MESSAGE.format(f"it {lost}"))
        raise SceneError(scene, f"Opening {scene} failed twice: the worker {lost}.") from lost
    except HabitatStartError:
        raise
    except Exception as error:
        raise_if_machine_error(error)
        if isinstance(error, OSError) and not _is_outside_cache(error.filename):
            raise
        reason = error if isinstance(error, UserError) else f"{scene}: {describe_exception(error)}"
        raise SceneError(scene, str(reason)) from error


def _is_outside_cache(file: str | None) -> bool:
    """Return whether `file` is outside the cache, whose I/O errors are not scene errors."""
    if not isinstance(file, (str, Path)):
        return False
    root = get_cache_root()
    return not (Path(file).is_relative_to(root) or root.is_relative_to(file))


def require_usable_scene(failed_scenes: Mapping[str, str], scene_count: int) -> None:
    if len(failed_scenes) >= scene_count > 0:
        prefix = f"None of the {scene_count} scenes can be used. " * (scene_count > 1)
        raise UserError(prefix + failed_scenes[min(failed_scenes)])


def describe_failed_scenes(failed_scenes: Mapping[str, str]) -> str:
    """Return terminal output for `failed_scenes`, which maps scene names to reasons."""
    lines = [f"  {scene}: {reason}\n" for scene, reason in sorted(failed_scenes.items())]
    if len(lines) > _MAX_LISTED_SCENES:
        lines[_MAX_LISTED_SCENES:] = [f"  and {len(lines) - _MAX_LISTED_SCENES} more\n"]
    title = f"Scenes that failed and were left out: {len(failed_scenes)}\n"
    return title + "".join(lines) if lines else ""
