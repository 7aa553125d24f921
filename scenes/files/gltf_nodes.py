"""The node hierarchy of a glTF file: which meshes are drawn, and where."""

from typing import NamedTuple

import numpy as np

from scenes.common.errors import require
from scenes.files.gltf import BASIS_EXTENSIONS, DRACO, MESHOPT, PILLOW_EXTENSIONS, Gltf, Json
from scenes.files.limits import check_triangle_count
from scenes.files.primitives import check_finite, compose_transform
from scenes.files.unsupported import GAUSSIAN_SPLAT, POINT_CLOUD, create_unsupported_error

POINTS, LINES, LINE_LOOP, LINE_STRIP, TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = range(7)
INSTANCING = "EXT_mesh_gpu_instancing"

# They have no effect on a static, unlit view of the default materials.
IGNORED_EXTENSIONS = frozenset(
    """EXT_lights_ies EXT_lights_image_based KHR_animation_pointer KHR_lights_punctual
    KHR_materials_anisotropy KHR_materials_clearcoat KHR_materials_diffuse_transmission
    KHR_materials_dispersion KHR_materials_ior KHR_materials_iridescence KHR_materials_sheen
    KHR_materials_specular KHR_materials_variants KHR_materials_volume KHR_node_hoverability
    KHR_node_selectability KHR_xmp KHR_xmp_json_ld""".split()  # noqa: SIM905
)
_IMPLEMENTED_EXTENSIONS = frozenset(
    [
        *BASIS_EXTENSIONS,
        *PILLOW_EXTENSIONS,
        *MESHOPT,
        DRACO,
        INSTANCING,
        "KHR_materials_emissive_strength",
        "KHR_materials_pbrSpecularGlossiness",
        "KHR_materials_transmission",
        "KHR_materials_unlit",
        "KHR_mesh_quantization",
        "KHR_node_visibility",
        "KHR_texture_transform",
    ]
)


class MeshNode(NamedTuple):
    entry: Json
    primitives: list[Json]  # without points
    transforms: np.ndarray  # (N, 4, 4) from the mesh to the file's frame, one per instance


class SceneGraph:
    """The default scene of a file. The constructor checks its extensions and its triangle count."""

    def __init__(self, gltf: Gltf) -> None:
        self._gltf, self._nodes = gltf, gltf.json.get("nodes", [])
        self._check_required_extensions()
        self.mesh_nodes: list[MeshNode] = []
        self.transforms: dict[int, np.ndarray] = {}  # of every node, in the file's frame
        triangle_count, has_points = 0, False
        pending = [(index, np.eye(4), True) for index in reversed(self._get_root_indices())]
        while pending:
            index, parent_transform, is_visible = pending.pop()
            if index in self.transforms:
                raise ValueError(f"node {index} has two parents")
            node = self._nodes[index]
            extensions = node.get("extensions", {})
            is_visible = is_visible and extensions.get("KHR_node_visibility", {}).get(
                "visible", True
            )
            transform = self.transforms[index] = parent_transform @ _get_local_transform(node)
            pending += [(i, transform, is_visible) for i in reversed(node.get("children", []))]
            if not (is_visible and "mesh" in node):
                continue
            entries = gltf.json["meshes"][node["mesh"]]["primitives"]
            has_points |= any(entry.get("mode") == POINTS for entry in entries)
            primitives = [
                p for p in entries if p.get("mode") != POINTS and "POSITION" in p["attributes"]
            ]
            attributes = extensions.get(INSTANCING, {}).get("attributes", {})
            instance_count = max(map(self._get_row_count, attributes.values()), default=1)
            triangle_count += instance_count * sum(map(self._count_triangles, primitives))
            check_triangle_count(gltf.path, triangle_count)
            if primitives:
                transforms = transform @ self._read_instance_transforms(attributes)
                self.mesh_nodes.append(MeshNode(node, primitives, transforms))
        if has_points and not self.mesh_nodes:
            is_splat = "KHR_gaussian_splatting" in gltf.json.get("extensionsUsed", [])
            raise create_unsupported_error(gltf.path, GAUSSIAN_SPLAT if is_splat else POINT_CLOUD)
        if not self.mesh_nodes:
            raise ValueError("it has no triangles")

    def estimate_centre(self) -> np.ndarray:
        """Return the median of the primitives' centres, in the file's frame, from their bounds."""
        centres = []
        for node in self.mesh_nodes:
            for primitive in node.primitives:
                accessor = self._gltf.json["accessors"][primitive["attributes"]["POSITION"]]
                bounds = [accessor.get(key, [0, 0, 0]) for key in ("min", "max")]
                centre = np.mean(bounds, 0) * (not accessor.get("normalized"))
                centres.append(node.transforms[:, :3, :3] @ centre + node.transforms[:, :3, 3])
        return check_finite(np.median(np.concatenate(centres), 0))

    def _check_required_extensions(self) -> None:
        required = {*self._gltf.json.get("extensionsRequired", [])}
        if "KHR_gaussian_splatting" in required:
            raise create_unsupported_error(self._gltf.path, GAUSSIAN_SPLAT)
        unsupported = sorted(required - _IMPLEMENTED_EXTENSIONS - IGNORED_EXTENSIONS)
        require(
            not unsupported,
            f"{self._gltf.path} requires the unsupported glTF extension {', '.join(unsupported)}. "
            "Export it as a .glb without that extension.",
        )

    def _get_root_indices(self) -> list[int]:
        if scenes := self._gltf.json.get("scenes"):
            return scenes[self._gltf.json.get("scene", 0)].get("nodes", [])
        children = {index for node in self._nodes for index in node.get("children", [])}
        return [index for index in range(len(self._nodes)) if index not in children]

    def _get_row_count(self, accessor_index: int) -> int:
        return max(self._gltf.json["accessors"][accessor_index]["count"], 1)

    def _count_triangles(self, primitive: Json) -> int:
        count = self._get_row_count(primitive.get("indices", primitive["attributes"]["POSITION"]))
        return max(count // 3, 1) if primitive.get("mode", TRIANGLES) == TRIANGLES else count

    def _read_instance_transforms(self, attributes: Json) -> np.ndarray:
        names = [name for name in ("TRANSLATION", "ROTATION", "SCALE") if name in attributes]
        arrays = {name.lower(): self._gltf.read_accessor(attributes[name]) for name in names}
        return compose_transform(**arrays).reshape(-1, 4, 4) if arrays else np.eye(4)[None]


def _get_local_transform(node: Json) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    fields = {key: node[key] for key in ("translation", "rotation", "scale") if key in node}
    return compose_transform(**fields).reshape(4, 4) if fields else np.eye(4)
