"""A user's own `nn.Module`, by import path."""

from torch import nn

from digits.config.plugins import bind_arguments, get_parameters, import_object
from digits.config.schema import OBJECT_PREFIX, Model
from digits.errors import UserError
from digits.images.spec import InputSpec


def build_network(config: Model, spec: InputSpec, class_count: int) -> nn.Module:
    factory = import_object("model.name", config.name)
    known = {"classes": class_count, "num_classes": class_count, "input_shape": spec.shape}
    known |= {"in_channels": spec.channels, "in_chans": spec.channels}
    offered = {name: value for name, value in known.items() if name in get_parameters(factory)}
    network = bind_arguments("model.name", config.name, factory, 0, offered | config.args)()
    if not isinstance(network, nn.Module):
        raise UserError(f"model.name={config.name} does not make an nn.Module")
    return network


def refuse_missing_object(config: Model, _spec: InputSpec, _classes: int) -> nn.Module:
    kind = config.name.removeprefix(OBJECT_PREFIX)
    raise UserError(
        f"this run's model was passed to digits.train: in Python, pass model={kind}(...)"
    )
