import contextlib
import re

from agents.policy_loader import load_checkpoint_agent
from harness.diagnostics.benchmarks.harness_workloads import prepare_vector, prepare_vector_renderer
from harness.diagnostics.foresight import measure_foresight
from scenes.catalog import list_scenes


def test_predicted_views_beat_a_copy_and_value_tracks_distance():
    agent = load_checkpoint_agent("navwam-nano")
    steps = measure_foresight(agent, list_scenes("houses", "dev", 3))
    assert steps["predicted"].mean() < steps["copy"].mean()
    assert steps["value"].corr(steps["distance_m"], "spearman") < -0.5


def test_scout_has_a_value_but_no_view_scores():
    agent = load_checkpoint_agent("navwam-nano-scout")
    steps = measure_foresight(agent, list_scenes("houses", "dev", 1))
    assert "predicted" not in steps
    assert steps["value"].corr(steps["distance_m"], "spearman") < -0.5


def test_vector_workloads_count_whole_batches(box_room):
    room = box_room(blocks=[((0, 6), (0, 2.5), (3.9, 4.1))])
    setup = {"scene": room, "sim": "embedded", "robot": "diablo", "actions": [0, 1], "cores": None}
    for prepare_workload in (prepare_vector, prepare_vector_renderer):
        with contextlib.contextmanager(prepare_workload)(setup) as run_workload:
            assert run_workload(100) == 128


def test_bench_times_only_selected_workloads(command):
    output = command(
        "bench", "--work", "render", "step", "query", "--agent", "still", "--rounds", 1
    )
    rates = re.findall(r"(\w+), \d+ \w+: ([\d,]+) \w+/s", output)
    assert [workload for workload, rate in rates if rate != "0"] == ["render"] * 2 + ["step"] * 2
    assert "still: " in output and "geodesic" not in output
    assert "Use any of" in command("bench", "--work", "flying", fails=True)


def test_bench_times_gpu_frames_on_the_device_and_compares_their_pixels(command, warp_device):
    flags = ["--sim", "embedded-gpu", "--work", "render", "--frames", 4, "--rounds", 1]
    output = command("bench", *flags, "--workers", 2)
    assert re.findall(r"batches of (\d+) left on the device: [1-9]", output) == ["1", "4"]
    assert float(re.search(r"32 frames: median ([\d.]+) dB", output)[1]) > 45
