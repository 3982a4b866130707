"""How a `TrainStep` runs: eagerly, compiled, captured once and replayed, or both."""

import copy
import math
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from digits.config.plugins import is_import_path
from digits.config.schema import Config
from digits.distributed.context import DistributedContext, Runtime
from digits.distributed.seeding import preserve_generators
from digits.errors import UserError, summarize_error
from digits.models import Classifier
from digits.optim.muon import Muon
from digits.optim.optimizers import initialize_state
from digits.optim.plan import Plan
from digits.speed import kernels
from digits.speed.purity import SideEffectError, forbid_side_effects, is_user_module
from digits.speed.recorders import GraphRecorder, Segment, trace_on_cpu
from digits.terminal import log_warning
from digits.training.plugin_state import get_state, restore_state
from digits.training.reducers import DDPReducer
from digits.training.step import TrainStep, preserve_tensors

STATIC_MODELS = ("sequential", "reader", "resnet")  # Each runs the same kernels at every step.
MAX_TRACED_BATCH = 128  # On a CPU, a larger batch gains only from faster matrix products.
MAX_FLAT_BYTES = 48 << 20  # Of gradients. More than this gain from DDP's overlap.
MAX_REPLAY_ERROR = 0.02  # Relative to the size of the eager step's update.
CHECKED_LOSS_SCALE = 128  # An overflow would skip the update, leaving nothing to compare.
# Fusing kernels saves about one pass over the activations. That must outweigh the compilation.
BYTES_PER_SECOND = {"cuda": 1e12, "cpu": 5e9}
MIN_SECONDS_TO_COMPILE = 120


class Execution(NamedTuple):
    is_compiled: bool
    is_captured: bool


def has_only_built_in_code(config: Config) -> bool:
    """Whether a step, apart from its model, runs no code of the user's."""
    has_plugin = is_import_path(config.loss.name) or is_import_path(config.model.task_name)
    has_plugin |= bool(config.distill.teacher)  # It may be any of timm's models.
    return not (has_plugin or config.callbacks) and all(o.is_built_in for o in config.optimizers)


def should_pad_last_batch(config: Config, device: torch.device) -> bool:
    """Padding would cost a CPU its arithmetic, and must not show in the user's code."""
    is_static = config.model.kind in STATIC_MODELS and has_only_built_in_code(config)
    return is_static and device.type != "cpu"


def choose_execution(
    config: Config, model: Classifier, plan: Plan, context: DistributedContext, runtime: Runtime
) -> Execution:
    """A replay runs no Python, so a step with callbacks or the user's optimizer is not captured."""
    has_hooks = (
        config.callbacks or config.profile or not all(o.is_built_in for o in config.optimizers)
    )
    is_compiled = _should_compile(config, model, plan, context)
    is_small = sum(parameter.nbytes for parameter in model.parameters()) <= MAX_FLAT_BYTES
    has_collectives = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
    can_reduce = context.world_size == 1 or not (has_collectives or config.unused_parameters)
    can_graph = context.device.type == "cuda" and can_reduce
    if config.cuda_graph is True:
        if not can_graph:
            raise UserError("cuda_graph needs a GPU, without sync_batch_norm or unused_parameters")
        if has_hooks:
            raise UserError("cuda_graph would not replay profile, or your callbacks or optimiser")
        return Execution(is_compiled, is_captured=True)
    if context.device.type == "cpu":
        # In bf16 the kernels are already oneDNN's, and so large that Python's overhead is small.
        is_faster = int(config.batch_size) // context.world_size <= MAX_TRACED_BATCH or (
            kernels.has_avx512() and not config.model.convs
        )
        is_enabled = config.capture and is_faster and runtime.precision == "fp32"
        is_traceable = config.model.kind == "sequential" and has_only_built_in_code(config)
        can_capture = is_enabled and can_reduce and is_traceable and not is_compiled
    else:
        can_capture = config.cuda_graph == "auto" and can_graph and not torch.is_anomaly_enabled()
    is_compiled_by_launcher = runtime.accelerator.state.dynamo_plugin.backend != "NO"
    is_captured = can_capture and not (has_hooks or is_compiled_by_launcher)
    # Ranks with different CPUs must still use the same reducer.
    is_captured = all(context.gather(is_captured and (is_small or context.world_size == 1)))
    return Execution(is_compiled, is_captured)


