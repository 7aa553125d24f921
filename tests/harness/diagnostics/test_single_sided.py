import numpy as np

from harness.diagnostics.benchmarks.single_sided import remove_back_faces
from scenes.files.mesh import Mesh


def test_remove_back_faces_keeps_the_first_winding_of_each_triangle():
    fronts = np.random.default_rng(0).random((4, 3, 3), np.float32)
    triangles = np.concatenate([fronts[:2], fronts[:2, ::-1], fronts[2:]])
    mesh = remove_back_faces(Mesh(triangles, triangles[..., :2], triangles, np.arange(6), []))
    assert np.array_equal(mesh.triangles, fronts)
    assert mesh.texture_ids.tolist() == [0, 1, 4, 5]
