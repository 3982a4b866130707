"""Recording a function of fixed tensors once, to replay it without Python's overhead."""

import gc
from collections.abc import Callable

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from digits.distributed.cooperative import is_cooperative
from digits.distributed.hardware import get_device_memory
from digits.speed.kernels import optimize_graph
from digits.speed.narrow_convs import optimize_narrow_convs

Segment = Callable[[], object]  # Its inputs and outputs are tensors that it modifies in place.


def trace_on_cpu(segment: Segment, model: nn.Module) -> Segment:
    """The replay runs the bare kernels, some of them faster ones. Tracing runs `segment` once."""

    def run_segment() -> None:
        segment()

    with optimize_narrow_convs(model):
        module = make_fx(run_segment)()
    return torch.inference_mode()(optimize_graph(module).forward)


class GraphRecorder:
    """CUDA graphs that share one memory pool, as no segment leaves a temporary to the next."""

    def __init__(self, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each stream, which concurrent trials' graphs must not share.
        self.stream = torch.cuda.current_stream() if is_cooperative() else torch.cuda.Stream()
        self.device = device
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Segment) -> bool:
        """Run `function` eagerly, and return whether its memory fits on the GPU twice more.

        A graph's pool is private, so evaluation needs as much memory again.
        """
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        self._run_on_stream(function)
        needed = torch.cuda.memory_reserved() - reserved
        free = min(torch.cuda.mem_get_info()[0], get_device_memory(self.device) - needed)
        torch.cuda.empty_cache()  # No other stream could reuse the warm-up's memory.
        return free > 2 * needed

    def record(self, segment: Segment) -> Segment:
        graph = torch.cuda.CUDAGraph()

        def capture_segment() -> None:
            gc.disable()  # Collecting an earlier run's graph would invalidate the capture.
            # A fetcher's thread may pin memory meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                segment()
            finally:
                gc.enable()
                graph.capture_end()

        self._run_on_stream(capture_segment)
        return graph.replay

    def _run_on_stream(self, function: Segment) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            function()
        torch.cuda.synchronize()
