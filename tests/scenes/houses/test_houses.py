import numpy as np

import scenes
from harness.task.episodes import EpisodeSampler
from scenes.houses.house import generate_house, get_house_file


def test_wild_houses_are_deterministic_and_navigable():
    first, second = (generate_house("wild", 0)[0] for _ in range(2))
    assert np.array_equal(first.tints, second.tints) and first.textures == second.textures
    for index in range(4):
        with scenes.open_simulator(get_house_file("wild", index), "embedded") as simulator:
            assert EpisodeSampler(simulator.scene, "wild").sample("hidden", 0, 0)


def test_varied_houses_have_scan_artifacts_and_dev_houses_do_not():
    def has_holes(split, index):
        return not generate_house(split, index)[0].tints.any((1, 2)).all()

    assert any(has_holes("varied", index) for index in range(8)) and not has_holes("dev", 0)


def test_landmark_labels_omit_the_builder_prefix():
    labels = {landmark.name for index in range(3) for landmark in generate_house("dev", index)[1]}
    assert "bookcase" in labels and not any("_" in x or "build" in x for x in labels)
