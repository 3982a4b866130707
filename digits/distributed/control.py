"""Collectives of Python objects, between ranks that may wait hours for each other."""

import io
import pickle
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from digits.errors import UserError, summarize_error

# A download or the decoding of a data set can take this long. The watchdog detects a dead rank.
CONTROL_TIMEOUT = timedelta(days=7)


class ControlGroup:
    """It runs on the CPU, so it neither waits for a GPU nor has the step's timeout."""

    def __init__(self) -> None:
        self._group = _create_group(dist.group.WORLD)

    def gather[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value`. Its tensors are sent one by one, and not pickled."""
        tensors: list[Tensor] = []
        message = [_pickle_without_tensors(value, tensors) if dist.get_rank() == 0 else b""]
        dist.broadcast_object_list(message, 0, self._group)
        if dist.get_rank() == 0:
            for tensor in tensors:
                self._broadcast_bytes(tensor.detach().cpu().contiguous())
            tensors.clear()  # The pickler's class is a reference cycle that holds this list.
            return value

        class Unpickler(pickle.Unpickler):
            def persistent_load(_, layout: Any) -> Tensor:
                return self._broadcast_bytes(torch.empty(layout[0], dtype=layout[1]))

        return Unpickler(io.BytesIO(message[0])).load()

    def _broadcast_bytes(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0, self._group)
        return tensor


@cache
def _create_group(world: dist.ProcessGroup) -> Any:
    """One for each default group, which outlives a run."""
    backend = None if dist.get_backend(world) == "fake" else "gloo"
    try:
        return dist.new_group(backend=backend, timeout=CONTROL_TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            "the ranks cannot connect over gloo: set GLOO_SOCKET_IFNAME to the network interface "
            f"that joins the machines ({summarize_error(error)})"
        ) from None


def _pickle_without_tensors(value: Any, tensors: list[Tensor]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item)
            return tuple(item.shape), item.dtype

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
