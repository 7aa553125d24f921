import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from policies.navwam.checkpoint import load_checkpoint, save_checkpoint
from policies.navwam.config import MODELS
from policies.navwam.pretrained import load_pretrained_network
from policies.navwam.training import lora
from policies.registry import make_network
from scenes.common.errors import UserError

diffusers = pytest.importorskip("diffusers")
TINY = MODELS["navwam-tiny"]

# From diffusers' names to those in NVIDIA's own files.
ORIGINAL_NAMES = {
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "blocks",
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "output_proj",
    r"to_([qkv])": r"\1_proj",
    r"norm_([qk])": r"\1_norm",
    r"ff\.net\.0\.proj": "mlp.layer1",
    r"ff\.net\.2": "mlp.layer2",
}


@pytest.fixture
def network():
    torch.manual_seed(0)
    return make_network(TINY).eval()


@pytest.fixture
def inputs():
    torch.manual_seed(1)
    times = torch.tensor([[0.9] * 5, [0, 0.8, 0.8, 0.8, 0.8]])
    return torch.randn(2, 4, 16, 4, 4), torch.randn(2, 5, 16, 4, 4), times


@pytest.fixture
def base(network, tmp_path):
    """A configuration whose `base` directory has the layout of NVIDIA's repository."""
    network.vae.register_to_config(latents_mean=[0.5] * 16)
    network.vae.save_pretrained(tmp_path / "vae")
    network.transformer.save_pretrained(tmp_path / "transformer")
    state = {"net.blocks.0.self_attn.q_norm._extra_state": io.BytesIO(b"settings")}
    for name, tensor in network.transformer.state_dict().items():
        for pattern, replacement in ORIGINAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        state.update({f"net.{name}": tensor, f"net_ema.{name}": tensor + 1})
    torch.save({**state, "net.pos_embedder.seq": torch.arange(9)}, tmp_path / "model-480p-16fps.pt")
    return replace(TINY, base=str(tmp_path), variant="480p-16fps")


def predict_velocity(network, inputs):
    known, frames, times = inputs
    return network(network.build_context(known, None)[0], frames, times)


def test_2b_network_has_paper_parameter_count_and_frame_shape():
    network = make_network(MODELS["navwam-2b"], empty=True)
    assert sum(p.numel() for p in network.transformer.parameters()) // 10**7 == 195
    assert network.transformer.patch_embed.proj.weight.shape == (2048, 72)
    assert network.frame_shape == (16, 28, 28)


def test_denoiser_matches_diffusers_class_with_padding_mask(network, inputs, monkeypatch):
    # It needs torchvision only to resize the padding mask, which is already the right size.
    transforms = SimpleNamespace(
        functional=SimpleNamespace(resize=lambda mask, *_, **__: mask),
        InterpolationMode=SimpleNamespace(NEAREST=None),
    )
    module = diffusers.models.transformers.transformer_cosmos
    monkeypatch.setattr(module, "transforms", transforms, raising=False)
    settings = {**network.transformer.config, "in_channels": 17, "concat_padding_mask": True}
    reference = diffusers.CosmosTransformer3DModel.from_config(settings)
    reference.load_state_dict(network.transformer.state_dict())
    known, frames, times = inputs
    condition_mask = torch.tensor([[1.0] * 4 + [0] * 5, [1] * 5 + [0] * 4])[:, None, :, None, None]
    expected = reference(
        hidden_states=torch.cat([known, frames], 1).transpose(1, 2),
        timestep=(1 - condition_mask) * times[:, -1].view(2, 1, 1, 1, 1),
        encoder_hidden_states=torch.zeros(2, 512, TINY.text_width),
        condition_mask=condition_mask.expand(-1, -1, -1, 4, 4),
        padding_mask=torch.zeros(1, 1, 4, 4),
    ).sample.transpose(1, 2)
    assert predict_velocity(network, inputs).allclose(expected[:, 4:], atol=1e-5)


@torch.no_grad()
def test_truncated_clip_matches_33_frame_clip(network):
    pixels = torch.rand(1, 4, 3, 32, 32) * 2 - 1
    clip = torch.full((1, 33, 3, 32, 32), -1.0)
    for image, slot in zip(pixels[0], (2, 3, 6, 7)):
        clip[0, 4 * (slot - 1) + 1 : 4 * slot + 1] = image
    raw, config = network.vae.encode(clip.transpose(1, 2)).latent_dist.mode(), network.vae.config
    mean, std = torch.tensor([config.latents_mean, config.latents_std])[..., None, None]
    expected_latents = (raw.transpose(1, 2) - mean) / std
    latents = network.encode(pixels)
    for actual, slots in zip(latents, (0, [2, 3], [6, 7])):
        assert actual.allclose(expected_latents[:, slots], atol=1e-6)
    assert network.encode(pixels[:, :2]).conditioning.equal(latents.conditioning)
    expected = network.vae.decode(raw).sample.transpose(1, 2)[:, [21, 25]]
    assert network.decode(pixels[:, :2], latents.futures, torch.zeros(1, 4, 3)).allclose(
        expected, atol=1e-4
    )


@pytest.mark.parametrize("variant", ["480p-16fps", "diffusers"])
def test_pretrained_weights_round_trip_through_checkpoint(network, base, inputs, variant, tmp_path):
    loaded = load_pretrained_network(replace(base, variant=variant))
    save_checkpoint(tmp_path / "model.safetensors", loaded.config, loaded.state_dict(), {})
    reloaded, _ = load_checkpoint(tmp_path / "model.safetensors")
    assert predict_velocity(reloaded, inputs).allclose(predict_velocity(network, inputs), atol=1e-6)
    assert reloaded.config.variant == variant and (reloaded.statistics[0] == 0.5).all()
    assert not any(weight.requires_grad for weight in reloaded.vae.parameters())
    assert all(weight.requires_grad for weight in reloaded.transformer.parameters())


def test_mismatched_weights_are_rejected(network, base, tmp_path):
    file = tmp_path / "transformer" / "diffusion_pytorch_model.safetensors"
    weights = network.transformer.state_dict()
    for damaged in ({**weights, "extra": torch.ones(1)}, dict(list(weights.items())[1:])):
        save_file(damaged, file)
        with pytest.raises(UserError, match="1 tensors are missing, extra"):
            load_pretrained_network(replace(base, variant="diffusers"))
    with pytest.raises(UserError, match=r"has no model-720p-16fps\.pt"):
        load_pretrained_network(replace(base, variant="720p-16fps"))
    torch.save({"net.code": json.loads}, tmp_path / "model-480p-16fps.pt")
    with pytest.raises(UserError, match="holds more than weights"):
        load_pretrained_network(base)


def test_missing_gated_weights_error_gives_download_instructions(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"accept the licence.*hf auth login.*--base"):
        load_pretrained_network(MODELS["navwam-2b"])


def test_merged_lora_weights_match_adapted_network(network, inputs):
    merged, before = make_network(TINY), predict_velocity(network, inputs)
    lora.add_adapters(network.transformer, 2)
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    assert trained and all(".lora_" in name for name in trained)
    for weight in trained.values():
        torch.nn.init.normal_(weight, std=0.1)
    merged.load_state_dict(lora.merge_adapter_weights(network))
    assert predict_velocity(merged, inputs).allclose(predict_velocity(network, inputs), atol=1e-4)
    assert not predict_velocity(merged, inputs).allclose(before, atol=1e-2)