def _should_compile(
    config: Config, model: Classifier, plan: Plan, context: DistributedContext
) -> bool:
    """It depends on the whole run's length and not on what is left, so a resume is exact."""
    if config.compile != "auto":
        return bool(config.compile)
    image_count = plan.step_count * int(config.batch_size) / context.world_size
    bandwidth = BYTES_PER_SECOND.get(context.device.type, math.inf)
    if image_count * sum(model.activation_bytes) / bandwidth < MIN_SECONDS_TO_COMPILE:
        return False
    error = ""
    try:
        torch.compile(lambda values: values + 1)(torch.ones(2, device=context.device))
    except RuntimeError as exception:
        error = summarize_error(exception)
    if cause := next(filter(None, context.gather(error)), None):
        log_warning(f"training without torch.compile, which does not work here: {cause}")
    return not cause


def wrap_train_step(step: TrainStep, execution: Execution) -> Callable[[], None]:
    """A short batch that is not padded runs eagerly, so nothing is captured or compiled twice."""
    fast_step: Callable[[], None] | None = None
    needs_warm_up = isinstance(step.reducer, DDPReducer)

    def run_step() -> None:
        nonlocal fast_step, needs_warm_up
        if needs_warm_up:
            _warm_up_ddp(step)
            needs_warm_up = False
        if not step.loader.has_full_batch:
            return step()
        fast_step = fast_step or _optimize_step(step, execution)
        return fast_step()

    return run_step


def _optimize_step(step: TrainStep, execution: Execution) -> Callable[[], None]:
    optimized = _compile_step(step) if execution.is_compiled else step
    if not execution.is_captured:
        return optimized
    initialize_state(step.optimizer)
    if step.context.device.type == "cpu":
        replays = _capture_on_cpu(step)
    else:
        replays = _capture_on_gpu(optimized) if _is_static(step) else {}
    return partial(_replay_step, optimized, replays) if replays else optimized


def _compile_step(step: TrainStep) -> TrainStep:
    """Compile the transforms, the model, the loss, Muon's matrix iteration and the EMA."""
    # With torch's own generator, dropout draws what it would in an eager step.
    compile_function = partial(torch.compile, dynamic=False, options={"fallback_random": True})
    wrap_function = cache(compile_function)
    if isinstance(step.optimizer, Muon):  # The other built-in optimizers are one fused kernel.
        # It is compiled once for each shape of matrix.
        limit = len(step.parameters) + torch._dynamo.config.recompile_limit
        step.optimizer.orthogonalize = compile_function(
            step.optimizer.orthogonalize, recompile_limit=limit
        )
    return replace(step, wrap_function=wrap_function)


def _is_static(step: TrainStep) -> bool:
    """Run a step and undo it, to find code whose effects a replay would miss, on any rank."""
    config, cause = step.config, ""
    if config.cuda_graph is True or (
        config.model.kind in STATIC_MODELS and has_only_built_in_code(config)
    ):
        return True
    methods = (type(each).train for each in step.module.modules())
    if any(is_user_module(method.__module__) for method in methods) or step.schedule.plugin:
        cause = "your `train` method or schedule may change it between steps"
    with _roll_back(step):
        states = _pickle_host_generators(step)
        try:
            with forbid_side_effects(step.context.device):
                step.compute_gradients()
        except (SideEffectError, RuntimeError) as error:  # A real error recurs in the eager step.
            cause = summarize_error(error)
        if not cause and states != _pickle_host_generators(step):
            cause = "it draws random numbers on the host"
    if cause := next(filter(None, step.context.gather(cause)), ""):
        log_warning(f"training without a CUDA graph, as this step is not static: {cause}")
    return not cause


def _pickle_host_generators(step: TrainStep) -> bytes:
    is_on_host = step.context.generator is torch.default_generator
    torch_state = None if is_on_host else torch.get_rng_state().tolist()
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_state))


def _replay_step(step: TrainStep, replays: dict[Segment, Segment]) -> None:
    step(lambda segment: replays.get(segment, segment)())


