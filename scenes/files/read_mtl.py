"""Read the MTL material libraries of an OBJ file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scenes.files.gltf import translate_parse_errors
from scenes.files.limits import check_file_size
from scenes.files.linked_files import find_linked_file, read_linked_image
from scenes.files.mesh import CLAMP, REPEAT, Texture
from scenes.files.primitives import (
    BLACK,
    WHITE,
    AlphaTest,
    Colour,
    Material,
    TextureMap,
    parse_floats,
)

_MAP_KEYWORDS = ("map_kd", "map_ka", "map_ke", "map_d")
_NUMBER = r"\s+[-+]?[\d.]+(?:[eE][-+]?\d+)?(?=\s)"
_MAP_OPTION = re.compile(
    rf"-(o|s|t|mm)((?:{_NUMBER}){{1,3}})\s+"
    r"|-(blendu|blendv|bm|boost|cc|clamp|imfchan|texres|type)\s+(\S+)\s+"
)


class MtlEntry(NamedTuple):
    """One material's statements. trimesh's MTL parser drops map options and missing textures."""

    library: Path
    scene_directory: Path
    statements: dict[str, str]  # by lower-case keyword

    def list_texture_files(self) -> list[Path]:
        values = filter(None, map(self.statements.get, _MAP_KEYWORDS))
        directories = self.library.parent, self.scene_directory
        paths = (find_linked_file(_parse_map(value)[0], *directories) for value in values)
        return list(filter(None, paths))

    def read_material(self) -> Material:
        with translate_parse_errors(self.library):
            base_map = self._read_map("map_kd") or self._read_map("map_ka")
            emissive_map, opacity_map = self._read_map("map_ke"), self._read_map("map_d")
            base_colour, emissive_colour = self._read_colour("kd", WHITE), self._read_colour("ke")
            # Exporters write a black colour to mean that the texture replaces it.
            base_colour = WHITE if base_map and not any(base_colour) else base_colour
            emissive_colour = (
                WHITE if emissive_map and not any(emissive_colour) else emissive_colour
            )
            transparency = self._read_colour("tr")[0] % 1  # some write `Tr 1` to mean opaque
            opacity = float(self.statements.get("d", str(1 - transparency)).split()[-1])
            test = AlphaTest(opacity, opacity_map, "opacity")
            return Material(base_colour, base_map, emissive_colour, emissive_map, test, True)

    def _read_colour(self, keyword: str, default: Colour = BLACK) -> Colour:
        fields = self.statements.get(keyword, "").partition("#")[0].split()
        return parse_floats(fields * 3, 3) if fields else default

    def _read_map(self, keyword: str) -> TextureMap | None:
        if not self.statements.get(keyword):
            return None
        name, options = _parse_map(self.statements[keyword])
        data = read_linked_image(self.library, name, self.library.parent, self.scene_directory)
        wrap = CLAMP if options.get("clamp") == ["on"] else REPEAT
        scale = parse_floats([*options.get("s", []), "1", "1"], 2)
        offset_u, offset_v = parse_floats([*options.get("o", []), "0", "0"], 2)
        offset = offset_u, 1 - scale[1] - offset_v  # OBJ's v axis points up
        return TextureMap(Texture(data, (wrap, wrap)), offset=offset, scale=scale)


def read_library(path: Path, scene_directory: Path) -> dict[str, MtlEntry]:
    """Return the entries of the MTL file at `path` by material name. No texture is read."""
    entries, statements = {}, dict[str, str]()
    for keyword, value in iterate_statements(path):
        if keyword.lower() == "newmtl":
            entries[value] = MtlEntry(path, scene_directory, statements := {})
        else:
            statements[keyword.lower()] = value
    return entries


def iterate_statements(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the keyword and the remaining text of each statement of an OBJ or MTL file."""
    check_file_size(path)
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        continued: list[str] = []
        for line in file:
            if line.endswith("\\\n") and not line.startswith("#"):
                continued.append(line[:-2])
                continue
            if continued:
                line, continued = " ".join([*continued, line]), []
            if fields := line.split(None, 1):
                yield fields[0], fields[1].rstrip() if len(fields) > 1 else ""


def _parse_map(text: str) -> tuple[str, dict[str, list[str]]]:
    """Return the file name in a map statement's `text`, and the arguments of each option."""
    options, start = {}, 0
    while match := _MAP_OPTION.match(text, start):
        options[match[1] or match[3]], start = (match[2] or match[4]).split(), match.end()
    return text[start:], options
