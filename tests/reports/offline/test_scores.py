import numpy as np
import pytest

from reports.offline.scores import compute_ate, compute_rpe


@pytest.mark.parametrize("horizon", [2, 4, 8])
def test_ate_and_rpe_match_evo(horizon):
    """Called as NWM's evaluation calls it: translation only, constant orientation, no alignment."""
    metrics = pytest.importorskip("evo.core.metrics")
    from evo.core.trajectory import PosePath3D

    def compute_evo_rmse(metric, *paths):
        orientations = np.tile([1.0, 0, 0, 0], (horizon, 1))
        metric.process_data([PosePath3D(path * [1, 1, 0], orientations) for path in paths])
        return metric.get_statistic(metrics.StatisticsType.rmse)

    relation = metrics.PoseRelation.translation_part
    predicted, recorded = np.random.default_rng(horizon).normal(size=(2, 5, horizon, 3)).cumsum(2)
    for compute_error, create_evo_metric in (
        (compute_ate, lambda: metrics.APE(relation)),
        (compute_rpe, lambda: metrics.RPE(relation, delta=1, delta_unit=metrics.Unit.frames)),
    ):
        expected = [
            compute_evo_rmse(create_evo_metric(), *pair) for pair in zip(recorded, predicted)
        ]
        assert compute_error(predicted, recorded) == pytest.approx(expected, rel=1e-12)
