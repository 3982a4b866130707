"""The state of a run's plug-ins. It is saved for each rank, as the ranks see different samples."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from digits.checkpoint.serialization import pack_state, unpack_state
from digits.distributed.context import DistributedContext


def get_state(component: Any) -> Any:
    return component.state_dict() if hasattr(component, "state_dict") else None


def restore_state(component: Any, state: Any) -> None:
    if state is not None and hasattr(component, "load_state_dict"):
        component.load_state_dict(state)


def gather_states(plugins: Mapping[str, Any], context: DistributedContext) -> list[dict[str, Any]]:
    """The plug-ins' states from every rank, on the CPU."""
    own = context.run_on_all(lambda: pack_state({n: get_state(p) for n, p in plugins.items()}))
    return [unpack_state(*packed) for packed in context.gather(own)]


def restore_states(
    plugins: Mapping[str, Any], states: list[dict[str, Any]], context: DistributedContext
) -> None:
    """Restore this rank's states or, if the world size has changed, rank 0's."""
    own = states[context.rank if len(states) == context.world_size else 0]
    own = tree_map_only(Tensor, lambda tensor: tensor.to(context.device, copy=True), own)
    for name, plugin in plugins.items():
        restore_state(plugin, own[name])
