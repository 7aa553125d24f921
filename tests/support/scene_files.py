"""Builders of scene files that are independent of the writer under test."""

import io
import json
import struct

import numpy as np
from PIL import Image

import scenes

# Y-up. It exactly fills the view of the habitat robot at the origin, and faces the camera.
QUAD_POSITIONS = np.array([[-1, 0.25, -1], [1, 0.25, -1], [1, 2.25, -1], [-1, 2.25, -1]], "f4")
QUAD_UVS = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], "f4")
QUAD_INDICES = np.array([0, 1, 2, 0, 2, 3], "u2")
QUADRANT_COLOURS = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]]  # in row-major order
QUADRANT_PIXELS = np.array(QUADRANT_COLOURS, "u1").reshape(2, 2, 3).repeat(8, 0).repeat(8, 1)

_COMPONENT_TYPES = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
_ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


def encode_image(image, image_format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def render_scene(path, backend="embedded", up="y", pose=(0, 0, 0, 0)):
    """Return the view and the depths of the habitat robot."""
    with scenes.open_simulator(path, backend, "habitat", up=up, scale=1) as simulator:
        views, depths_m = simulator.render_with_depth([pose])
    return views[0], depths_m[0]


def sample_quadrants(view):
    return view[56::112, 56::112].reshape(4, -1).astype(int)


class GltfBuilder:
    def __init__(self):
        self.document, self.binary = {"asset": {"version": "2.0"}}, bytearray()

    def add_entry(self, table, entry):
        self.document.setdefault(table, []).append(entry)
        return len(self.document[table]) - 1

    def add_view(self, data):
        view = {"buffer": 0, "byteOffset": len(self.binary), "byteLength": len(data)}
        self.binary += data + bytes(-len(data) % 4)
        return self.add_entry("bufferViews", view)

    def add_accessor(self, values, dtype=None, **fields):
        array = np.asarray(values, dtype or getattr(values, "dtype", "f4"))
        rows = array.reshape(len(array), -1)
        accessor = {
            "bufferView": self.add_view(array.tobytes()),
            "componentType": _COMPONENT_TYPES[array.dtype.str[1:]],
            "count": len(array),
            "type": _ACCESSOR_TYPES[rows.shape[1]],
            "min": rows.min(0).tolist(),
            "max": rows.max(0).tolist(),
        }
        return self.add_entry("accessors", accessor | fields)

    def add_texture(self, image, **sampler):
        """Return a texture reference. `image` is encoded bytes, an array or a Pillow image."""
        data = image if isinstance(image, bytes) else encode_image(image)
        mime_type = "image/jpeg" if data.startswith(b"\xff") else "image/png"
        source = self.add_entry(
            "images", {"bufferView": self.add_view(data), "mimeType": mime_type}
        )
        texture = {"source": source, "sampler": self.add_entry("samplers", sampler)}
        return {"index": self.add_entry("textures", texture)}

    def add_material(self, colour=None, texture=None, **fields):
        pbr = {"baseColorFactor": colour, "baseColorTexture": texture}
        pbr = {key: value for key, value in pbr.items() if value}
        return self.add_entry("materials", {"pbrMetallicRoughness": pbr, **fields})

    def add_mesh(self, material, positions=QUAD_POSITIONS, indices=QUAD_INDICES, **fields):
        """Upper-case `fields` are vertex attributes, and the others are primitive properties."""
        arrays = {"TEXCOORD_0": QUAD_UVS} if len(positions) == 4 else {}
        arrays |= {name: fields.pop(name) for name in list(fields) if name.isupper()}
        arrays["POSITION"] = positions
        primitive = {
            "attributes": {name: self.add_accessor(array) for name, array in arrays.items()},
            "indices": self.add_accessor(indices, "u4"),
            "material": material,
        }
        return self.add_entry("meshes", {"primitives": [primitive | fields]})

    def add_node(self, mesh=None, **fields):
        return self.add_entry("nodes", fields if mesh is None else {"mesh": mesh, **fields})

    def add_quad(self, material, **fields):
        return self.add_node(self.add_mesh(material, **fields))

    def add_backdrop(self):
        """Add a blue quad 2 m from the camera, behind the default quad."""
        positions = QUAD_POSITIONS * np.float32([4, 4, 2]) - np.float32([0, 4, 0])
        self.add_quad(self.add_material([0, 0, 1, 1]), positions=positions)

    def add_box(self, low, high, colour):
        corners = np.array(list(np.ndindex(2, 2, 2)))
        sides = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
        indices = np.array(sides)[:, QUAD_INDICES].ravel()
        positions = np.where(corners, high, low).astype("f4")
        return self.add_quad(self.add_material([*colour, 1]), positions=positions, indices=indices)

    def require_extension(self, name):
        for key in ("extensionsUsed", "extensionsRequired"):
            self.add_entry(key, name)

    def write(self, path, is_z_up=False):
        """Write a .glb, or a .gltf with an external buffer. Return `path`."""
        document = json.loads(json.dumps(self.document))
        children = {child for node in document["nodes"] for child in node.get("children", [])}
        roots = [index for index in range(len(document["nodes"])) if index not in children]
        document.setdefault("scenes", [{"nodes": roots}])
        for scene in document["scenes"] if is_z_up else []:
            document["nodes"].append(
                {"rotation": [0.5**0.5, 0, 0, 0.5**0.5], "children": scene["nodes"]}
            )
            scene["nodes"] = [len(document["nodes"]) - 1]
        document["buffers"] = [{"byteLength": len(self.binary)}]
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".gltf":
            document["buffers"][0]["uri"] = path.with_suffix(".bin").name
            path.with_suffix(".bin").write_bytes(self.binary)
            path.write_text(json.dumps(document))
            return path
        text = json.dumps(document).encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(self.binary), b"BIN\0") + self.binary
        path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
        return path
