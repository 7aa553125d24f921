import importlib
import json
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from harness import closed_loop, report
from harness.__main__ import COMMANDS
from harness.cli.command import parse_flags
from scenes.common.errors import UserError


@pytest.fixture
def parse_config(tmp_path):
    def parse_text(text, *arguments, flags_class=closed_loop.Flags):
        path = tmp_path / "flags.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_flags(flags_class, [*arguments, "--config", str(path)])

    return parse_text


def test_file_equals_the_same_flags(parse_config):
    text = """
        agent: [navwam, direct]
        checkpoint: {direct: 010}
        sampler-steps: 2
        Success_Radius: 5e-1
        tiers: ahead
        stress: {blur: [1, 2]}
        up: -y
        split: no
        controls: yes
        out: ~/run
        seed: null
    """
    arguments = "--agent navwam direct --checkpoint direct=010 --sampler-steps 2 --tiers ahead "
    arguments += "--success-radius 0.5 --stress blur=1,2 --up=-y --split no --controls --out"
    expected = parse_flags(closed_loop.Flags, [*arguments.split(), str(Path.home() / "run")])
    assert parse_config(text) == expected
    assert parse_config(text.replace("\n", "\r\n").encode("utf-16")) == expected


def test_command_line_overrides_the_file_even_with_default_values(parse_config):
    text = "seed: 3\ncontrols: true\nagent: [oracle, random]\nepisodes: 7"
    flags = parse_config(text, "--seed", "0", "--no-controls", "--agent", "navwam")
    assert flags == closed_loop.Flags(episodes=7)


def test_file_supplies_a_positional_argument(parse_config):
    assert parse_config("runs: [a, b]", flags_class=report.Flags).runs == (Path("a"), Path("b"))
    assert parse_config("runs: [a, b]", "c", flags_class=report.Flags).runs == (Path("c"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\nepisode: 4",
            "line 2: this command has no flag 'episode'. Did you mean episodes",
        ),
        ("episodes: many", "line 1: episodes is 'many'. Give a whole number"),
        ("episodes: [1, 2]", "Give a whole number"),
        ("success_radius: 0,5", "Give a number"),
        ("controls: maybe", "Give true or false"),
        ("controls:", "controls has no value"),
        ("sim: unity", "Give habitat or embedded"),
        ("keep-going: true\nkeep_going: false", "line 2: keep_going is given twice"),
        ("checkpoint: {a: b, a: c}", "repeated key"),
        ("agent: &loop [*loop]", "nested too deeply"),
        ("episodes=4", "expected one 'flag: value' pair"),
        ("agent: [navwam", "not valid YAML"),
    ],
)
def test_invalid_file_is_rejected(parse_config, text, message):
    with pytest.raises(UserError, match=message):
        parse_config(text)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_reads_its_defaults_from_a_file(parse_config, name, capsys):
    flags_class = importlib.import_module(f"harness.{name}").Flags
    values = {f.name: "1" if f.default is MISSING else f.default for f in fields(flags_class)}
    flags = parse_config(json.dumps(values, default=str), flags_class=flags_class)
    for field in fields(flags_class):
        assert field.default is MISSING or getattr(flags, field.name) == field.default
    with pytest.raises(SystemExit):
        parse_flags(flags_class, ["--help"])
    assert "--config FILE" in capsys.readouterr().out
