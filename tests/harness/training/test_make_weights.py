import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from policies.navwam.checkpoint import load_checkpoint

ROOT = Path(__file__).parents[3]
SMALL_FLAGS = (
    "--split dev --houses 1 --extra-houses 0 --envs 1 --frames-per-step 1 --batch-size 8 --steps 1"
)


def test_make_weights_trains_models_that_share_an_encoder(tmp_path):
    variables = {
        "BIN": Path(sys.executable).parent,
        "RUNS": tmp_path / "runs",
        "WEIGHTS": tmp_path,
        "EXTRA_FLAGS": SMALL_FLAGS,
    }
    assignments = [f"{name}={value}" for name, value in variables.items()]
    subprocess.run(
        ["make", "-C", ROOT, "-o", ".venv/installed", "weights", *assignments], check=True
    )
    network, record = load_checkpoint(tmp_path / "navwam-mini.safetensors")
    assert network.config.name == "navwam-mini"
    assert [stage["steps"] for stage in record["stages"][-3:]] == [1] * 3
    encoder = load_file(tmp_path / "runs" / "encoder" / "model.safetensors")
    names = [name for name in encoder if name.startswith("senses.")]
    for model in ("navwam-mini", "direct-mini", "nwm-mini"):
        weights = load_file(tmp_path / f"{model}.safetensors")
        assert names and all(torch.equal(weights[name], encoder[name]) for name in names)
