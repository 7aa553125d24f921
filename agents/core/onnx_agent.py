"""Run a robot bundle's policy with onnxruntime, both on the robot and in evaluation."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from agents.core.messages import decode_spec
from agents.core.noise import sample_primitive_noise
from agents.core.protocol import Decision, GoalEstimates, GoalQuery, Observation, round_waypoints
from policies.scout.mapping.goal_location import GoalLocator
from policies.scout.mapping.perception_output import PerceptionOutput
from policies.scout.mapping.spatial_memory import SpatialMemory
from scenes.common.atomic_io import read_json
from scenes.common.errors import UserError, require
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot

FORMAT_VERSION = 3  # 2 added PERCEPTION_FILE, and 3 MATCHER_FILE and the recurrent inputs
MANIFEST_FILE = "manifest.json"
POLICY_FILE = "policy.onnx"
PERCEPTION_FILE = "senses.onnx"  # a scout's; it updates the spatial memory, and estimates goals
MATCHER_FILE = "matcher.onnx"  # a recurrent policy's; it only estimates goals
INPUT_NAMES = ("goal", "view", "odometry", "noise")
OUTPUT_NAMES = ("waypoints", "value", "stop")
MEMORY_INPUT_NAME = "memory"  # one more input, for a scout
# A recurrent policy's additional inputs and output. Its state is opaque, and initially zero.
RECURRENT_INPUT_NAMES = ("state", "step", "is_new_goal", "primitive_noise")
STATE_OUTPUT_NAME = "next_state"

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": _CUDA, "cpu": _CPU}
_SOURCE_PACKAGES = ("agents/core", "policies/scout/mapping", "scenes/robot")


def is_bundle(path: str | Path) -> bool:
    directory = Path(path).expanduser()
    return (directory / POLICY_FILE).is_file() or (directory / "package.xml").is_file()


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest of the bundle in `directory`, after verifying its file hashes."""
    remedy = "Copy the whole bundle again, or export a new one with harness.export."
    require((directory / MANIFEST_FILE).is_file(), f"{directory} has no {MANIFEST_FILE}. {remedy}")
    manifest = read_json(directory / MANIFEST_FILE, FORMAT_VERSION)
    require(
        {"target", "robot", "agent", "sha256"} <= manifest.keys(),
        f"{directory / MANIFEST_FILE} is not a robot bundle's. {remedy}",
    )
    for name, expected in manifest["sha256"].items():
        require(
            (directory / name).is_file() and compute_sha256(directory / name) == expected,
            f"{directory / name} is missing or has changed since it was exported. {remedy}",
        )
    return manifest


@dataclass
class _Episode:
    seed: int
    goals: tuple[np.ndarray, np.ndarray] | None = None  # from OnnxAgent._resize_image
    spatial_memory: SpatialMemory | None = None  # a scout's
    state: np.ndarray | None = None  # a recurrent policy's
    step_count: int = 0


