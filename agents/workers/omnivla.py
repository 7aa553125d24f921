"""OmniVLA and OmniVLA-edge, built from the classes in a checkout of NHirose/OmniVLA."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agents.core.protocol import AgentSpec, Observation
from agents.workers.checkpoint_reader import load_weights
from agents.workers.model import GNM_DOMAINS, Prediction, UpstreamModel
from scenes.common.errors import require

_IMAGE_GOAL, _TEXT_GOAL = 6, 7  # upstream's modality ids
_FRAME_S = 1 / 3
_SPEC_FIELDS: dict[str, Any] = {
    "fingerprint": "",
    "horizon": 8,
    "history_interval_s": _FRAME_S,
    "waypoint_interval_s": _FRAME_S,
    "trained_on": "real recordings (GNM, LeLaN, FrodoBots and BDD)",
    "training_domains": GNM_DOMAINS,
    "sampler": "none",
}


def _enter_checkout(checkout: str) -> None:
    os.chdir(Path(checkout, "inference"))  # its scripts import from ".."
    sys.path[1:1] = [os.getcwd(), checkout]


class OmniVla(UpstreamModel):
    """Upstream's script builds and runs each batch. Its loader is replaced, because it needs
    CUDA, unpickles without restriction, and runs code from the checkpoint directory.
    """

    def __init__(self, checkout: str, checkpoint: str, heads: list[str], **options: Any) -> None:
        super().__init__(**options)
        _enter_checkout(checkout)
        import run_omnivla as script
        from transformers import AutoTokenizer

        self._script = script
        self._vla = self._load_vla(checkpoint)
        self._require_bidirectional_attention()
        width = self._vla.llm_dim
        head = script.L1RegressionActionHead_idcat(width, width, script.ACTION_DIM)
        projector = script.ProprioProjector(llm_dim=width, proprio_dim=script.POSE_DIM)
        self._head = load_weights(head, heads[0]).to(self.device, torch.bfloat16)
        self._projector = load_weights(projector, heads[1]).to(self.device)

        image_processor = script.PrismaticImageProcessor.from_pretrained(checkpoint)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
        processor = script.PrismaticProcessor(image_processor, tokenizer)
        self._processors = script.ActionTokenizer(tokenizer), processor
        self._runner = script.Inference(None, None, None, None, None, *self._processors)
        strategy = image_processor.image_resize_strategy
        preprocessing = f"4:3, then the checkpoint's processor ({strategy})"
        spec = AgentSpec("omnivla", preprocessing=preprocessing, large=True, **_SPEC_FIELDS)
        self.set_spec(spec, self._vla, self._head, self._projector)

    def predict(self, batch: list[Observation], rngs: list[np.random.Generator]) -> Prediction:
        return torch.cat([self._predict_path(observation) for observation in batch]), None

    def _predict_path(self, observation: Observation) -> torch.Tensor:
        script, is_text_goal = self._script, observation.goal_image is None
        # The script reads the modality from globals that only its own __main__ sets.
        vars(script).update(
            satellite=False, pose_goal=False, image_goal=not is_text_goal, lan_prompt=is_text_goal
        )
        view = self.crop_view(observation.views[-1])
        text = observation.goal_text if is_text_goal else "xxxx"
        goal = view if is_text_goal else self.crop_view(observation.goal_image)
        np.random.seed(0)  # it pads the action tokens randomly, and the model masks them
        inputs = self._runner.data_transformer_omnivla(
            view, text, goal, np.zeros(4), script.PurePromptBuilder, *self._processors
        )
        patch_count = 2 * self._vla.vision_backbone.get_num_patches() + 1  # view, goal and pose
        with torch.autocast("cpu", torch.bfloat16, enabled=self.device.type == "cpu"):
            path, modality = self._runner.run_forward_pass(
                vla=self._vla,
                action_head=self._head,
                noisy_action_projector=None,
                pose_projector=self._projector,
                batch=inputs,
                action_tokenizer=self._processors[0],
                device_id=self.device,
                use_l1_regression=True,
                use_diffusion=False,
                use_film=False,
                num_patches=patch_count,
            )
        require(
            int(modality) == (_TEXT_GOAL if is_text_goal else _IMAGE_GOAL),
            f"This checkout gave the model modality {int(modality)}, so it would ignore the goal. "
            "Undo the changes to inference/run_omnivla.py.",
        )
        return path

    def _load_vla(self, checkpoint: str) -> Any:
        vla, loading_info = self._script.OpenVLAForActionPrediction_MMNv1.from_pretrained(
            checkpoint,
            torch_dtype=torch.bfloat16,
            low_cpu_mem_usage=True,
            use_safetensors=True,
            output_loading_info=True,
        )
        missing = loading_info["missing_keys"]
        require(not missing, f"{checkpoint} lacks tensors like {missing[:1]}. Download it again.")
        vla.vision_backbone.set_num_images_in_input(2)
        return vla.to(self.device, torch.bfloat16).eval()

    @torch.no_grad()
    def _require_bidirectional_attention(self) -> None:
        """Reject stock transformers, which is causal and reports the same version as the fork."""
        mask = torch.tensor([[1, 0, 1]], device=self.device)  # a real query masks the pose
        first, second = (
            self._vla.language_model(mask.new_tensor([[1, 3, last]]), mask).logits[0, 0]
            for last in (4, 5)
        )
        require(
            not torch.equal(first, second),
            "OmniVLA needs bidirectional attention, and this environment's transformers is causal. "
            "In it, run: pip install git+https://github.com/moojink/transformers-openvla-oft.git",
        )


class OmniVlaEdge(UpstreamModel):
    def __init__(self, checkout: str, checkpoint: str, **options: Any) -> None:
        super().__init__(**options)
        _enter_checkout(checkout)
        from model_omnivla_edge import OmniVLA_edge

        network = OmniVLA_edge(
            context_size=5,
            len_traj_pred=8,
            obs_encoding_size=1024,
            mha_num_attention_heads=4,
            mha_num_attention_layers=4,
            mha_ff_dim_factor=4,
        )
        self._network = load_weights(network, checkpoint).to(self.device)
        self._blank_map = self.preprocess_views([np.zeros((2, 96, 96, 3), np.uint8)], (96, 96))
        preprocessing = "4:3, bicubic to 96x96, ImageNet normalisation"
        spec = AgentSpec("omnivla-edge", history=6, preprocessing=preprocessing, **_SPEC_FIELDS)
        self.set_spec(spec, self._network)

    def predict(self, batch: list[Observation], rngs: list[np.random.Generator]) -> Prediction:
        batch_size = len(batch)
        views = self.preprocess_views([observation.views for observation in batch], (96, 96))
        # The model passes get_device() to .to(), and for the CPU that would be -1.
        views.get_device = lambda: self.device  # type: ignore[method-assign, assignment, return-value]
        paths, _, _ = self._network(
            views,
            views.new_zeros(batch_size, 4),  # the pose, the map and the text are masked
            torch.cat([self._blank_map.expand(batch_size, -1, -1, -1), views[:, -3:]], 1),
            self.preprocess_views([[observation.goal_image] for observation in batch], (96, 96)),
            torch.full((batch_size,), _IMAGE_GOAL, device=self.device),
            views.new_zeros(batch_size, 512),
            self.preprocess_views([observation.views[-1:] for observation in batch], (224, 224)),
        )
        return paths, None