def _capture_on_cpu(step: TrainStep) -> dict[Segment, Segment]:
    """`load_block` stays eager, as it selects rows by their values on a CPU."""
    with _roll_back(step):
        return {each: trace_on_cpu(each, step.module) for each in step.model_segments}


def _capture_on_gpu(step: TrainStep) -> dict[Segment, Segment]:
    """Record the step, and check a replay against an eager step from the same state.

    Every rank uses its graphs, or none does. Recording runs no collective, so a rank that fails
    does not leave the others waiting.
    """
    recorder, is_required = GraphRecorder(step.context.device), step.config.cuda_graph is True
    with _roll_back(step):
        has_memory = recorder.warm_up(step)
        expected = [tensor.detach().clone() for tensor in _list_tensors(step)]
    if not (all(step.context.gather(has_memory)) or is_required):
        log_warning("training without a CUDA graph, as the GPU has too little memory for one")
        return {}
    replays, error = {}, ""
    try:
        with _roll_back(step):
            replays = {s: recorder.record(s) for s in (step.load_block, *step.model_segments)}
    except RuntimeError as exception:
        error = summarize_error(exception.__context__ or exception)
        if scaler := step.accelerator.scaler:  # It may have been left between its stages.
            scaler._per_optimizer_states.clear()
    if not any(errors := step.context.gather(error)):
        with _roll_back(step) as initial:
            _replay_step(step, replays)
            is_equal = _matches_update(initial, expected, _group_tensors(step))
        errors = step.context.gather("" if is_equal else "its replay differs from the eager step")
    if cause := next(filter(None, errors), None):
        if is_required:
            raise UserError(f"cuda_graph=yes cannot capture this step: {cause}")
        log_warning(f"training without a CUDA graph, as this step cannot be captured: {cause}")
        return {}
    return replays


def _matches_update(
    initial: list[Tensor], expected: list[Tensor], actual: list[list[Tensor]]
) -> bool:
    """Compare each kind of state separately, as their magnitudes differ."""
    keys = [(n, each.dtype, each.ndim > 0) for n, group in enumerate(actual) for each in group]
    errors, updates = defaultdict[object, float](float), defaultdict[object, float](float)
    for key, before, target, value in zip(keys, initial, expected, chain(*actual), strict=True):
        errors[key] += _compute_squared_distance(value, target)
        updates[key] += _compute_squared_distance(before, target)
    return all(errors[key] <= MAX_REPLAY_ERROR**2 * updates[key] for key in keys)


@torch.no_grad()
def _compute_squared_distance(one: Tensor, other: Tensor) -> float:
    """Infinities and NaNs count as equal only to themselves."""
    is_equal = (one == other) | (one.isnan() & other.isnan())
    dtype = torch.promote_types(one.dtype, torch.float64)
    return float((one.to(dtype) - other.to(dtype)).abs().masked_fill(is_equal, 0).square().sum())


def _group_tensors(step: TrainStep) -> list[list[Tensor]]:
    return [list(step.parameters.values()), *step.group_state_tensors()]


def _list_tensors(step: TrainStep) -> list[Tensor]:
    return list(chain(*_group_tensors(step)))


@contextmanager
def _roll_back(step: TrainStep) -> Iterator[list[Tensor]]:
    """Undo any steps within the context, so that recording does not change the run."""
    if step.loader.is_block_stale:
        step.load_block()
    if scaler := step.accelerator.scaler:
        scaler.scale(step.totals)  # This creates its state.
    with (
        preserve_generators(step.context.generator),
        preserve_tensors(_list_tensors(step)) as saved,
    ):
        if scaler:
            scaler._scale.clamp_(max=CHECKED_LOSS_SCALE)
        yield saved


def _warm_up_ddp(step: TrainStep) -> None:
    """DDP rebuilds its buckets after one pass, which changes the order of the sums.

    That pass is run and undone, so that the first step after a resume rounds like any other.
    """
    loss_state = copy.deepcopy(get_state(step.criterion.criterion))
    with preserve_generators(step.context.generator):
        buffers = copy.deepcopy(list(step.module.buffers()))
        step.load_block()
        step.forward_backward(step.loader.get_batch(step.counter))
    for buffer, saved in zip(step.module.buffers(), buffers, strict=True):
        buffer.copy_(saved)
    restore_state(step.criterion.criterion, loss_state)
