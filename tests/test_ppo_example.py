import runpy
from pathlib import Path

import numpy as np

EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "ppo.py"


def test_ppo_example_trains_logs_episodes_and_saves_a_policy(tmp_path):
    example, path = runpy.run_path(str(EXAMPLE_PATH)), tmp_path / "ppo.zip"
    model = example["train_policy"](steps=128, num_envs=2, houses=1, out=str(path))
    assert model.num_timesteps == 128
    assert len(model.ep_success_buffer) == len(model.ep_info_buffer) >= 2  # 60 steps at most
    assert np.isfinite(model.logger.name_to_value["train/loss"])
    observation = model.observation_space.sample()
    actions = [
        m.predict(observation, deterministic=True)[0] for m in (model, type(model).load(path))
    ]
    assert np.array_equal(*actions) and actions[0].any()
