"""Replay a function's CUDA kernels from a graph, which removes their launch overhead."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3  # compilation and algorithm selection cannot be captured


class CudaGraphFunction:
    """Calls `function`, whose inputs must keep the shapes of the first call.

    The graph reads weights by address: it follows updates in place, but not `module.to`.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.cuda.device(inputs[0].device):
            graph = self._graph = self._graph or self._capture_graph(inputs)
            for static_input, value in zip(self._inputs, inputs, strict=True):
                static_input.copy_(value)
            graph.replay()
            return self._output.clone()

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [value.clone() for value in inputs]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                self._function(*self._inputs)
        torch.cuda.current_stream().wait_stream(stream)
        # The caller's other threads, such as a data loader's, may use CUDA during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._output = self._function(*self._inputs)
        return graph
