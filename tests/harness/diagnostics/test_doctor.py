import shutil

import pytest

import scenes
from harness import doctor
from harness.diagnostics import checks
from scenes.common.errors import UserError
from scenes.simulators.embedded import EmbeddedSimulator


def test_valid_installation_reports_no_faults(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doctor.main(doctor.Flags())
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines].count("ok") >= 4
    assert lines[-1].startswith("absent") and "matterport.com" in lines[-1]


@pytest.mark.parametrize("fault", ["black pixels", "wrong colours", "depths are wrong"])
def test_faulty_renderer_is_detected(monkeypatch, fault):
    render = EmbeddedSimulator.render_with_depth

    def render_with_fault(sim, poses):
        views, depths_m = render(sim, poses)
        views[3, :8, :8] *= fault != "black pixels"
        return views[:, :, :: -1 if fault == "wrong colours" else 1], depths_m + ("depths" in fault)

    monkeypatch.setattr(EmbeddedSimulator, "render_with_depth", render_with_fault)
    with pytest.raises(UserError, match=fault):
        checks.check_renderer("embedded")


def test_hm3d_errors_name_their_remedy(golden, tmp_path):
    assert "train 1 of 800, val 1 of 100" in checks.check_hm3d(golden / "hm3d")
    with pytest.raises(SystemExit, match="Faults in: HM3D"):
        doctor.main(doctor.Flags(tmp_path))
    scene = tmp_path / "train/90000-PlainHouse0/PlainHouse0.basis.glb"
    scene.parent.mkdir(parents=True)
    shutil.copyfile(golden / "hm3d" / scene.relative_to(tmp_path), scene)
    with pytest.raises(UserError, match=r"no navmesh.*'habitat' archive"):
        checks.check_hm3d(tmp_path)
    scene.write_bytes(scene.read_bytes()[:9000])
    with pytest.raises(UserError, match=r"only 9,000 .* Download"):
        checks.check_hm3d(tmp_path)


def test_hm3d_check_accepts_only_the_example_split(house, tmp_path):
    scene = tmp_path / "example/00001-House/House.basis.glb"
    scene.parent.mkdir(parents=True)
    shutil.copyfile(house, scene)
    with scenes.open_simulator(house, "embedded", "habitat") as sim:
        shutil.copyfile(sim.scene.navmesh_path, scene.with_suffix(".navmesh"))
    assert "example 1 of 3 scenes" in checks.check_hm3d(tmp_path)
