"""The networks by name. Each is a plain `nn.Module`."""

from torch import nn

from digits.config.schema import Model
from digits.images.spec import InputSpec
from digits.models import custom, reader, resnet, sequential, timm_models
from digits.models.classifier import Classifier, Preprocess

__all__ = ["Classifier", "build_model"]

BUILDERS = {
    "sequential": sequential.build_network,
    "reader": reader.build_network,
    "custom": custom.build_network,
    "object": custom.refuse_missing_object,
}
PRETRAINED_BUILDERS = {"resnet": resnet.build_network, "timm": timm_models.build_network}


def build_model(
    config: Model,
    spec: InputSpec,
    class_count: int,
    pretrained: bool = False,
    network: nn.Module | None = None,
) -> Classifier:
    """Build on the CPU, or wrap the `network` given. Only `pretrained` reads any weights."""
    if network is None and config.kind in PRETRAINED_BUILDERS:
        network = PRETRAINED_BUILDERS[config.kind](config, spec, class_count, pretrained)
    elif network is None:
        network = BUILDERS[config.kind](config, spec, class_count)
    size = config.size if isinstance(config.size, int) else None
    model = Classifier(Preprocess(spec, size), network, config.views, config.mirror)
    model.probe(spec, class_count, f"model.name={config.name}")
    return model
