"""Refusing ranks that have different settings or code, as their replicas would diverge."""

from digits.config.keys import flatten_keys
from digits.config.plugins import hash_plugin_sources
from digits.config.schema import Config
from digits.distributed.context import DistributedContext
from digits.errors import UserError
from digits.terminal import format_truncated_list

# Prefixes of the settings that may differ by machine. The data is compared by content instead, and
# the precision once `auto` has been resolved.
LOCAL_KEYS = (
    *("run_dir", "wandb.", "threads", "device", "precision", "model.weights", "data.args"),
    *("data.source", "data.rehearse", "data.stream", "data.workers"),
)


def check_ranks_agree(config: Config, context: DistributedContext) -> None:
    if context.world_size == 1:
        return
    settings = flatten_keys(config.model_dump(mode="json")) | {"init_from": bool(config.init_from)}
    own = {key: value for key, value in settings.items() if not key.startswith(LOCAL_KEYS)}
    digests = context.run_on_all(lambda: hash_plugin_sources(config))
    first, *others = context.gather(own | {f"the code of {n}": d for n, d in digests.items()})
    for rank, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(
                f"ranks 0 and {rank} differ in {format_truncated_list(keys)}: give every machine "
                "the same command, recipes and code"
            )