class OnnxAgent:
    def __init__(self, checkpoint: str | Path, device: str | None = None) -> None:
        """`device` is cpu, cuda, cuda:N or tensorrt.

        The default is cpu for a recurrent policy, and otherwise the last that is available.
        """
        directory = Path(checkpoint).expanduser()
        manifest = read_manifest(directory)
        file_hashes, server = manifest["sha256"], manifest.get("server")
        require(POLICY_FILE in file_hashes, f"{directory} has no policy. Use --agent {server}")
        self._is_scout = PERCEPTION_FILE in file_hashes
        self._is_recurrent = MATCHER_FILE in file_hashes
        if self._is_recurrent:
            # Its tensor shapes depend on the data, so TensorRT would rebuild engines mid-drive.
            device = device or "cpu"
        self._session = _create_session(directory / POLICY_FILE, device)
        self.provider = self._session.get_providers()[0]
        self._shapes = {node.name: node.shape for node in self._session.get_inputs()}
        self._robot, self._camera = Robot(**manifest["robot"]), manifest.get("camera", ())
        self._perception: Any = None
        perception_file = MATCHER_FILE if self._is_recurrent else PERCEPTION_FILE
        if perception_file in file_hashes:
            self._perception = _create_session(directory / perception_file, device)
            self._locator = GoalLocator(self._robot, self._camera)
        hashes = [file_hashes.get(name, "") for name in (POLICY_FILE, perception_file)]
        for package in _SOURCE_PACKAGES:
            hashes += map(compute_sha256, sorted(Path(__file__).parents[2].glob(f"{package}/*.py")))
        fingerprint = hashlib.sha256("".join(hashes).encode()).hexdigest()[:24]
        overrides = dict.fromkeys(["can_estimate_goals", "can_change_goal"], bool(self._perception))
        self.spec = decode_spec({**manifest["agent"], **overrides, "fingerprint": fingerprint})
        self._episodes: dict[int, _Episode] = {}
        # The first query builds TensorRT's engine, which must not happen while the robot drives.
        blank = np.zeros((1, 1, 1, 3), np.uint8)
        self.reset(0, 0)
        self.act({0: Observation(blank, blank[0], np.zeros(3), 0)})

    def reset(self, slot: int, seed: int) -> None:
        self._episodes[slot] = self._create_episode(seed)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        return {slot: self._compute_decision(self._episodes[slot], batch[slot]) for slot in batch}

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return {slot: self._locate_candidates(query) for slot, query in batch.items()}

    def _create_episode(self, seed: int) -> _Episode:
        if self._is_recurrent:
            return _Episode(seed, state=np.zeros(self._shapes["state"], np.float32))
        memory = SpatialMemory(self._robot, self._camera) if self._is_scout else None
        return _Episode(seed, spatial_memory=memory)

    def _locate_candidates(self, query: GoalQuery) -> GoalEstimates:
        view = self._resize_image(query.observation.views[-1])[0]
        goals = (self._resize_image(image)[0] for image in query.candidates.values())
        chances = [self._perception.run(["chances"], {"goal": g, "view": view})[0] for g in goals]
        return GoalEstimates(*self._locator.locate_goals(np.stack(chances)))

    def _compute_decision(self, episode: _Episode, observation: Observation) -> Decision:
        memory = episode.spatial_memory
        if episode.goals is None or observation.is_new_goal:
            assert observation.goal_image is not None
            if memory and episode.goals:
                memory.grid.expect_next_goal()
            episode.goals = self._resize_image(observation.goal_image)
        goals, views = episode.goals, self._resize_image(observation.views[-1])
        rng = np.random.default_rng((episode.seed, observation.step))
        noise = rng.standard_normal(self._shapes["noise"], np.float32)
        odometry = np.asarray(observation.odometry, np.float32)
        inputs = dict(zip(INPUT_NAMES, (goals[-1], views[-1], odometry, noise)))
        if memory:
            images = {"goal": goals[0], "view": views[0]}
            output = PerceptionOutput(*self._perception.run(PerceptionOutput._fields, images))
            inputs[MEMORY_INPUT_NAME] = memory.update(output, views[0], observation.odometry)
        if self._is_recurrent:
            waypoints, value, stop = self._run_recurrent_policy(episode, observation, inputs)
        else:
            waypoints, value, stop = self._session.run(OUTPUT_NAMES, inputs)
        if not self.spec.can_stop:
            return Decision(round_waypoints(waypoints))
        has_arrived = memory.has_arrived if memory else bool(stop)
        # The graph of a model that has no value gives -1.
        return Decision(
            round_waypoints(waypoints), has_arrived, None if value < 0 else float(value)
        )

    def _run_recurrent_policy(
        self, episode: _Episode, observation: Observation, inputs: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Advance the state of `episode`, and return the outputs of OUTPUT_NAMES."""
        (primitive_count,) = self._shapes["primitive_noise"]
        values = (
            episode.state,
            np.array([episode.step_count], np.int64),
            np.array([observation.is_new_goal], bool),
            sample_primitive_noise(episode.seed, observation.step, primitive_count),
        )
        all_inputs = {**inputs, **dict(zip(RECURRENT_INPUT_NAMES, values))}
        *outputs, episode.state = self._session.run([*OUTPUT_NAMES, STATE_OUTPUT_NAME], all_inputs)
        episode.step_count += 1
        return outputs

    def _resize_image(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `image` resized for the perception network, if any, and then for the policy."""
        if self._perception:
            image = resize_image(image, self._perception.get_inputs()[0].shape[0])
        return image, resize_image(image, self._shapes["view"][0])


def _create_session(path: Path, device: str | None) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError("A bundle's policy needs onnxruntime: pip install onnxruntime") from error
    device_type, _, index = (device or "").lower().partition(":")
    installed = onnxruntime.get_available_providers()
    available = [key for key, name in _PROVIDERS.items() if name in installed]
    require(
        (not device_type or device_type in available) and (not index or index.isdigit()),
        f"This onnxruntime cannot run on '{device}'. Use {' or '.join(available)}.",
    )
    names = [_PROVIDERS[k] for k in available[available.index(device_type) if device_type else 0 :]]
    providers = [name if name == _CPU else (name, {"device_id": int(index or 0)}) for name in names]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # repeatable, and the other cores stay free for the watchdog
    return onnxruntime.InferenceSession(str(path), options, providers=providers)
