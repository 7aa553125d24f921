"""Return freed memory to the operating system."""

import ctypes
import platform


def trim_heap() -> None:
    """Release the free blocks that glibc's allocator retains, which count as resident memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
