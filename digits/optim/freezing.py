"""Which parameters a stage trains."""

from collections.abc import Collection

from torch import nn

from digits.errors import UserError


def select_trained_parameters(
    network: nn.Module, head: Collection[str], freeze: list[str]
) -> set[str]:
    names = {name for name, parameter in network.named_parameters() if parameter.requires_grad}
    trained = set(names)
    for module_name in freeze:
        frozen = {name for name in names if f"{name}.".startswith(f"{module_name}.")}
        if module_name == "body":
            frozen = names - set(head)
        elif not frozen:
            known = ", ".join(name for name, _ in network.named_children())
            raise UserError(f"stages: cannot freeze {module_name}; the model has body, {known}")
        trained -= frozen
    if not trained and freeze:
        raise UserError("stages: a stage freezes every parameter")
    if not trained:
        raise UserError("the model has nothing to train")
    return trained
