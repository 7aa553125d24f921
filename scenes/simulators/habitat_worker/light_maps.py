"""habitat-sim spends ten seconds per scene on light maps that unlit scenes never use."""

from pathlib import Path


def disable_light_maps(working_directory: Path) -> None:
    """Write the config file that habitat-sim reads from `working_directory`; no API sets it."""
    path = working_directory / "data" / "default.pbr_config.json"
    path.parent.mkdir()
    path.write_text('{"enable_ibl": false, "ibl_envmap_filename": "no-such-map"}')
