"""Count torch's floating-point operations in this process."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch


def count_flops(function: Callable[[], object]) -> int:
    """Return the matmul, convolution and attention FLOPs of `function`; a multiply-add is two."""
    from torch.utils.flop_counter import FlopCounterMode  # imports triton, and counts are cached

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    cpu_kernels = {cpu_attention: _count_attention_flops}
    # torch.nn's fused attention kernels would hide their products.
    fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with FlopCounterMode(display=False, custom_mapping=cpu_kernels) as counter:
            function()
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath_enabled)
    return counter.get_total_flops()


def _count_attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
