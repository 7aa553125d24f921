"""DINO image features, whose cosine similarity measures shared content."""

import itertools

import numpy as np
import torch

from policies.extras import require_cosmos_extra
from scenes.common.errors import UserError
from scenes.robot.images import resize_image

_INPUT_PX = 224
_BATCH_SIZE = 8
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class DinoEncoder:
    def __init__(self, model: str, device: str | None = None) -> None:
        """`model` is the Hugging Face name or directory of a DINO or DINOv2 model."""
        with require_cosmos_extra("DINO", "transformers"):
            import transformers
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network = transformers.AutoModel.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise UserError(
                f"{model} cannot be loaded ({str(error).splitlines()[0]}). Go online once, or "
                "give the directory of a DINO model."
            ) from error
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._network = network.to(self._device).eval()

    @torch.inference_mode()
    def __call__(self, views: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """Return the (N, D) unit-norm class tokens of uint8 (H, W, 3) `views` of any size."""
        tokens = []
        for batch in itertools.batched(views, _BATCH_SIZE, strict=False):
            resized = [resize_image(view, _INPUT_PX) for view in batch]
            pixels = (torch.from_numpy(np.stack(resized)) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
            output = self._network(pixel_values=pixels.permute(0, 3, 1, 2).to(self._device))
            tokens.append(output.last_hidden_state[:, 0].float().cpu())
        return torch.nn.functional.normalize(torch.cat(tokens), dim=-1).numpy()
