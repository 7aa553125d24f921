"""Exports NavWAM to ONNX, with normalisation and sampling. Some models add a perception graph."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agents.core import onnx_agent
from agents.mini import advance_episodes
from policies.mini.memory import ENTRY_SHAPE, SLOT_COUNT
from policies.mini.network import MiniNetwork
from policies.mini.primitives import PRIMITIVE_COUNT
from policies.navwam import canvas, diffusion
from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.network import Context, Network
from policies.navwam.policy import has_arrived
from policies.scout.mapping import spatial_memory
from policies.scout.mapping.perception_output import PerceptionOutput
from policies.scout.network import ScoutNetwork
from policies.scout.perception import VIEW_PX, PerceptionNetwork
from scenes.robot.profiles import Robot

_OPSET = 16  # the newest that onnxruntime 1.11, the first for JetPack 5, runs


class _SamplerGraph[NetworkType: Network](nn.Module):
    def __init__(self, network: NetworkType, sampler_steps: int | None) -> None:
        super().__init__()
        self.network = network
        config = self.config = self.network.config
        self.canvas = canvas.Canvas(config, self.network.frame_shape)
        self.levels = diffusion.compute_sigma_schedule(
            config.sigma_max, config.sigma_min, sampler_steps or config.sampler_steps
        )

    def create_inputs(self) -> dict[str, Tensor]:
        """Return an example of each argument of `forward`, by input name."""
        image = torch.zeros(self.config.view_px, self.config.view_px, 3, dtype=torch.uint8)
        examples = image, image, torch.zeros(3), torch.zeros(self.canvas.generated_shape)
        return dict(zip(onnx_agent.INPUT_NAMES, examples))

    def sample_outputs(self, context: Context, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the waypoints and the value, which is -1 for a model without one."""
        noise, mask = noise[None], self.canvas.conditioning_masks[canvas.POLICY]
        blank = torch.zeros_like(noise)
        frames = diffusion.sample_frames(self.network, context, blank, mask, noise, self.levels)
        outcome = self.canvas.read_generated_frames(frames)
        value = outcome.value[0]
        return outcome.actions[0], value if "value" in self.config.targets else 0 * value - 1


class _PolicyGraph(_SamplerGraph[Network]):
    def forward(
        self,
        goal: Tensor,
        view: Tensor,
        odometry: Tensor,
        noise: Tensor,
        memory: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        pixels = canvas.to_pixels(torch.stack([goal.float(), view.float()])[None])
        memory = None if memory is None else memory[None]
        inputs = self.canvas.write_known_frames(odometry[None], self.network.encode(pixels), memory)
        context, _ = self.network.build_context(inputs, None)
        waypoints, value = self.sample_outputs(context, noise)
        return waypoints, value, has_arrived(waypoints, value, self.config)


class _RecurrentPolicyGraph(_SamplerGraph[MiniNetwork]):
    def create_inputs(self) -> dict[str, Tensor]:
        examples = (
            torch.zeros(SLOT_COUNT, *ENTRY_SHAPE),
            torch.zeros(1, dtype=torch.long),
            torch.zeros(1, dtype=torch.bool),
            torch.zeros(PRIMITIVE_COUNT),
        )
        return super().create_inputs() | dict(zip(onnx_agent.RECURRENT_INPUT_NAMES, examples))

    def forward(
        self,
        goal: Tensor,
        view: Tensor,
        odometry: Tensor,
        noise: Tensor,
        state: Tensor,
        step: Tensor,
        is_new_goal: Tensor,
        primitive_noise: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        states, context, stops = advance_episodes(
            self.network,
            canvas.to_pixels(view[None]),
            self.network.senses.encode_goal(canvas.to_pixels(goal[None])),
            odometry[None],
            state[None],
            step,
            is_new_goal,
            primitive_noise[None],
        )
        return *self.sample_outputs(context, noise), stops[0], states[0]


class _PerceptionGraph(nn.Module):
    def __init__(self, senses: PerceptionNetwork) -> None:
        super().__init__()
        self.senses = senses

    def forward(self, goal: Tensor, view: Tensor) -> tuple[Tensor, ...]:
        goal_features = self.senses.encode_goal(canvas.to_pixels(goal[None]))
        outputs = self.senses(canvas.to_pixels(view[None]), goal_features)
        return tuple(output[0] for output in outputs)


class _OperatorDecomposition(TorchFunctionMode):
    """Rewrites the operators that the exporter lacks or mistranslates."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-2, -1)
        if func is Tensor.movedim:
            return func(args[0], *(axis % args[0].ndim for axis in args[1:]))
        if func is Tensor.unflatten:
            tensor, axis, sizes = args
            shape = list(tensor.shape)  # traced, since some sizes depend on the data
            return tensor.reshape(*shape[:axis], *sizes, *shape[axis + 1 :])
        return func(*args, **(kwargs or {}))


def export_graphs(path: Path, sampler_steps: int | None, robot: Robot) -> dict[str, bytes]:
    """Return the serialized graphs of the checkpoint at `path` for `robot`, by file name."""
    network, _ = load_checkpoint(path)
    if isinstance(network, MiniNetwork):
        network.set_robot(robot)
        recurrent = _RecurrentPolicyGraph(network, sampler_steps)
        outputs = *onnx_agent.OUTPUT_NAMES, onnx_agent.STATE_OUTPUT_NAME
        return {
            onnx_agent.POLICY_FILE: _export_graph(recurrent, recurrent.create_inputs(), outputs),
            onnx_agent.MATCHER_FILE: _export_perception(network.senses),
        }
    graph = _PolicyGraph(network, sampler_steps)
    inputs, graphs = graph.create_inputs(), {}
    if isinstance(network, ScoutNetwork):
        inputs[onnx_agent.MEMORY_INPUT_NAME] = torch.zeros(spatial_memory.FEATURE_COUNT)
        graphs[onnx_agent.PERCEPTION_FILE] = _export_perception(network.senses)
    return {onnx_agent.POLICY_FILE: _export_graph(graph, inputs, onnx_agent.OUTPUT_NAMES), **graphs}


def _export_perception(senses: PerceptionNetwork) -> bytes:
    images = dict.fromkeys(["goal", "view"], torch.zeros(VIEW_PX, VIEW_PX, 3, dtype=torch.uint8))
    return _export_graph(_PerceptionGraph(senses), images, PerceptionOutput._fields)


def _export_graph(graph: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str]) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad(), _OperatorDecomposition():
        warnings.simplefilter("ignore")  # shapes become constants, as intended
        torch.onnx.export(
            graph.eval(),
            tuple(tensor.clone() for tensor in inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            opset_version=_OPSET,
            dynamo=False,  # the torch.export exporter cannot convert these graphs below opset 18
        )
    return file.getvalue()
