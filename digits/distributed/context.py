"""The processes of one run, and their collectives outside the training step."""

import socket
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import reduce
from torch import Tensor
from torch.distributed.distributed_c10d import _get_default_store

from digits.config.schema import Config
from digits.distributed import devices, hardware
from digits.distributed.control import ControlGroup
from digits.distributed.cooperative import allow_switch, is_cooperative
from digits.distributed.environment import Launch
from digits.distributed.ranks import Ranks
from digits.distributed.signals import StopRequested
from digits.distributed.watchdog import monitor_ranks
from digits.errors import UserError, summarize_error

TIMEOUT = timedelta(minutes=10)  # For joining, and for the collectives of a step.


Timer = Callable[[], AbstractContextManager[Any]]


class Runtime(NamedTuple):
    """The settings that depend on the resolved config and on every rank's hardware."""

    accelerator: Accelerator
    precision: str
    threads: int


class DistributedContext(Ranks):
    """This process's device and rank. `timer` is entered around each all-reduce."""

    def __init__(self, launch: Launch, gpu: bool, timer: Timer = nullcontext) -> None:
        self.launch, self._timer = launch, timer
        backend = "nccl" if gpu and not launch.shares_gpus else "gloo"
        group = {"backend": backend, "timeout": TIMEOUT} if launch.world_size > 1 else {}
        # `create_runtime` sets the number of threads, so this warning does not apply.
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS/MKL_NUM_THREADS unset")
        # Without `cpu`, several CPU processes would each be rank 0 of 1.
        state = PartialState(cpu=not gpu, **group)
        self.rank, self.world_size = state.process_index, state.num_processes
        self.is_main = self.rank == 0
        self._control = ControlGroup() if self.world_size > 1 else None
        if gpu:
            self.device = torch.device("cuda", torch.cuda.current_device())
            self.generator = torch.cuda.default_generators[self.device.index]
        else:
            self.device = torch.device("cpu")  # Not Accelerate's `cpu:0`: safetensors rejects it.
            self.generator = torch.default_generator

    def create_runtime(self, config: Config) -> Runtime:
        gpu, launch = self.device.type == "cuda", self.launch
        all_have_bf16 = all(self.gather(hardware.has_bf16(gpu)))
        precision = hardware.choose_precision(config, launch.options, gpu, all_have_bf16)
        if len(requested := set(self.gather(precision))) > 1:
            raise UserError(
                f"the launchers ask for {' and '.join(sorted(requested))}: all need one precision"
            )
        threads = hardware.choose_threads(config, launch, self._count_ranks_sharing_cores())
        torch.set_num_threads(threads)
        # Accelerate does not pass on this option's replacement, `forward_sync_buffers`.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=config.unused_parameters,
        )
        accelerator = Accelerator(
            cpu=not gpu, mixed_precision=precision.replace("fp32", "no"), kwargs_handlers=[ddp]
        )
        hardware.set_tf32(gpu and not config.deterministic)
        torch.backends.cudnn.deterministic = config.deterministic  # Or it may sum in any order.
        torch.backends.cudnn.benchmark = not config.deterministic
        kind = accelerator.distributed_type.value
        if self.world_size != launch.world_size or kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UserError(
                f"expected {launch.world_size} DDP processes, but got {self.world_size} of {kind}"
            )
        return Runtime(accelerator, precision, threads)

    def _count_ranks_sharing_cores(self) -> int:
        """How many ranks, with this one, may run on the same cores."""
        host, cpus = socket.gethostname(), self.launch.cpus
        others = self.gather((host, cpus))
        return sum(
            other_host == host and bool(other_cpus & cpus) for other_host, other_cpus in others
        )

    def gather[T](self, value: T) -> list[T]:
        return self._control.gather(value) if self._control else [value]

    def reduce(self, tensor: Tensor, reduction: str = "sum") -> Tensor:
        if self.world_size == 1:
            return tensor
        with self._timer():
            return reduce(tensor, reduction)

    def allow_other_trials(self) -> None:
        """Let the other trials of this process launch kernels, until this one's have run."""
        if is_cooperative():
            # A blocking event sleeps, where the default would spin on a core for each trial.
            event = torch.cuda.Event(blocking=True) if self.device.type == "cuda" else None
            if event:
                event.record()
            with allow_switch():
                event.synchronize() if event else time.sleep(0)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each with rank 0's."""
        for tensor in tensors if self.world_size > 1 else ():
            contiguous = tensor.detach().contiguous()  # NCCL refuses any other layout.
            torch.distributed.broadcast(contiguous, 0)
            tensor.detach().copy_(contiguous)

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 alone. Every rank gets its result, or its error."""
        result: Any = _catch_errors(function) if self.is_main else None
        result = self._control.broadcast(result) if self._control else result
        if isinstance(result, UserError | StopRequested):
            raise result
        return result

    def run_on_all[T](self, function: Callable[[], T]) -> T:
        """Run `function` on every rank. If it fails on any, all raise that error."""
        result = _catch_errors(function)
        for error in self.gather(result if isinstance(result, UserError | StopRequested) else None):
            if error:
                raise error
        return result  # type: ignore[return-value]


@contextmanager
def open_distributed_context(
    launch: Launch, device: str, timer: Timer = nullcontext
) -> Iterator[DistributedContext]:
    """Join the other processes.

    The process group is left for the next run to use. To destroy it is a collective under NCCL,
    which would hang while one rank's exception unwinds.
    """
    with hardware.preserve_backend_settings(), isolate_accelerate_state():
        context = DistributedContext(launch, devices.select_gpu(device, launch), timer)
        with (
            monitor_ranks(_get_default_store(), context.rank, context.world_size)
            if context.world_size > 1
            else nullcontext()
        ):
            yield context


@contextmanager
def isolate_accelerate_state() -> Iterator[None]:
    """Accelerate keeps the first precision and device that a process asks for, in singletons."""
    states = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    before = list(map(dict, states))
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, content in zip(states, before, strict=True):
            state.clear()
            state.update(content)


def _catch_errors[T](function: Callable[[], T]) -> T | UserError | StopRequested:
    try:
        return function()
    except (UserError, StopRequested) as error:
        return error
    except OSError as error:
        return UserError(f"{error.filename or 'error'}: {summarize_error(error)}")
