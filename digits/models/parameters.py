"""The roles of a network's parameters: its head, and its layers' weight matrices."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
SCRIPTED_NAMES = ("Linear", "Conv1d", "Conv2d")


class HeadTracer(TorchFunctionMode):
    """Records the last matrix that a forward pass uses, and every parameter used from then on."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: set[Tensor] = set()

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        used = {each for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter)}
        if isinstance(result, Tensor):  # Reading a shape or a dtype is not a use.
            if any(each.ndim > 1 for each in used):
                self.parameters = set()
            self.parameters |= used
        return result

    def find_head_names(self, network: nn.Module) -> set[str]:
        """TorchScript hides its operators, so its head is its last registered layer."""
        has_script = any(
            type(each).__module__.startswith("torch.jit") for each in network.modules()
        )
        if has_script or hasattr(network, "get_classifier"):
            return find_declared_head_names(network)
        return {name for name, each in network.named_parameters() if each in self.parameters}


def find_declared_head_names(network: nn.Module) -> set[str]:
    """The parameters of timm's classifier, or else of the last registered layer."""
    named = dict(network.named_parameters())
    if hasattr(network, "get_classifier"):
        heads = network.get_classifier()  # type: ignore[operator]
        heads = heads if isinstance(heads, tuple | list) else [heads]
        own = {parameter for head in heads for parameter in head.parameters()}
        return {name for name, parameter in named.items() if parameter in own}
    layers = {name: name.rpartition(".")[0] for name in named}
    last_layer = next(reversed(layers.values()), None)
    return {name for name, layer in layers.items() if layer == last_layer}


def find_matrix_names(network: nn.Module) -> set[str]:
    """The weights of linear maps. Tokens, embeddings and layer scales also have several axes."""
    return {
        name
        for prefix, layer in network.named_modules()
        if isinstance(layer, MATRIX_LAYERS) or getattr(layer, "original_name", "") in SCRIPTED_NAMES
        for name, parameter in layer.named_parameters(prefix)
        if parameter.ndim > 1 and "weight" in name.removeprefix(prefix)
    }
