"""Write a mesh as the Z-up `.glb` that habitat-sim expects."""

import io
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from scenes.files.gltf import HIDDEN_TRIANGLES_KEY
from scenes.files.mesh import FILE_TO_WORLD, Mesh, Texture
from scenes.files.textures import clear_srgb_flag, decode_mip_levels, get_mime_type

_COMPONENTS = {"float32": 5126, "uint32": 5125, "uint16": 5123, "uint8": 5121}
_EXTENSIONS = {"image/x-basis": "GOOGLE_texture_basis", "image/ktx2": "KHR_texture_basisu"}


def write_glb(mesh: Mesh, path: Path) -> None:
    binary, primitives, extensions_used = bytearray(), [], {"KHR_materials_unlit"}
    tables: dict[str, list[Any]] = {}

    def add_entry(table: str, entry: dict[str, Any]) -> int:
        tables.setdefault(table, []).append(entry)
        return len(tables[table]) - 1

    def add_view(data: bytes) -> int:
        view = {"buffer": 0, "byteOffset": len(binary), "byteLength": len(data)}
        binary.extend(data + bytes(-len(data) % 4))
        return add_entry("bufferViews", view)

    def add_accessor(array: np.ndarray, **fields: Any) -> int:
        entry = {
            "bufferView": add_view(array.tobytes()),
            "componentType": _COMPONENTS[array.dtype.name],
            "count": len(array),
            "type": f"VEC{array.shape[1]}" if array.ndim == 2 else "SCALAR",
        }
        return add_entry("accessors", {**entry, **fields})

    def add_primitive(columns: list[np.ndarray], texture: Texture | None) -> None:
        """`columns` are the per-vertex positions, tints and texture coordinates."""
        face_size = columns[0].shape[1]
        vertices = np.concatenate([columns[0] @ FILE_TO_WORLD, *columns[1:]], 2, dtype=np.float32)
        vertices = vertices.reshape(-1, vertices.shape[2])
        row_bytes = vertices.view(f"V{vertices[0].nbytes}").ravel()
        _, unique_rows, indices = np.unique(row_bytes, return_index=True, return_inverse=True)
        positions, tints, uvs = np.split(vertices[unique_rows], [3, 6], axis=1)
        colours = np.full((len(unique_rows), 4), 255, np.uint8)
        colours[:, :3] = np.rint(tints.clip(0, 1) * 255)
        bounds = {"min": positions.min(0).tolist(), "max": positions.max(0).tolist()}
        attributes = {
            "POSITION": add_accessor(positions, **bounds),
            "COLOR_0": add_accessor(colours, normalized=True),
        }
        pbr: dict[str, Any] = {"metallicFactor": 0}
        if texture:
            pbr["baseColorTexture"] = {"index": add_texture(texture)}
            attributes["TEXCOORD_0"] = add_accessor(uvs)
        material = {"pbrMetallicRoughness": pbr, "extensions": {"KHR_materials_unlit": {}}}
        primitive = {
            "attributes": attributes,
            "indices": add_accessor(indices.astype("u2" if len(unique_rows) < 0xFFFF else "u4")),
            "material": add_entry("materials", material),
        }
        primitives.append(primitive if face_size == 3 else {**primitive, "mode": 1})

    def add_texture(texture: Texture) -> int:
        data = clear_srgb_flag(texture.data)
        if get_mime_type(data) == "image/webp":  # which habitat-sim does not read
            Image.fromarray(decode_mip_levels(data)[0]).save(buffer := io.BytesIO(), "PNG")
            data = buffer.getvalue()
        image = add_entry("images", {"bufferView": add_view(data), "mimeType": get_mime_type(data)})
        entry: dict[str, Any] = {"source": image}
        if extension := _EXTENSIONS.get(get_mime_type(data)):
            entry = {"extensions": {extension: entry}}
            extensions_used.add(extension)
        sampler = zip(("wrapS", "wrapT", "magFilter", "minFilter"), texture.wrap + texture.filters)
        return add_entry("textures", {**entry, "sampler": add_entry("samplers", dict(sampler))})

    for texture_id in np.unique(mesh.texture_ids):
        mask = mesh.texture_ids == texture_id
        columns = [mesh.triangles[mask], mesh.tints[mask], mesh.uvs[mask]]
        add_primitive(columns, mesh.textures[texture_id] if texture_id >= 0 else None)
    if len(mesh.lines):
        add_primitive(np.split(mesh.lines, 2, axis=2), None)
    node: dict[str, Any] = {"mesh": 0}
    if len(mesh.hidden_triangles):
        positions = (mesh.hidden_triangles.reshape(-1, 3) @ FILE_TO_WORLD).astype(np.float32)
        node["extras"] = {HIDDEN_TRIANGLES_KEY: add_accessor(positions)}

    document: dict[str, Any] = {
        "asset": {"version": "2.0", "generator": "navwam-harness"},
        "extensionsUsed": sorted(extensions_used),
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [node],
        "meshes": [{"primitives": primitives}],
        "buffers": [{"byteLength": len(binary)}],
        **tables,
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(binary), len(text), b"JSON")
    path.write_bytes(header + text + struct.pack("<I4s", len(binary), b"BIN\0") + binary)
