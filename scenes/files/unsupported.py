"""Name valid files of kinds that are not read, with the conversion that makes them readable."""

from pathlib import Path
from typing import NamedTuple

from scenes.common.errors import UserError


class FileKind(NamedTuple):
    description: str
    remedy: str


_CONVERT = "Convert it to .glb, for example by importing it into Blender and exporting glTF 2.0."
_EXPORT = "Export it from the program that wrote it as .glb, .obj or .ply."
_SELECT = "Give --scenes the mesh file or the dataset that it belongs to."

POINT_CLOUD = FileKind(
    "a point cloud",
    "Export a mesh from the scanning software, or reconstruct one with MeshLab or CloudCompare, "
    "and save it as .ply, .obj or .glb.",
)
GAUSSIAN_SPLAT = FileKind(
    "a Gaussian splat", "Export the capture as a textured mesh in .glb, .obj or .ply format."
)
FREE_FORM_SURFACES = FileKind("a model of NURBS surfaces", "Export it as polygons, or as .glb.")
TRIANGLE_STRIPS = FileKind("a PLY file of triangle strips", "Save it from MeshLab as .ply or .glb.")
UNKNOWN = FileKind(
    "not a .glb, .gltf, .obj, .ply or .scene_instance.json file", "Convert it to one of those."
)

_MODEL_SUFFIXES = {
    ".fbx": FileKind("an FBX model", _CONVERT),
    ".usd .usda .usdc .usdz": FileKind("a USD model", _CONVERT),
    ".dae": FileKind("a COLLADA model", "Convert it to .glb, for example with `assimp export`."),
    ".stl": FileKind("an STL model", _CONVERT),
    ".abc": FileKind("an Alembic model", _CONVERT),
    ".blend": FileKind("a Blender project", "Export it from Blender as glTF 2.0 (.glb)."),
    ".3ds .3mf .off .wrl .x3d .vtk .vtp .drc": FileKind("a mesh in another format", _EXPORT),
    ".3dm .c4d .dwg .dxf .ifc .iges .igs .max .rvt .skp .step .stp": FileKind(
        "a CAD model", _EXPORT
    ),
    ".e57 .las .laz .pcd .pts .ptx .xyz .rcp .rcs": POINT_CLOUD,
    ".splat .ksplat .spz .sog": GAUSSIAN_SPLAT,
}
_OTHER_SUFFIXES = {
    ".zip .tar .tar.gz .tgz .7z .rar": FileKind("an archive", "Unpack it, and give its directory."),
    ".sdf .world .urdf .xacro .mjcf": FileKind("a robot simulator's model description", _CONVERT),
    ".mtl .bin .navmesh .object_config.json .ao_config.json .stage_config.json": FileKind(
        "only a part of a scene", _SELECT
    ),
    "scene_dataset_config.json": FileKind(
        "a list of scenes", "Give one of its meshes or .scene_instance.json files."
    ),
    ".json.gz": FileKind("an episode file", "Give it to --episode-file."),
}
_LFS_SIGNATURE = b"version https://git-lfs"


def create_unsupported_error(path: Path, kind: FileKind) -> UserError:
    return UserError(f"{path} is {kind.description}, and is unsupported as a scene. {kind.remedy}")


def find_unsupported_kind(path: Path, models_only: bool = False) -> FileKind | None:
    """Return the kind that the suffix of `path` denotes, or None if the suffix is not listed."""
    kinds = _MODEL_SUFFIXES if models_only else _MODEL_SUFFIXES | _OTHER_SUFFIXES
    name = path.name.lower()
    return next((kind for key, kind in kinds.items() if name.endswith(tuple(key.split()))), None)


def check_signature(path: Path, signature: bytes) -> None:
    """Raise UserError if `signature`, the first bytes of `path`, is that of a Git LFS pointer."""
    if signature.startswith(_LFS_SIGNATURE):
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` to download the file.")
