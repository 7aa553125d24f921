"""Initialize a NavWAM network: randomly, from Cosmos, or by adapting a checkpoint."""

from dataclasses import replace
from typing import Any

import torch

from policies.navwam.checkpoint import load_checkpoint
from policies.navwam.config import MODELS, TARGETS, NavwamConfig
from policies.navwam.network import Network
from policies.navwam.pretrained import load_pretrained_network
from policies.registry import make_network
from policies.training.presets import DEFAULT_MODEL, ModelOptions
from policies.weights import find_checkpoint
from scenes.common.errors import require

_CONFIG_OPTIONS = ("horizon", "targets", "goal", "prompt", "text_encoder", "base", "variant")


def initialize_network(
    options: ModelOptions, data_horizon: int
) -> tuple[Network, dict[str, Any] | None]:
    """Return the initial network and the training record of `options.init`, if given."""
    if options.init is None:
        preset = MODELS[options.model or DEFAULT_MODEL]
        config = _apply_options(replace(preset, horizon=data_horizon), options)
        return load_pretrained_network(config) if config.base else make_network(config), None

    require(
        options.base is None and options.variant is None,
        "A checkpoint holds all its weights, so --init takes no --base or --variant. Drop them.",
    )
    source, provenance = load_checkpoint(find_checkpoint(options.init))
    config = source.config
    if options.model not in (None, get_preset_name(config)):
        target = MODELS[str(options.model)]
        require(
            target.backbone == config.backbone,
            f"{options.init} is {config.name}, whose weights do not fit {target.name}. "
            "Drop --model or --init.",
        )
        config = replace(config, name=target.name, targets=target.targets, goal=target.goal)
    return _adapt_network(source, _apply_options(config, options)), provenance


def get_preset_name(config: NavwamConfig) -> str:
    """Return the name of `config` without the target list that an ablated model appends."""
    return config.name.partition(" ")[0]


def _apply_options(config: NavwamConfig, options: ModelOptions) -> NavwamConfig:
    overrides = {k: v for k, v in vars(options).items() if k in _CONFIG_OPTIONS and v is not None}
    is_goal_free, config = config.goal == "none", replace(config, **overrides)
    if config.backbone == "nano":
        for setting in ("base", "variant", "prompt", "lora_rank"):
            flag = "--" + setting.replace("_", "-")
            require(not getattr(options, setting), f"{config.name} takes no {flag}. Drop it.")
    require(not (is_goal_free and options.goal), f"{config.name} never sees the goal. Drop --goal.")
    require(config.base or not options.variant, "--variant needs --base, whose file it names.")
    require(
        not (options.prompt and config.goal == "text"),
        "A model with a text goal reads that instead of a prompt. Drop --prompt.",
    )
    require(
        config.reads_text or not options.text_encoder,
        "--text-encoder is used only with --goal text or --prompt. Add one, or drop it.",
    )
    if options.targets is not None and options.targets != TARGETS:
        config = replace(config, name=f"{get_preset_name(config)} ({', '.join(config.targets)})")
    if config.base and not config.variant:
        config = replace(config, variant=MODELS["navwam-2b"].variant)
    if options.base and config.text_encoder == MODELS["navwam-2b"].base:
        config = replace(config, text_encoder=options.base)
    return config


def _adapt_network(source: Network, config: NavwamConfig) -> Network:
    """Return `source` under `config`. Cosmos fits any horizon and goal; others copy overlaps."""
    if not config.is_small:
        source.config = config
        return source
    network, weights = make_network(config), source.state_dict()
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if name in weights:
                overlap = tuple(map(slice, map(min, tensor.shape, weights[name].shape)))
                tensor.zero_()[overlap] = weights[name][overlap]
            elif name.startswith("embed_text.1."):
                tensor.zero_()  # the new text input initially has no effect
    return network
