"""Read glTF materials. Properties that only affect lighting are ignored."""

from scenes.common.errors import require
from scenes.files.gltf import Gltf, Json, find_image_index
from scenes.files.images import check_image_header
from scenes.files.mesh import LINEAR, REPEAT, TRILINEAR, Texture
from scenes.files.primitives import (
    BLACK,
    BLEND_CUTOFF,
    AlphaTest,
    Material,
    TextureMap,
    parse_floats,
)


def read_material(gltf: Gltf, index: int) -> Material:
    entry = gltf.json["materials"][index]
    extensions, pbr = entry.get("extensions", {}), entry.get("pbrMetallicRoughness", {})
    factor, texture_info = pbr.get("baseColorFactor", [1] * 4), pbr.get("baseColorTexture")
    if glossy := extensions.get("KHR_materials_pbrSpecularGlossiness"):
        factor, texture_info = glossy.get("diffuseFactor", [1] * 4), glossy.get("diffuseTexture")
    base_map = _read_texture_map(gltf, texture_info)
    *base_colour, alpha = parse_floats([*factor, 1], 4)

    emissive_colour, emissive_map, alpha_test = BLACK, None, None
    if "KHR_materials_unlit" not in extensions:  # which uses only the base colour
        strength = extensions.get("KHR_materials_emissive_strength", {}).get("emissiveStrength", 1)
        emissive_factor = parse_floats(entry.get("emissiveFactor", BLACK), 3)
        emissive_colour = parse_floats([value * strength for value in emissive_factor], 3)
        if any(emissive_colour):
            emissive_map = _read_texture_map(gltf, entry.get("emissiveTexture"))
        alpha_test = _read_transmission(gltf, entry)
    if not alpha_test and entry.get("alphaMode") == "MASK":
        cutoff = float(entry.get("alphaCutoff", 0.5))
        alpha_test = AlphaTest(alpha, base_map, cutoff=cutoff, is_solid=False)
    elif not alpha_test and entry.get("alphaMode") == "BLEND":
        alpha_test = AlphaTest(alpha, base_map)
    is_double_sided = bool(entry.get("doubleSided"))
    return Material(
        tuple(base_colour), base_map, emissive_colour, emissive_map, alpha_test, is_double_sided
    )


def _read_transmission(gltf: Gltf, entry: Json) -> AlphaTest | None:
    """Return the test that omits the clear glass of material `entry`, or None if it has none."""
    transmission = entry.get("extensions", {}).get("KHR_materials_transmission", {})
    pbr = entry.get("pbrMetallicRoughness", {})
    metallic = 0 if "metallicRoughnessTexture" in pbr else pbr.get("metallicFactor", 1)
    factor = float(transmission.get("transmissionFactor", 0) * (1 - metallic))  # metal is opaque
    if factor < BLEND_CUTOFF:
        return None
    texture_map = _read_texture_map(gltf, transmission.get("transmissionTexture"))
    return AlphaTest(factor, texture_map, "transmission")


def _read_texture_map(gltf: Gltf, texture_info: Json | None) -> TextureMap | None:
    if not texture_info:
        return None
    entry = gltf.json["textures"][texture_info["index"]]
    if (image_index := find_image_index(entry)) is None:
        require(
            not entry.get("extensions"),
            f"{gltf.path} has a texture in the unsupported format of the extension "
            f"{', '.join(entry.get('extensions', []))}. Export it with PNG or JPEG textures.",
        )
        return None
    sampler = gltf.json["samplers"][entry["sampler"]] if "sampler" in entry else {}
    wrap = int(sampler.get("wrapS", REPEAT)), int(sampler.get("wrapT", REPEAT))
    filters = int(sampler.get("magFilter", LINEAR)), int(sampler.get("minFilter", TRILINEAR))
    if not all(0 < mode < 1 << 16 for mode in wrap + filters):
        raise ValueError("a sampler has an unknown mode")
    transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
    return TextureMap(
        Texture(check_image_header(gltf.read_image(image_index), gltf.path), wrap, filters),
        uv_set=int(transform.get("texCoord", texture_info.get("texCoord", 0))),
        offset=parse_floats(transform.get("offset", [0, 0]), 2),
        rotation_rad=float(transform.get("rotation", 0)),
        scale=parse_floats(transform.get("scale", [1, 1]), 2),
    )
