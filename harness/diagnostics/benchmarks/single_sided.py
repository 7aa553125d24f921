"""The baseline's copy of a converted scene, with as many triangles as the user's file."""

from dataclasses import replace

import numpy as np

from scenes.files.mesh import Mesh


def remove_back_faces(mesh: Mesh) -> Mesh:
    """Return `mesh` without the reversed triangles that the reader adds to double-sided faces."""
    count = len(mesh.triangles)
    windings = np.concatenate([mesh.triangles, mesh.triangles[:, ::-1]]).reshape(2 * count, -1)
    keys = windings.view(f"V{windings[0].nbytes}").ravel()
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    is_kept = first_indices[key_indices[count:]] >= np.arange(count)
    names = "triangles", "uvs", "tints", "texture_ids"
    return replace(mesh, **{name: getattr(mesh, name)[is_kept] for name in names})
