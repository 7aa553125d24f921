"""Size limits of scene files. Readers check them from headers, before decoding."""

from pathlib import Path

from scenes.common.errors import require

MAX_FILE_BYTES = 2_000_000_000
MAX_TRIANGLES = 20_000_000
MAX_VERTICES = 3 * MAX_TRIANGLES
MAX_TEXTURE_PX = 16_384
MAX_TEXELS = 2_000_000_000


def check_file_size(path: Path) -> int:
    """Return the size of `path` in bytes."""
    size_bytes = path.stat().st_size
    require(size_bytes <= MAX_FILE_BYTES, f"{path} is over the limit of 2 GB. Simplify it.")
    return size_bytes


def check_triangle_count(path: Path, triangle_count: int) -> None:
    require(
        triangle_count <= MAX_TRIANGLES,
        f"{path} is over the limit of {MAX_TRIANGLES:,} triangles. Simplify it.",
    )


def check_texture_size(path: Path, side_px: int, texel_count: int) -> None:
    require(
        side_px <= MAX_TEXTURE_PX and texel_count <= MAX_TEXELS,
        f"{path} is over the limit of {MAX_TEXTURE_PX:,} pixels per texture side, or "
        f"{MAX_TEXELS:,} in total. Downscale its textures.",
    )
