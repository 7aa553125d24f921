"""Pose the visual geometry of a URDF model: an articulated object of a scene instance."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import scipy

from scenes.files.gltf import create_damaged_file_error, translate_parse_errors
from scenes.files.limits import check_file_size
from scenes.files.linked_files import find_linked_file
from scenes.files.primitives import (
    Colour,
    Instances,
    Material,
    Primitive,
    compose_transform,
    parse_floats,
)

type Visual = tuple[Path | Shape, np.ndarray]  # a mesh, and its transform to the model's frame


class Shape(NamedTuple):
    """A box, sphere or cylinder of size 1, centred on the origin."""

    kind: str
    colour: Colour

    def build_draws(self) -> list[Instances]:
        from trimesh import creation

        if self.kind == "box":
            mesh = creation.box()
        else:
            mesh = (
                creation.icosphere(2, 0.5) if self.kind == "sphere" else creation.cylinder(0.5, 1)
            )
        primitive = Primitive(np.array(mesh.vertices), np.array(mesh.faces), Material(self.colour))
        return [Instances.from_primitive(primitive)]


def read_urdf(path: Path, joint_positions: Sequence[float]) -> list[Visual]:
    """Return the model's visuals relative to its base link's centre of mass, as Habitat does.

    `joint_positions` are in depth-first order of the movable joints. The remainder are zero.
    """
    check_file_size(path)
    try:
        model = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise create_damaged_file_error(path, error) from error
    with translate_parse_errors(path):
        links = {link.attrib["name"]: link for link in model.findall("link")}
        joints_by_parent, children = defaultdict(list), set()
        for joint in model.findall("joint"):
            joints_by_parent[joint.findall("parent")[0].attrib["link"]].append(joint)
            children.add(joint.findall("child")[0].attrib["link"])
        if len(roots := links.keys() - children) != 1:
            raise ValueError(f"it has {len(roots)} root links")
        positions, visuals = iter(joint_positions), list[Visual]()

        def visit_link(name: str, transform: np.ndarray) -> None:
            for visual in links.pop(name).findall("visual"):
                source, scale = _read_geometry(path, model, visual)
                visuals.append((source, transform @ _read_origin(visual, scale)))
            for joint in joints_by_parent[name]:
                child_transform = transform @ _read_origin(joint) @ _move_joint(joint, positions)
                visit_link(joint.findall("child")[0].attrib["link"], child_transform)

        root = roots.pop()
        visit_link(root, np.linalg.inv(_read_origin(links[root].find("inertial"))))
        return visuals


def _read_vector(parent: Element | None, tag: str, name: str, default: str) -> np.ndarray:
    """Return the numbers in attribute `name` of the first `tag` element under `parent`."""
    element = None if parent is None else parent.find(tag)
    text = default if element is None else element.get(name, default)
    return np.array(parse_floats(text.replace(",", " ").split(), len(default.split())))


def _read_origin(parent: Element | None, scale: np.ndarray | float = 1) -> np.ndarray:
    angles_rad = _read_vector(parent, "origin", "rpy", "0 0 0")
    rotation = scipy.spatial.transform.Rotation.from_euler("xyz", angles_rad).as_quat()
    return compose_transform(_read_vector(parent, "origin", "xyz", "0 0 0"), rotation, scale)


def _move_joint(joint: Element, positions: Iterator[float]) -> np.ndarray:
    """Return the transform of `joint`, consuming its values from `positions`."""
    kind, axis = joint.get("type"), _read_vector(joint, "axis", "xyz", "1 0 0")
    if kind == "spherical":
        return compose_transform(rotation=list(itertools.islice(positions, 4)) or (0, 0, 0, 1))
    if kind not in ("prismatic", "revolute", "continuous"):
        return np.eye(4)
    vector = np.nan_to_num(axis / np.linalg.norm(axis)) * float(next(positions, 0))
    if kind == "prismatic":
        return compose_transform(vector)
    return compose_transform(
        rotation=scipy.spatial.transform.Rotation.from_rotvec(vector).as_quat()
    )


def _read_geometry(path: Path, model: Element, visual: Element) -> tuple[Path | Shape, np.ndarray]:
    """Return the mesh file or the shape of `visual`, and its scale."""
    geometry = visual.findall("geometry/*")[0]
    if geometry.tag == "mesh":
        name = geometry.attrib["filename"].split("://")[-1]
        file = path.parent / name
        file = file if file.is_file() else find_linked_file(name, path.parent) or file
        return file, _read_vector(geometry, ".", "scale", "1 1 1")
    material = visual.find("material")
    if material is not None and material.find("color") is None:
        named = (m for m in model.iter("material") if m.get("name") == material.get("name"))
        material = next((m for m in named if m.find("color") is not None), None)
    colour = tuple(_read_vector(material, "color", "rgba", "1 1 1").tolist())
    if geometry.tag == "box":
        return Shape("box", colour), _read_vector(geometry, ".", "size", "1 1 1")
    diameter = 2 * float(geometry.attrib["radius"])
    length = float(geometry.get("length", diameter))
    return Shape(geometry.tag, colour), np.array([diameter, diameter, length])
