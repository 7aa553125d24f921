"""Convert the user's models and photos, once, into a cached library of small assets."""

import functools
import json
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from scenes.cache import get_cached_directory, hash_file, hash_values
from scenes.common.errors import UserError, require
from scenes.files.discovery import find_scene_files
from scenes.files.gltf import translate_parse_errors
from scenes.files.hm3d import get_scene_name, walk_files
from scenes.files.images import check_image_header, decode_image
from scenes.files.limits import check_file_size
from scenes.files.scene_file import READER_VERSION, hash_scene_content, read_mesh
from scenes.houses.realistic.decimation import DecimatedModel, decimate_model
from scenes.houses.realistic.model_placement import classify_model, estimate_transforms
from scenes.houses.realistic.specification import AssetSources
from scenes.robot.images import encode_jpeg

_LIBRARY_VERSION = 2  # increment when the same files give a different library
_MAX_MODEL_TRIANGLES = 2_000_000
_WORKING_PX = 1024  # a larger photo is reduced before any copy is made
_PHOTO_PX = {"surfaces": 256, "paintings": 128}
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tga", ".tif", ".tiff")
# The other maps of a PBR material, as ambientCG, Poly Haven and Substance name them.
_NON_COLOUR_MAP = re.compile(
    r"[_-](normal(gl|dx)?|nor_(gl|dx)|rough(ness)?|disp(lacement)?|ao|ambient_?occlusion|arm"
    r"|metal(ness|lic)|height|bump|opacity|spec(ular)?)([_-]\d+k)?$",
    re.IGNORECASE,
)

type _AssetFiles = dict[str, dict[str, Path]]  # by kind, then by relative path


class ModelInfo(NamedTuple):
    name: str  # such as "green chair"
    role: str  # see `classify_model`
    size_m: tuple[float, float, float]


class AssetLibrary:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        index = json.loads((directory / "index.json").read_text())
        self.models = [ModelInfo(*entry) for entry in index["furniture"]]
        # Lower-case paths, relative to the user's directory.
        self.photo_names: dict[str, list[str]] = {kind: index[kind] for kind in _PHOTO_PX}

    def read_model(self, index: int) -> DecimatedModel:
        """Return the model, with its triangles scaled to the unit cube."""
        with np.load(self._directory / f"furniture{index}.npz") as arrays:
            return DecimatedModel(**arrays)

    def read_photo(self, kind: str, index: int) -> Image.Image:
        return decode_image((self._directory / f"{kind}{index}.jpg").read_bytes()).convert("RGB")


def hash_assets(sources: AssetSources) -> str:
    """Return a hash of the assets' content, relative paths and conversion settings."""
    return _hash_asset_files(sources, _list_asset_files(sources))


def open_library(sources: AssetSources, asset_hash: str) -> AssetLibrary:
    """Return the library whose `hash_assets` is `asset_hash`, building it on a cache miss."""
    write_library = functools.partial(_write_library, sources, asset_hash)
    return AssetLibrary(get_cached_directory("library", asset_hash, write_library))


def _list_asset_files(sources: AssetSources) -> _AssetFiles:
    files_by_kind: _AssetFiles = {kind: {} for kind in ("furniture", *_PHOTO_PX)}
    for kind in files_by_kind:
        if not (directory := getattr(sources, kind)):
            continue
        if kind == "furniture":
            files, expected = find_scene_files(Path(directory)), ".glb, .gltf, .obj or .ply models"
        else:
            files = [file for file in walk_files(Path(directory)) if _is_photo(kind, file)]
            expected = f"colour images ({', '.join(_IMAGE_SUFFIXES)})"
        require(
            files,
            f"The {kind} directory {directory} has no {expected}. Add some, or remove "
            f"'{kind}' from the house specification.",
        )
        files_by_kind[kind] = {file.relative_to(directory).as_posix(): file for file in files}
    return files_by_kind


def _is_photo(kind: str, file: Path) -> bool:
    is_other_map = kind == "surfaces" and _NON_COLOUR_MAP.search(file.stem)
    return file.suffix.lower() in _IMAGE_SUFFIXES and not is_other_map


def _hash_asset_files(sources: AssetSources, files_by_kind: _AssetFiles) -> str:
    def hash_asset(kind: str, file: Path) -> str:
        check_file_size(file)
        return hash_scene_content(file) if kind == "furniture" else hash_file(file)

    hashes = {
        kind: [(name, hash_asset(kind, file)) for name, file in files.items()]
        for kind, files in files_by_kind.items()
    }
    settings = sources.furniture_up, sources.furniture_scale
    return hash_values(hashes, settings, READER_VERSION, _LIBRARY_VERSION)


def _write_library(sources: AssetSources, asset_hash: str, directory: Path) -> None:
    files = _list_asset_files(sources)
    require(
        _hash_asset_files(sources, files) == asset_hash,
        "The furniture or photos have changed since these houses were listed. Restore them, or "
        "start a new run.",
    )
    # Reading the bounds validates every model before the slow conversions start.
    model_files = list(files["furniture"].values())
    bounds = np.array([_read_model_bounds(file) for file in model_files])
    transforms: list[np.ndarray] = []
    if model_files:
        transforms = list(estimate_transforms(model_files, bounds, sources))
    index: dict[str, list[Any]] = {}
    for kind, side_px in _PHOTO_PX.items():
        index[kind] = [name.lower() for name in files[kind]]
        for number, file in enumerate(files[kind].values()):
            (directory / f"{kind}{number}.jpg").write_bytes(_convert_photo(file, side_px))
    index["furniture"] = [
        _write_model(file, to_world, directory / f"furniture{number}.npz")
        for number, (file, to_world) in enumerate(zip(model_files, transforms))
    ]
    (directory / "index.json").write_text(json.dumps(index))


def _read_model_bounds(file: Path) -> tuple[np.ndarray, np.ndarray]:
    triangles = read_mesh(file, np.eye(3)).triangles
    require(
        len(triangles) <= _MAX_MODEL_TRIANGLES,
        f"{file} is over the limit of {_MAX_MODEL_TRIANGLES:,} triangles for a furniture model. "
        "Simplify it, or remove it.",
    )
    return triangles.min((0, 1)), triangles.max((0, 1))


def _write_model(file: Path, to_world: np.ndarray, target: Path) -> ModelInfo:
    mesh = read_mesh(file, to_world)
    low_m, high_m = mesh.triangles.min((0, 1)), mesh.triangles.max((0, 1))
    size_m = (high_m - low_m).clip(1e-3)
    with translate_parse_errors(file):
        model = decimate_model(replace(mesh, triangles=mesh.triangles - low_m))
    unit_triangles = (model.triangles / size_m).clip(0, 1)
    np.savez(target, **model._replace(triangles=unit_triangles)._asdict())
    words = re.findall(r"[^\W\d_]{2,}", get_scene_name(file).lower())
    return ModelInfo(" ".join(words) or "object", classify_model(low_m, high_m), size_m.tolist())


def _convert_photo(file: Path, max_side_px: int) -> bytes:
    """Return `file` as an upright, opaque, square JPEG."""
    try:
        image = decode_image(check_image_header(file.read_bytes(), file))
    except (ValueError, struct.error) as error:
        raise UserError(f"{file} is not a readable image. Replace it or remove it.") from error
    image = ImageOps.exif_transpose(image.reduce(max(min(image.size) // _WORKING_PX, 1)))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    side_px = min(max_side_px, 2 ** (max(image.size) - 1).bit_length())
    return encode_jpeg(np.asarray(opaque.resize((side_px, side_px), reducing_gap=2)))
