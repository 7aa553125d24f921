"""The glTF container, `.glb` or `.gltf`: its JSON, buffers, arrays and images."""

import base64
import contextlib
import json
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from scenes.common.errors import UserError, require
from scenes.files.limits import MAX_FILE_BYTES, MAX_VERTICES, check_file_size

MESHOPT = ("EXT_meshopt_compression", "KHR_meshopt_compression")
DRACO = "KHR_draco_mesh_compression"
BASIS_EXTENSIONS = ("GOOGLE_texture_basis", "KHR_texture_basisu")
PILLOW_EXTENSIONS = ("EXT_texture_webp", "EXT_texture_avif", "MSFT_texture_dds")
# In a node's extras, the accessor of `Mesh.hidden_triangles`. Other programs ignore it.
HIDDEN_TRIANGLES_KEY = "navwam_hidden_triangles"

_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_JSON_ERRORS = (LookupError, TypeError, AttributeError, RecursionError)  # an unexpected structure

Json = dict[str, Any]


def create_damaged_file_error(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Download or export it again.")


@contextlib.contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that parsing a malformed file raises to a UserError naming `path`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (*_JSON_ERRORS, ValueError, ArithmeticError, struct.error) as error:
        cause = repr(error) if isinstance(error, KeyError) else error
        raise create_damaged_file_error(path, cause) from error


class Gltf:
    """Use within `translate_parse_errors`. The constructor reads only the JSON."""

    def __init__(self, path: Path) -> None:
        self.path, size_bytes = path, check_file_size(path)
        with path.open("rb") as file:
            header = file.read(20)
            self.is_binary = header.startswith(b"glTF")
            if self.is_binary:
                version, total_bytes, self._json_bytes = struct.unpack_from("<III", header, 4)
                require(version == 2, f"{path} is glTF version {version}. Export it as glTF 2.0.")
                if max(total_bytes, self._json_bytes) > size_bytes:
                    raise ValueError(
                        f"only {size_bytes:,} of its {total_bytes:,} bytes are present"
                    )
                self.json = json.loads(file.read(self._json_bytes))
            elif path.suffix.lower() == ".gltf":
                self.json = json.loads(header + file.read())
                version = str(self.json["asset"]["version"])
                require(
                    version[:1] == "2", f"{path} is glTF version {version}. Export it as glTF 2.0."
                )
            else:
                raise ValueError("it is not a binary glTF file")
        self._images: dict[int, bytes] = {}
        self._buffers: dict[int, memoryview] = {}
        self._decoded_views: dict[int, memoryview] = {}

    @cached_property
    def linked_files(self) -> list[Path]:
        uris = [e.get("uri") for key in ("buffers", "images") for e in self.json.get(key, [])]
        paths = [self._resolve_uri(uri) for uri in uris if uri and not uri.startswith("data:")]
        return [path for path in paths if path.is_file()]  # _read_uri reports missing files

    @property
    def has_basis_textures(self) -> bool:
        # Habitat's converter omits extensionsUsed, so inspect the textures themselves.
        return any(find_extension(t, BASIS_EXTENSIONS[:1]) for t in self.json.get("textures", []))

    def read_accessor(self, index: int, decoded: np.ndarray | None = None) -> np.ndarray:
        """Return a (count, width) array. `decoded` supplies the values of a compressed accessor."""
        accessor = self.json["accessors"][index]
        dtype = np.dtype(_COMPONENTS[accessor["componentType"]])
        shape = (accessor["count"], _WIDTHS[accessor["type"]])
        if shape[0] > MAX_VERTICES:
            raise ValueError(f"an array has over {MAX_VERTICES:,} rows")
        array = self._read_array(accessor, shape, dtype) if decoded is None else decoded
        if sparse := accessor.get("sparse"):
            indices, count, array = sparse["indices"], sparse["count"], array.copy()
            index_dtype = np.dtype(_COMPONENTS[indices["componentType"]])
            rows = self._read_array(indices, (count, 1), index_dtype)
            array[rows[:, 0]] = self._read_array(sparse["values"], (count, shape[1]), dtype)
        return np.maximum(array / np.iinfo(dtype).max, -1) if accessor.get("normalized") else array

    def _read_array(self, entry: Json, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        if "bufferView" not in entry:
            return np.broadcast_to(np.zeros((), dtype), shape)
        index, offset = entry["bufferView"], entry.get("byteOffset", 0)
        stride = self.json["bufferViews"][index].get("byteStride") or dtype.itemsize * shape[1]
        data = self.read_buffer_view(index)
        # NumPy checks this too, but not against an empty buffer.
        if min(offset, stride) < 0 or offset + (shape[0] - 1) * stride >= len(data):
            raise ValueError("an array extends beyond its buffer")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))

    def read_buffer_view(self, index: int) -> memoryview:
        view = self.json["bufferViews"][index]
        compressed = find_extension(view, MESHOPT)
        if not compressed:
            return self._slice_buffer(view)
        if index not in self._decoded_views:
            self._decoded_views[index] = self._decode_meshopt(compressed)
        return self._decoded_views[index]

    def _slice_buffer(self, view: Json) -> memoryview:
        index, start = view["buffer"], view.get("byteOffset", 0)
        if index not in self._buffers:
            uri = self.json["buffers"][index].get("uri")
            if not (uri or self.is_binary):
                raise ValueError(f"buffer {index} has no uri")
            data = self._read_uri(uri) if uri else self.path.read_bytes()
            self._buffers[index] = memoryview(data)[0 if uri else 28 + self._json_bytes :]
        return self._buffers[index][start : start + view["byteLength"]]

    def _decode_meshopt(self, compressed: Json) -> memoryview:
        import meshopt

        count, stride = compressed["count"], compressed["byteStride"]
        if not 0 < count * stride <= MAX_FILE_BYTES:
            raise ValueError("a compressed buffer has an invalid size")
        data, mode = bytes(self._slice_buffer(compressed)), compressed["mode"]
        try:
            rows = meshopt.decode_gltf_buffer(data, count, stride, mode, compressed.get("filter"))
        except RuntimeError as error:
            raise ValueError(error) from error
        return memoryview(rows.tobytes())

    def read_image(self, index: int) -> bytes:
        if index not in self._images:
            image = self.json["images"][index]
            if "uri" in image:
                self._images[index] = self._read_uri(image["uri"])
            else:
                self._images[index] = bytes(self.read_buffer_view(image["bufferView"]))
        return self._images[index]

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            header, _, payload = uri.partition(",")
            data = unquote_to_bytes(payload)
            return base64.b64decode(data) if header.endswith(";base64") else data
        path = self._resolve_uri(uri)
        require(path.is_file(), f"{self.path} needs {path}. Restore or embed that file.")
        check_file_size(path)
        return path.read_bytes()

    def _resolve_uri(self, uri: str) -> Path:
        relative_path = Path(unquote(uri).replace("\\", "/"))
        require(
            not relative_path.is_absolute() and ".." not in relative_path.parts and ":" not in uri,
            f"{self.path} refers to {uri}, outside its directory. Embed that file in the export.",
        )
        return self.path.parent / relative_path


def find_extension(entry: Json, names: tuple[str, ...]) -> Any:
    extensions = entry.get("extensions", {})
    return next((extensions[name] for name in names if name in extensions), None)


def find_image_index(texture: Json) -> int | None:
    """Return the image of `texture`, or None if it has none in a supported format."""
    source = find_extension(texture, (*BASIS_EXTENSIONS, PILLOW_EXTENSIONS[0])) or texture
    if "source" not in source:
        source = find_extension(texture, PILLOW_EXTENSIONS) or source
    return source.get("source")
