"""The process layout and resource limits, read from the environment before torch is imported."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from digits.distributed.launcher import LauncherOptions, is_accelerate_launch, read_launcher_options
from digits.errors import UserError

CPU_HINT = "launch with --config_file configs/accelerate/multi-cpu.yaml, or multi-node.yaml"
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
MEMORY_QUOTA_FILE = Path("/sys/fs/cgroup/memory.max")


def get_env_int(*names: str, default: int = 0) -> int:
    """Return the value of the first variable in `names` that is a non-negative integer."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    local_world_size: int
    # The CPU affinity at start-up. With OMP_PROC_BIND, importing torch pins the thread to one CPU.
    cpus: set[int]
    options: LauncherOptions = field(default_factory=LauncherOptions)

    @property
    def is_srun_task(self) -> bool:
        """Whether each rank is a Slurm task rather than a child process of a launcher."""
        return get_env_int("SLURM_STEP_NUM_TASKS") == self.world_size

    @property
    def shares_gpus(self) -> bool:
        """Whether ranks may share a GPU. It requires gloo, which is slow but suffices for tests."""
        return os.environ.get("DIGITS_BACKEND") == "gloo"


def read_launch() -> Launch:
    """Set the variables that Accelerate reads. Reject launches whose processes would not join."""
    env, options = os.environ, read_launcher_options()
    is_alone = _is_interactive_or_batch_step()
    task_count = 1 if is_alone else get_env_int("SLURM_STEP_NUM_TASKS", default=1)
    if "WORLD_SIZE" in env:
        if task_count > 1 and env["WORLD_SIZE"] == env.get("LOCAL_WORLD_SIZE") and _has_launcher():
            raise UserError(
                f"srun started {task_count} launchers that are not joined: use train.sbatch"
            )
    elif task_count > 1:
        if "MASTER_ADDR" not in env:
            raise UserError(f"srun's {task_count} tasks would each train a copy: use train.sbatch")
        env["RANK"], env["LOCAL_RANK"] = env["SLURM_PROCID"], env["SLURM_LOCALID"]
        env["WORLD_SIZE"] = str(task_count)
        env["LOCAL_WORLD_SIZE"] = str(len(env["SLURM_GTIDS"].split(",")))
    elif get_env_int("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") > 1 and not is_alone:
        raise UserError("MPI's processes would each train a copy: use accelerate launch or Slurm")
    size = get_env_int("WORLD_SIZE", default=1)
    if options.process_count > size:
        raise UserError(
            f"{options.process_count} processes were asked for, but {size} started: {CPU_HINT}"
        )
    if (allocated_count := get_env_int("DIGITS_PROCESSES", default=size)) != size:
        raise UserError(
            f"the allocation is for {allocated_count} processes, but {size} were started"
        )
    if size == 1:
        env.pop("LOCAL_RANK", None)  # It would make Accelerate look for a process group.
    return Launch(
        get_env_int("RANK"),
        size,
        get_env_int("LOCAL_WORLD_SIZE", default=1),
        _get_cpu_affinity(),
        options,
    )


def _is_interactive_or_batch_step() -> bool:
    """`srun --pty` reports its full task count, but only the first task has a shell.

    Jobs and steps that are started from its shell inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(psutil.Error):
        task = psutil.Process(get_env_int("SLURM_TASK_PID", default=os.getpid()))
        step_daemon = " ".join((task.parent() or task).cmdline())
        return bool(task.terminal()) or ".batch]" in step_daemon
    return "MASTER_ADDR" not in os.environ  # A container hides the task.


def _has_launcher() -> bool:
    return is_accelerate_launch() or "TORCHELASTIC_RUN_ID" in os.environ


def get_omp_thread_count() -> int:
    """Return OMP_NUM_THREADS, or 0 if it is unset or is accelerate's and torchrun's default, 1."""
    thread_count = get_env_int("OMP_NUM_THREADS")
    return 0 if thread_count == 1 and _has_launcher() else thread_count


def _get_cpu_affinity() -> set[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))


def count_usable_cores(
    cpus: set[int] | None = None, process_count: int = 1, local_size: int = 1
) -> int:
    """Return the physical cores per process, where `process_count` processes share `cpus`."""
    threads_per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1) or 1
    limits = [len(cpus or _get_cpu_affinity()) // threads_per_core // process_count]
    if slurm_cpu_count := get_env_int("SLURM_CPUS_ON_NODE"):
        limits.append(slurm_cpu_count // local_size)
    with suppress(OSError, ValueError):  # The cgroup quota. `max` raises ValueError.
        quota, period = CPU_QUOTA_FILE.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)) // local_size)
    return max(1, min(limits))


def get_usable_memory() -> int:
    """Return the node's memory per process in bytes, capped by the Slurm and cgroup limits."""
    slurm_megabytes = get_env_int("SLURM_MEM_PER_NODE")
    if not slurm_megabytes:
        slurm_megabytes = get_env_int("SLURM_MEM_PER_CPU") * get_env_int("SLURM_CPUS_ON_NODE")
    limits = [psutil.virtual_memory().total, slurm_megabytes << 20]
    with suppress(OSError, ValueError):
        limits.append(int(MEMORY_QUOTA_FILE.read_text()))
    process_count = get_env_int("DIGITS_MEMORY_SHARERS", "LOCAL_WORLD_SIZE", default=1)
    return min(filter(None, limits)) // process_count
