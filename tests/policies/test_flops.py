import torch

from policies.flops import count_flops


def test_fused_attention_is_counted():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    products, attention = 2 * 20 * (4 * 64 * 64 + 2 * 64 * 128), 2 * (2 * 2 * 10 * 10 * 64)
    function = torch.inference_mode()(lambda: layer(torch.zeros(2, 10, 64)))
    assert count_flops(function) == products + attention
