"""Reading a source on every rank, with its files listed by only one."""

from pathlib import Path

from digits.config.schema import Data
from digits.data.sources.base import EncodedSource, SourceSplits
from digits.distributed.context import DistributedContext
from digits.training.request import Request


def read_shared_sources(
    request: Request, context: DistributedContext, config: Data
) -> SourceSplits:
    """Ranks with different paths, and those that need arrays or the user's code, read their own."""
    own: list[SourceSplits] = []

    def list_images() -> SourceSplits | None:
        own.append(sources := request.read_sources(config))
        encoded = [each for each in sources.values() if isinstance(each, EncodedSource)]
        return (
            sources
            if len(encoded) == len(sources) and all(len(e.signatures) for e in encoded)
            else None
        )

    is_one_path = len(set(context.gather(config.source))) == 1 and Path(config.source).is_absolute()
    if context.world_size > 1 and is_one_path and (sources := context.run_on_main(list_images)):
        return sources
    return context.run_on_all(lambda: own.pop() if own else request.read_sources(config))
