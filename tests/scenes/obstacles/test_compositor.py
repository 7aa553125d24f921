import math

import numpy as np
import pytest

import scenes
from scenes.common.errors import UserError
from scenes.obstacles import figures as columns
from scenes.obstacles.figures import stack_figures
from scenes.obstacles.models import PERSON_MODEL_COUNT, get_models
from scenes.robot.profiles import Robot
from scenes.simulators.base import CameraPose

POSE = (4, 0, 7, 0)  # faces the block, whose near side is at z = 4.5
BOOKCASE = PERSON_MODEL_COUNT + 1


@pytest.fixture(scope="module")
def room(box_room):
    return box_room(blocks=[((2, 3.5), (0, 0.9), (4, 4.5)), ((5, 6.5), (0, 2.5), (4, 4.5))])


@pytest.fixture(scope="module")
def simulator(room):
    return scenes.open_simulator(room, "embedded")


def create_figure(x, z, yaw=math.pi, model=0, phase_rad=0.0, amplitude=0.0):
    figure = np.zeros((1, columns.COLUMN_COUNT))
    figure[0, columns.POSE], figure[0, columns.MODEL] = (x, 0, z, yaw), model
    figure[0, [columns.GAIT_PHASE, columns.GAIT_AMPLITUDE]] = phase_rad, amplitude
    return figure


def render_mask(simulator, figures, pose=POSE):
    """Return the mask of the pixels that show `figures`, the view and the depths."""
    (view,), (depths_m,) = simulator.render_with_depth([pose], figures[None])
    (empty_view,), (empty_depths_m,) = simulator.render_with_depth([pose])
    mask = depths_m != empty_depths_m
    assert np.array_equal(view[~mask], empty_view[~mask])
    assert (depths_m[mask] < empty_depths_m[mask]).all()
    return mask, view, depths_m


def compute_heights_m(mask, depths_m):
    slopes = (111.5 - np.nonzero(mask)[0]) / 112 * Robot().half_view[1]
    return Robot().camera_height_m + slopes * depths_m[mask]


@pytest.mark.parametrize("model", range(0, PERSON_MODEL_COUNT, 9))
def test_person_has_human_size_stands_on_the_floor_and_appears_in_depth(simulator, model):
    mask, view, depths_m = render_mask(simulator, create_figure(4.2, 4, model=model))
    heights_m = compute_heights_m(mask, depths_m)
    assert abs(heights_m.min()) < 0.05 and 1.5 < heights_m.max() < 1.87
    assert 0.38 < mask.any(0).sum() / 112 * Robot().half_view[0] * 3 < 0.6
    assert depths_m[mask] == pytest.approx(3, abs=0.22)
    assert len(np.unique(view[mask], axis=0)) > 100


def test_flat_figure_has_exact_depth_and_pinhole_extent(simulator):
    half_width_m, height_m, half_depth_m = get_models().extents_m[BOOKCASE]
    mask, _, depths_m = render_mask(simulator, create_figure(4, 5, model=BOOKCASE))
    assert depths_m[mask] == pytest.approx(2 - half_depth_m, abs=1e-4)
    size_px = np.divide([2 * half_width_m, height_m], Robot().half_view) * 112 / (2 - half_depth_m)
    assert [mask.any(0).sum(), mask.any(1).sum()] == pytest.approx(size_px, abs=1)


def test_scene_occludes_people_behind_it(simulator):
    assert not render_mask(simulator, create_figure(6.3, 3))[0].any()
    mask, _, depths_m = render_mask(simulator, create_figure(2.3, 3))
    assert compute_heights_m(mask, depths_m).min() == pytest.approx(1.05, abs=0.06)


def test_nearer_figure_occludes_in_either_order(simulator):
    near, far = create_figure(4, 5.5, model=BOOKCASE), create_figure(4, 3)
    expected = render_mask(simulator, near)[1]
    for figures in ([near, far], [far, near]):
        assert np.array_equal(render_mask(simulator, np.vstack(figures))[1], expected)


def test_figure_that_crosses_the_near_plane_is_clipped(simulator):
    beside = create_figure(4.18, 7, yaw=math.pi / 2, model=BOOKCASE)
    mask = render_mask(simulator, beside)[0]
    assert mask[:, 120:].all() and not mask[:, :112].any()
    assert not render_mask(simulator, create_figure(4, 7.6))[0].any()


def test_legs_separate_during_a_stride(simulator):
    masks = [
        render_mask(simulator, create_figure(4.2, 4, math.pi / 2, 0, math.pi / 2, amplitude))[0]
        for amplitude in (0, 1)
    ]
    standing_px, walking_px = (np.ptp(np.nonzero(mask[130:])[1]) for mask in masks)
    assert walking_px > 2 * standing_px


def test_batch_and_free_camera_match_single_frames(simulator):
    frames = [np.repeat(create_figure(3 + n / 15, 5, model=n), n % 3, 0) for n in range(25)]
    expected = [simulator.render([POSE], figures[None])[0] for figures in frames]
    assert np.array_equal(simulator.render([POSE] * 25, stack_figures(frames)), expected)
    camera = CameraPose((4, 0.65, 7), (0, 0, 0, 1), 80, 64)
    assert np.array_equal(simulator.render_camera(camera, frames[1]), expected[1])


def test_figures_are_equal_across_simulators(simulator, room, renderer):
    figures = np.vstack([create_figure(x, z, x, 3, z, 1) for x, z in [(2.3, 3), (5, 3), (4, 5.5)]])
    expected_mask, expected_view, expected_depths_m = render_mask(simulator, figures)
    with scenes.open_simulator(room, renderer) as other:
        mask, view, depths_m = render_mask(other, figures)
        assert np.array_equal(other.render([POSE], figures[None])[0], view)
    assert (mask != expected_mask).sum() < 0.005 * mask.sum()
    mask &= expected_mask
    assert np.array_equal(view[mask], expected_view[mask])
    assert np.array_equal(depths_m[mask], expected_depths_m[mask])


@pytest.mark.parametrize(
    "figures",
    [create_figure(4, 4), create_figure(4, 4, model=999)[None], create_figure(np.nan, 4)[None]],
)
def test_invalid_figures_raise_user_error(simulator, figures):
    with pytest.raises(UserError, match="figures has the shape"):
        simulator.render([POSE], figures)
