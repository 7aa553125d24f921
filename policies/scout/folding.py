"""Fold batch normalisation into convolutions, for inference."""

import copy

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from policies.navwam.encoder import NormedConv


class _FoldedConv(nn.Module):
    """An eval-mode `NormedConv`, with one convolution per stream."""

    def __init__(self, source: NormedConv) -> None:
        super().__init__()
        self.convs = nn.ModuleList(fuse_conv_bn_eval(source.conv, norm) for norm in source.norms)  # type: ignore[arg-type]

    def forward(self, x: Tensor, stream: int = 0) -> Tensor:
        return self.convs[stream](x).relu_()


def fold_batch_norms[Network: nn.Module](network: Network) -> Network:
    """Return an eval-mode copy of `network` whose outputs differ only by rounding."""
    network = copy.deepcopy(network).eval()
    for name, module in list(network.named_modules()):
        if isinstance(module, NormedConv):
            network.set_submodule(name, _FoldedConv(module))
    return network
