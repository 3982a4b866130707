"""How a rank's GPUs and cores are divided among its worker processes."""

import os
from collections import Counter
from typing import NamedTuple

import torch

from digits.config.plugins import get_import_paths
from digits.config.schema import Config
from digits.distributed.environment import Launch, count_usable_cores, get_env_int
from digits.errors import UserError

MAX_STREAMS = 8  # In one process. CUDA gives it this many hardware queues.


class WorkerResources(NamedTuple):
    gpu: str | None
    thread_count: int
    trials_per_node: int = 1  # These share the node's memory.
    trials_per_gpu: int = 1
    slot_count: int = 1  # The trials that this worker trains at once.


def allocate_worker_resources(
    configs: list[Config], launch: Launch, per_gpu: int | None
) -> list[WorkerResources]:
    """Return one entry per worker of this rank, however many trials have already finished."""
    has_own_cpus = launch.is_srun_task and get_env_int("SLURM_CPUS_PER_TASK")
    ranks_sharing_cpus = 1 if has_own_cpus else launch.local_world_size
    core_count = count_usable_cores(launch.cpus, ranks_sharing_cpus, launch.local_world_size)
    trial_count = -(-len(configs) // launch.world_size)
    on_cpu = launch.options.requests_cpu or all(config.device == "cpu" for config in configs)
    if gpus := [] if on_cpu else _get_rank_gpus(launch):
        slots = (gpus * (per_gpu or 1))[:trial_count]
        thread_count = max(1, core_count // len(slots))
        trials_per_node = len(slots) * launch.local_world_size
        max_slots = MAX_STREAMS if all(map(_can_share_process, configs)) else 1
        return [
            WorkerResources(
                gpu, thread_count, trials_per_node, count, min(max_slots, count - start)
            )
            for gpu, count in Counter(slots).items()
            for start in range(0, count, max_slots)
        ]
    if per_gpu:
        raise UserError("--per-gpu does nothing without a GPU: set `threads` to divide the cores")
    requested_threads = max(config.threads or launch.options.threads for config in configs)
    thread_count = requested_threads or max(1, core_count // trial_count)
    worker_count = max(1, min(trial_count, core_count // thread_count))
    return [
        WorkerResources(None, thread_count, worker_count * launch.local_world_size)
    ] * worker_count


def _can_share_process(config: Config) -> bool:
    """The compiler, the profiler and plug-ins, which `init_from` may bring, have global state."""
    has_global_state = get_import_paths(config) or config.compile or config.profile
    return not (has_global_state or config.init_from or config.device == "cpu")


def _get_rank_gpus(launch: Launch) -> list[str]:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    rank = get_env_int("LOCAL_RANK")
    return gpus[rank % count :: launch.local_world_size] if gpus else []
