"""The user's callbacks: plain objects with any of the methods in HOOKS."""

from collections.abc import Sequence
from typing import Any

from digits.config.plugins import bind_arguments, import_object
from digits.config.schema import Callback
from digits.data.batch import Batch
from digits.errors import UserError

HOOKS = (
    "on_train_start",
    "on_batch",
    "before_optimizer_step",
    "on_step_end",
    "on_validation",
    "on_train_end",
)


class Callbacks:
    def __init__(self, configs: Sequence[Callback]) -> None:
        self.instances = list(map(_build_callback, configs))
        self._hooks = {
            hook: [getattr(each, hook) for each in self.instances if hasattr(each, hook)]
            for hook in HOOKS
        }

    def __bool__(self) -> bool:
        return bool(self.instances)

    def call_hook(self, hook: str, *arguments: Any) -> None:
        for method in self._hooks[hook]:
            method(*arguments)

    def transform_batch(self, trainer: Any, batch: Batch) -> Batch:
        for method in self._hooks["on_batch"]:
            changed = method(trainer, batch)
            if not isinstance(changed, Batch | None):
                raise UserError(
                    f"{method.__qualname__} should return batch._replace(...), or nothing"
                )
            batch = changed or batch
        return batch


def _build_callback(config: Callback) -> Any:
    factory = import_object("callbacks", config.name)
    callback = bind_arguments("callbacks", config.name, factory, 0, config.args)()
    # A misspelt hook would never be called.
    prefixes = ("on_", "before_", "after_")
    hook_names = [
        n for n in dir(callback) if n.startswith(prefixes) and callable(getattr(callback, n))
    ]
    if (unknown := [name for name in hook_names if name not in HOOKS]) or not hook_names:
        has = f"has {unknown[0]}, which is not" if unknown else "needs"
        raise UserError(f"callbacks={config.name} {has} one of the hooks {', '.join(HOOKS)}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise UserError(f"callbacks={config.name} needs both state_dict and load_state_dict")
    return callback
