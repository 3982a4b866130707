"""torchvision's ResNets, with ImageNet weights from Hugging Face, from a file, or not at all."""

from torch import nn

from digits.config.schema import Model
from digits.errors import UserError
from digits.images.spec import InputSpec
from digits.models.weights import WEIGHTS_ERRORS, find_weights_file, read_weights

STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build_network(
    config: Model, _spec: InputSpec, class_count: int, reads_weights: bool
) -> nn.Module:
    import torchvision  # It takes a second to import, and no other model needs it.

    network = torchvision.models.get_model(config.name, num_classes=class_count)
    if config.weights and reads_weights:
        _load_body_weights(network, config.weights)
    return network


def _load_body_weights(network: nn.Module, weights: str) -> None:
    path = find_weights_file(weights)
    try:
        state = read_weights(path, network.state_dict())
        head = {name: value for name, value in network.state_dict().items() if name[:3] == "fc."}
        network.load_state_dict({**state, **head})
    except WEIGHTS_ERRORS:
        raise UserError(f"model.weights={weights} is not a state_dict of this ResNet") from None
