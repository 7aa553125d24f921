"""Goal text as T5 embeddings. The encoder is loaded only for text that is not in the cache."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policies.extras import require_cosmos_extra
from policies.navwam.config import COSMOS_REPOSITORY, NavwamConfig
from policies.navwam.pretrained import DOWNLOAD_INSTRUCTIONS
from scenes.common.errors import UserError, require

Arrays = Mapping[str, np.ndarray]
ArrayCache = Callable[[str, object, Callable[[], Arrays]], Arrays]  # as scenes.cache.cached_arrays


class TextEncoder:
    def __init__(self, config: NavwamConfig, cache: ArrayCache) -> None:
        self._config, self._cache = config, cache
        directory = Path(config.text_encoder).expanduser()
        self._source = str(directory) if directory.is_dir() else config.text_encoder
        files = sorted(directory.rglob("*.safetensors")) if directory.is_dir() else []
        self._key = self._source, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        # A copy of Cosmos stores the T5 tokenizer and encoder in two subdirectories.
        self._is_cosmos = self._source == COSMOS_REPOSITORY or (directory / "text_encoder").is_dir()

    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Return (B, text_tokens, text_width) embeddings of `texts`, padded with zeros."""
        config = self._config
        padded = np.zeros((len(texts), config.text_tokens, config.text_width), np.float32)
        for row, text in zip(padded, texts):
            key = (self._key, config.text_tokens, text)
            tokens = self._cache("text", key, functools.partial(self._encode_text, text))["tokens"]
            require(
                tokens.shape[1] == config.text_width,
                f"{self._source} has a width of {tokens.shape[1]}, and {config.name} reads "
                f"{config.text_width}. Give --text-encoder a T5 of that width.",
            )
            row[: len(tokens)] = tokens
        return torch.from_numpy(padded)

    def unload_encoder(self) -> None:
        """Free the encoder's memory until it is next needed."""
        self.__dict__.pop("_encoder", None)

    @torch.inference_mode()
    def _encode_text(self, text: str) -> Arrays:
        tokenizer, encoder = self._encoder
        token_ids = tokenizer(text, return_tensors="pt").input_ids
        require(
            token_ids.shape[1] <= self._config.text_tokens,
            f"The goal text '{text[:60]}...' has {token_ids.shape[1]} tokens, and "
            f"{self._config.name} reads up to {self._config.text_tokens}. Shorten it.",
        )
        return {"tokens": encoder(token_ids.to(encoder.device))[0][0].float().cpu().numpy()}

    @functools.cached_property
    @require_cosmos_extra("Goal text", "transformers")
    def _encoder(self) -> tuple[Any, Any]:
        subfolders = ("tokenizer", "text_encoder") if self._is_cosmos else ("", "")
        from transformers import AutoTokenizer, T5EncoderModel

        try:
            tokenizer = AutoTokenizer.from_pretrained(self._source, subfolder=subfolders[0])
            encoder = T5EncoderModel.from_pretrained(self._source, subfolder=subfolders[1])
        except (OSError, ValueError) as error:
            remedy = DOWNLOAD_INSTRUCTIONS if self._is_cosmos else "Give a T5's path or hub name."
            raise UserError(
                f"The text encoder {self._source} did not load ({type(error).__name__}). {remedy}"
            ) from error
        if torch.cuda.is_available():
            encoder = encoder.to("cuda", torch.bfloat16)
        return tokenizer, encoder.eval()
