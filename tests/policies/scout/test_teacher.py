import numpy as np

from policies.navwam.config import MODELS
from policies.scout.mapping.spatial_memory import (
    FEATURE_COUNT,
    HEADING_FEATURES,
    SCALAR_FEATURES,
    MemoryFeatures,
)
from policies.scout.teacher import plan_chunk
from policies.weights import SCOUT_MODEL


def test_teacher_scans_unobserved_flank_before_driving():
    memory = np.zeros(FEATURE_COUNT, np.float32)
    features, unscaled = (
        MemoryFeatures.from_vector(memory),
        memory[:-SCALAR_FEATURES].reshape(HEADING_FEATURES, -1),
    )
    unscaled[2:-3], features.scalars[0], features.visibility[0, 4] = 1, 1, 1
    features.advantages_m[:, 1:] = -1
    chunk = plan_chunk(memory, MODELS[SCOUT_MODEL])
    assert chunk[0, 0] == 0 and chunk[0, 2] > 0.5
    assert abs(chunk[:, 2].sum()) < 0.01 and chunk[-1, 0] > 0.2
