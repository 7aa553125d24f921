"""Decide whether habitat-sim draws a glTF file as `read_mesh` does, or needs a converted copy."""

from scenes.files import gltf_nodes
from scenes.files.alpha_cutout import can_discard
from scenes.files.gltf import Gltf, Json
from scenes.files.gltf_materials import read_material
from scenes.files.gltf_nodes import IGNORED_EXTENSIONS, SceneGraph
from scenes.files.images import needs_conversion
from scenes.files.textures import clear_srgb_flag, get_mime_type

# habitat-sim implements these. It rejects, ignores or misreads the others.
_REQUIRABLE_EXTENSIONS = {
    "GOOGLE_texture_basis",
    "KHR_materials_unlit",
    "KHR_mesh_quantization",
    "KHR_texture_basisu",
    "KHR_texture_transform",
}


def is_drawn_correctly(gltf: Gltf) -> bool:
    document = gltf.json
    if not (gltf.is_binary and gltf.path.suffix == ".glb" and document.get("scenes")):
        return False  # the suffix selects habitat-sim's up axis
    if not (
        _REQUIRABLE_EXTENSIONS.issuperset(document.get("extensionsRequired", []))
        and (_REQUIRABLE_EXTENSIONS | IGNORED_EXTENSIONS).issuperset(_list_extensions(document))
    ):
        return False
    if any("sparse" in entry or "bufferView" not in entry for entry in document["accessors"]):
        return False
    if any("skin" in node.entry for node in SceneGraph(gltf).mesh_nodes):
        return False
    primitives = [entry for mesh in document["meshes"] for entry in mesh["primitives"]]
    return all(_is_primitive_compatible(gltf, entry) for entry in primitives)


def _list_extensions(document: Json) -> set[str]:
    """Return the extensions in use. Some exporters omit them from `extensionsUsed`."""
    entries = (e for key in ("nodes", "textures", "materials") for e in document.get(key, []))
    names = {name for entry in entries for name in entry.get("extensions", {})}
    return names.union(document.get("extensionsUsed", []))


def _is_primitive_compatible(gltf: Gltf, entry: Json) -> bool:
    if "material" not in entry or "targets" in entry or entry.get("mode") == gltf_nodes.POINTS:
        return False
    material, attributes = read_material(gltf, entry["material"]), entry["attributes"]
    if material.is_double_sided or any(material.emissive_colour):
        return False
    if material.alpha_test and can_discard(material.alpha_test, "COLOR_0" in attributes):
        return False
    if not material.base_map:
        return True
    if material.base_map.uv_set or "TEXCOORD_0" not in attributes:
        return False
    return _is_image_compatible(material.base_map.texture.data)


def _is_image_compatible(data: bytes) -> bool:
    is_webp = get_mime_type(data) == "image/webp"
    return not (is_webp or needs_conversion(data)) and clear_srgb_flag(data) == data
