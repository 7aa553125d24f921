"""The file that lists a robot experiment's starts, goal photos and time limits."""

import hashlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from harness.deploy.onboard.camera_buffer import read_photo
from scenes.common.errors import UserError, require
from scenes.common.yaml_file import parse_fields, read_yaml_node

_MAX_BYTES = 1_000_000
_DEFAULTS = {"scene": "site", "tier": "trial", "time_limit_s": "60"}
_EXAMPLE = "- {name: sofa, start: tape mark A, goal: sofa.jpg, distance_m: 3.5, time_limit_s: 60}"


@dataclass(frozen=True)
class RobotTrial:
    name: str
    start: str  # an instruction for the operator
    goal: Path
    distance_m: Annotated[float, Field(ge=0.01, le=1000)]  # geodesic, from the start to the goal
    time_limit_s: Annotated[float, Field(ge=1, le=3600)]
    scene: str
    tier: str

    def get_identity(self) -> list[Any]:
        photo = hashlib.sha256(self.goal.read_bytes()).hexdigest()
        return list({**vars(self), "goal": photo}.values())


_ADAPTER = TypeAdapter(RobotTrial)


def read_trials(path: Path) -> list[RobotTrial]:
    require(path.is_file(), f"{path} does not exist. It needs lines such as:\n{_EXAMPLE}")
    root = read_yaml_node(path, _MAX_BYTES)
    entries = root.value if isinstance(root, yaml.SequenceNode) else []
    require(entries, f"{path} must be a YAML list of trials, such as:\n{_EXAMPLE}")
    trials: dict[str, RobotTrial] = {}
    for entry in entries:
        location = f"{path}, line {entry.start_mark.line + 1}"
        trial = _read_trial(entry, location, path)
        require(trial.name not in trials, f"{location}: another trial has name {trial.name}.")
        trials[trial.name] = trial
    for photo in {trial.goal for trial in trials.values()}:
        read_photo(photo)  # now, rather than halfway through the experiment
    return list(trials.values())


def _read_trial(entry: yaml.Node, location: str, path: Path) -> RobotTrial:
    names = [field.name for field in fields(RobotTrial)]
    parsed = parse_fields(entry, path, names, _EXAMPLE)
    values = _DEFAULTS | {name: field.text for name, field in parsed.items()}
    for name in names:
        require(values.get(name), f"{location}: the trial has no {name}. For example:\n{_EXAMPLE}")
    goal = path.parent / Path(values["goal"].replace("\\", "/")).expanduser()
    try:
        return _ADAPTER.validate_python(values | {"goal": goal, "tier": values["tier"].lower()})
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"{location}: {detail['loc'][0]} is '{detail['input']}'. {detail['msg']}. Give a "
            "number with a point for decimals and no unit."
        ) from None
