"""A training scene is recognised in an export, and an export in its source scene."""

import json
import shutil

import pytest

from agents.core.protocol import AgentSpec
from harness import closed_loop
from harness import episodes as export
from harness.evaluation.closed_loop import job as evaluation
from reports.run_format import read_run_metadata
from scenes.catalog import list_scenes
from scenes.common.errors import UserError
from scenes.files.placement import PlacementOverrides

HOUSE = {"split": "dev", "houses": 1}


class RunStarted(Exception):
    pass


@pytest.fixture
def get_standing(in_process_pool, monkeypatch, tmp_path):
    """A function that returns the standing of an agent trained on `trained_scenes`."""

    def stop_run(job, pool, failed_scenes):
        raise RunStarted(read_run_metadata(tmp_path / "run")["agents"]["forward"]["standing"])

    monkeypatch.setattr(evaluation.EvaluationJob, "iterate_stages", stop_run)

    def start_run(trained_scenes, domain, **flags):
        fingerprints = frozenset(scene.get_fingerprint() for scene in trained_scenes)
        spec = AgentSpec("a", "", training_scenes=fingerprints, training_domains=(domain,))
        monkeypatch.setattr(evaluation, "_read_agent_spec", lambda _: spec)
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        flags = closed_loop.Flags(agent=("forward",), sim="embedded", out=tmp_path / "run", **flags)
        with pytest.raises(RunStarted) as raised:
            closed_loop.main(flags)
        return raised.value.args[0]

    return start_run


def write_export(directory, has_provenance=True, **flags):
    """Export to `directory`. Without `has_provenance`, the record is in the 0.4.0 format."""
    export.main(export.Flags(out=directory, episodes=1, tiers=("ahead",), **flags))
    if not has_provenance:
        record = json.loads((directory / "export.json").read_text())
        record.pop("provenance", None)
        (directory / "export.json").write_text(json.dumps(record))
    return directory


def test_an_exported_house_is_still_a_training_scene(get_standing, tmp_path):
    directory = write_export(tmp_path / "export", has_provenance=False, **HOUSE)
    copy = shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns("export.*"))
    training_scenes, other_scenes = (list_scenes("houses", split, 1) for split in ("dev", "train"))
    for flags in ({"episode_file": directory / "episodes.json.gz"}, {"scenes": str(copy)}):
        with pytest.raises(UserError, match="trained on 1 of these scenes"):
            get_standing(training_scenes, "houses", **flags)
        assert get_standing(other_scenes, "houses", **flags) == "in-domain"


def test_training_on_an_export_counts_for_its_house(get_standing, tmp_path):
    exported = list_scenes(write_export(tmp_path / "export", **HOUSE), "", 0)
    with pytest.raises(UserError, match="trained on 1 of these scenes"):
        get_standing(exported, "houses", **HOUSE)


def test_a_converted_scene_file_is_recognised_in_both_directions(get_standing, box_room, tmp_path):
    source = {"scenes": str(box_room()), "scale": 1.1}
    originals = list_scenes(source["scenes"], "", 0, overrides=PlacementOverrides(scale=1.1))
    old = write_export(tmp_path / "old", has_provenance=False, **source)
    second_generation = write_export(tmp_path / "second", scenes=str(old))
    exported = list_scenes(old, "", 0)
    assert exported[0].get_fingerprint() != originals[0].get_fingerprint()
    for trained_scenes, flags in [
        (originals, {"scenes": str(old)}),
        (originals, {"episode_file": second_generation / "episodes.json.gz"}),
        (exported, source),
    ]:
        with pytest.raises(UserError, match="trained on 1 of these scenes"):
            get_standing(trained_scenes, "other", **flags)
        assert (
            get_standing(trained_scenes, "other", allow_training_scenes=True, **flags)
            == "in-domain"
        )


def test_standing_is_zero_shot_only_if_all_domains_are_known(
    get_standing, box_room, house, tmp_path
):
    shutil.copytree(box_room().parent, tmp_path / "hm3d/val/00800-room")
    hm3d = {"scenes": "hm3d", "hm3d_root": tmp_path / "hm3d"}
    new = write_export(tmp_path / "new", **hm3d)
    old = write_export(tmp_path / "old", has_provenance=False, **hm3d)
    assert get_standing([], "hm3d", scenes=str(new)) == "in-domain"
    assert get_standing([], "hm3d", scenes=str(old)) == "unknown"
    assert get_standing([], "houses", scenes=str(old)) == "zero-shot"
    assert get_standing([], "other", **hm3d) == "unknown"
    shutil.copytree(house.parent, new, dirs_exist_ok=True)
    assert get_standing([], "houses", scenes=str(new)) == "unknown"
