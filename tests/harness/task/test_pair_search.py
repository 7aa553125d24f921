import numpy as np
import pytest

from harness.task.pair_search import compute_initial_heading, order_pairs
from scenes.robot.profiles import Robot
from scenes.scene import Scene


def test_order_pairs_equals_an_exhaustive_search(house):
    scene, rng = Scene(house, Robot()), np.random.default_rng(0)
    points = scene.navmesh.sample_points(rng, 50, scene.floor_mask)
    pairs = rng.integers(50, size=(400, 2))
    lengths_m = np.array([scene.navmesh.geodesic(*points[pair]) for pair in pairs])
    errors_m, rows = np.abs(lengths_m - 4), np.flatnonzero((lengths_m >= 3) & (lengths_m <= 7))
    expected = sorted(rows, key=lambda row: errors_m[row] * (errors_m[row] > 0.25))
    actual = list(order_pairs(scene.navmesh.polygons, points, pairs, (3, 7), 4.0))
    assert 0 < (errors_m <= 0.25).sum() < len(rows)
    assert np.array_equal(actual, pairs[expected])


def test_initial_heading_spans_a_corner_within_half_a_metre():
    path = np.array([[0, 0, 0], [0, 0, -0.25], [-3, 0, -0.25]])
    assert compute_initial_heading(path) == pytest.approx(np.pi / 4)
