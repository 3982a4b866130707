"""A `Task` owns all that depends on the kind of label: targets, loss, metrics and decoding."""

import inspect

from digits.config.plugins import import_object
from digits.config.schema import Model
from digits.errors import UserError
from digits.tasks.base import Predictions, Task
from digits.tasks.classification import Classification
from digits.tasks.ctc import TextRecognition
from digits.tasks.metrics import Metrics
from digits.tasks.multilabel import MultiLabel

__all__ = ["Metrics", "Predictions", "Task", "get_task_class"]

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": MultiLabel,
    "ctc": TextRecognition,
}


def get_task_class(config: Model, trust_code: bool = True) -> type[Task]:
    name = config.task_name
    if name in TASKS:
        return TASKS[name]
    if not trust_code:
        raise UserError(
            f"this model's task is {name}: to import and run that code, pass --trust-code "
            "or, in Python, trust_code=True"
        )
    task_class = import_object("model.task", name)
    if not (inspect.isclass(task_class) and issubclass(task_class, Task)):
        raise UserError(f"model.task={name} should be a subclass of digits.tasks.Task")
    if missing := sorted(task_class.__abstractmethods__):
        raise UserError(f"model.task={name} needs to define {', '.join(missing)}")
    return task_class
