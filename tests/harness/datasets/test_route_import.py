import numpy as np
import pytest
from PIL import Image

from harness import import_route
from harness.deploy.onboard.route_directory import list_route_files
from scenes.common.errors import UserError
from tests.support.bags import LEVELS_PER_S, SPEED_M_S, compute_pose, generate_drive, write_bag


def test_route_has_evenly_spaced_images_across_a_pause(tmp_path):
    def get_driving_time_s(time_s):
        return min(time_s, 3) + max(time_s - 6, 0)

    records = generate_drive(10, get_pose=lambda t: compute_pose(get_driving_time_s(t), 0.0))
    flags = import_route.Flags(bag=write_bag(tmp_path / "a.bag", records), out=tmp_path / "route")
    import_route.main(flags)
    paths, spacing_m = list_route_files(flags.out)
    times_s = [np.asarray(Image.open(path)).mean() / LEVELS_PER_S for path in paths]
    positions_m = [SPEED_M_S * get_driving_time_s(time_s) for time_s in times_s]
    assert spacing_m == 0.5
    assert positions_m == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5, 2.8], abs=0.12)
    with pytest.raises(UserError, match="already exists"):
        import_route.main(flags)


def test_odometry_jump_is_refused_and_writes_nothing(tmp_path):
    records = generate_drive(get_pose=lambda time_s: compute_pose(time_s + 20 * (time_s > 3), 0.0))
    bag = write_bag(tmp_path / "a.bag", records)
    with pytest.raises(UserError, match="odometry jumped"):
        import_route.main(import_route.Flags(bag=bag, out=tmp_path / "route"))
    assert list(tmp_path.iterdir()) == [bag]
