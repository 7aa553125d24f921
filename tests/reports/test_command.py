from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import reports
from harness.evaluation import replay_video
from harness.report import Flags, main
from reports import run_format
from scenes.common.errors import UserError
from scenes.robot.images import decode_image, resize_image

FORMAT_1 = Path(__file__).parent / "format1"
EPISODE = "house-dev-00000/ahead/1"


def test_replay_renders_video_without_stored_views(tmp_path, capsys):
    main(Flags((FORMAT_1,), tmp_path, EPISODE, ("oracle",)))
    (video,) = tmp_path.glob("replays/house-dev-00000-ahead-1-oracle-*.mp4")
    _, *frames = imageio_ffmpeg.read_frames(str(video))
    assert str(video) in capsys.readouterr().out and len(set(frames)) > 3


def test_replay_command_renders_collision_from_new_run(in_process_command, box_room, tmp_path):
    run_directory, scene = tmp_path / "run", box_room(width=6, depth=6)
    flags = "--agent", "forward", "--sim", "embedded", "--tiers", "turn", "--episodes", 3
    in_process_command(
        "closed_loop", *flags, "--scenes", scene, "--workers", 1, "--out", run_directory
    )
    episode = reports.load(run_directory).query("outcome == 'collision'").iloc[0]

    stdout = in_process_command("report", run_directory, "--replay", episode.episode_id)
    (video,) = run_directory.glob("replays/*-forward-*.mp4")
    metadata, *frames = imageio_ffmpeg.read_frames(str(video))
    assert str(video) in stdout
    assert metadata["duration"] == pytest.approx(episode.time_s / 2 + 1.5, abs=0.2)
    width_px, height_px = metadata["size"]
    pixels = np.frombuffer(frames[-1], np.uint8).reshape(height_px, width_px, 3).astype(int)
    view, goal, map_panel = np.split(pixels[-width_px // 3 :], 3, axis=1)
    (trace,) = (
        run_format.read_traces(run_directory)
        .query("episode_id == @episode.episode_id")
        .itertuples()
    )
    for panel, stored in ((view, trace.last_views[-1]["view"]), (goal, trace.goal_thumbnail)):
        assert np.abs(panel - resize_image(decode_image(stored), len(panel))).mean() < 6
    assert (np.abs(map_panel - (0xD0, 0x02, 0x1B)).max(-1) < 60).any()  # the contact marker


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"replay": "house-dev-0/ahead/1"}, f"Did you mean {EPISODE}"),
        ({"replay": EPISODE, "agent": ("navwam",)}, "Use any of: oracle forward"),
        ({"agent": ("oracle",)}, "Add --replay"),
    ],
)
def test_invalid_flags_report_remedy(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        main(Flags((FORMAT_1,), tmp_path, **flags))


def test_comparison_is_written_to_separate_directory(make_run, no_figures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = make_run({"a": [1]}), make_run({"b": [0]})
    main(Flags(runs))
    assert len(list(tmp_path.glob("runs/comparison-*/report.html"))) == 1
    assert not any((run / "report.html").exists() for run in runs)


def test_failed_video_write_reports_path_and_leaves_no_file(tmp_path, monkeypatch):
    frames = [np.zeros((16, 16, 3), np.uint8)]
    replay_video._write_video(tmp_path / "valid.mp4", iter(frames))
    monkeypatch.setattr(replay_video, "_FRAMES_PER_S", -1)  # ffmpeg exits with an error
    with pytest.raises(UserError, match=r"could not write .*invalid\.mp4"):
        replay_video._write_video(tmp_path / "invalid.mp4", iter(frames))
    assert [path.name for path in tmp_path.iterdir()] == ["valid.mp4"]
