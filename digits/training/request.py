"""A training request, from the command line or from Python. It needs no torch."""

from dataclasses import dataclass
from typing import Any

from digits.config.loading import Settings
from digits.config.schema import OBJECT_PREFIX, Config, Data, Model
from digits.data.sources.base import SourceSplits
from digits.data.sources.catalog import (
    get_public_name,
    read_source,
    resolve_source,
    resolve_typed_source,
)


@dataclass(frozen=True)
class Request:
    settings: Settings
    network: Any = None  # An nn.Module, in place of the config's model.
    data: Any = None  # Arrays or Datasets, in place of the config's source.

    def build_config(self, inherited: Model | None = None) -> Config:
        config = self.settings.build_config(inherited)
        if self.data is not None and config.data.source.startswith(OBJECT_PREFIX):
            return config
        source = config.data.source
        # A recipe's `mnist` must not change its meaning with the working directory.
        is_typed = self.settings.is_overridden("data.source") or source != get_public_name(source)
        resolve = resolve_typed_source if is_typed else resolve_source
        return replace_data(config, source=resolve(source))

    def read_sources(self, config: Data, finds_label_files: bool = True) -> SourceSplits:
        if self.data is None:
            return read_source(config, (), finds_label_files)
        from digits.data.sources.python import convert_to_sources

        return convert_to_sources(self.data, "data")


def replace_data(config: Config, **changes: Any) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})
