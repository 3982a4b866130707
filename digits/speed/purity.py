"""Whether the user's Python code can be replaced by a replay of the kernels that it launches."""

import dis
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Packages whose training code has no Python state that changes from step to step.
STATIC_PACKAGES = ("torch", "torchvision", "timm", "accelerate", "typing_extensions", "digits")
PURE_MODULES = ("torch", "math", "_operator")
PURE_BUILTINS = {
    *("abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "isinstance", "iter", "len"),
    *("max", "min", "pow", "round", "sorted", "sum", "get", "items", "keys", "values"),
}
MUTATING_OPCODES = {
    *("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE"),
    *("DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"),
}


class SideEffectError(BaseException):
    """Derives from BaseException, so that the inspected code does not catch it."""


@contextmanager
def forbid_side_effects(device: torch.device) -> Iterator[None]:
    """Raise SideEffectError before any other package's code could change host state or do I/O.

    It errs towards refusal: filling a local list looks the same as filling a module's. Waiting for
    a GPU raises RuntimeError, as it would invalidate a capture.
    """
    with ExitStack() as stack:
        # Autograd's own threads would run the user's backward code without the profile function.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if device.type != "cpu":
            stack.enter_context(_HostTensorGuard())
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
                torch.cuda.set_sync_debug_mode("error")
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(_inspect_call)
        yield


class _HostTensorGuard(TorchDispatchMode):
    """A graph keeps the values that CPU tensors had when it was recorded."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and _is_on_host(kwargs.get("out", args[0] if args else None)):
            raise SideEffectError("it modifies a CPU tensor")
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and _is_on_host(result):
            raise SideEffectError("it draws random numbers on the host")
        return result


def _is_on_host(value: Any) -> bool:
    first = next(iter(tree_leaves(value)), None)
    return isinstance(first, torch.Tensor) and first.is_cpu


def is_user_module(name: str) -> bool:
    package = name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or name.startswith("namedtuple_")
    return not (is_standard or package in STATIC_PACKAGES)


def _inspect_call(frame: FrameType, event: str, function: Any) -> None:
    if (cause := _find_side_effect(frame, event, function)) and not _is_importing(frame):
        raise SideEffectError(cause)


def _find_side_effect(frame: FrameType, event: str, function: Any) -> str | None:
    module, caller = _get_module_name(frame), frame.f_back
    if event == "call" and is_user_module(module) and _has_mutation(frame.f_code):
        return f"{frame.f_code.co_qualname} assigns to a Python object"
    is_standard_call = event == "call" and module.partition(".")[0] in sys.stdlib_module_names
    if is_standard_call and caller and is_user_module(_get_module_name(caller)):
        return f"{caller.f_code.co_qualname} calls {module}"
    if event == "c_call" and is_user_module(module) and not _is_pure(function):
        return f"{frame.f_code.co_qualname} calls {function.__qualname__}"
    return None


def _is_importing(frame: FrameType) -> bool:
    """torch imports some packages at a first step, which happens only once."""
    names = (_get_module_name(each) for each, _ in traceback.walk_stack(frame))
    within_step = takewhile(lambda name: not name.startswith("digits.training"), names)
    return any(name.startswith("importlib._bootstrap") for name in within_step)


def _get_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


@cache
def _has_mutation(code: CodeType) -> bool:
    """An augmented assignment to an attribute, an item or a global has one of these stores too."""
    return any(
        each.opname in MUTATING_OPCODES
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    module = function.__module__ or type(owner).__module__
    if module == "builtins":
        return function.__name__ in PURE_BUILTINS
    return module.partition(".")[0] in PURE_MODULES or function.__qualname__.startswith("_Variable")
