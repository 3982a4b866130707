"""digits download: fetch public data sets into the data directory."""

from digits.data.sources.catalog import get_public_name
from digits.data.sources.downloads import DATASETS, download_dataset
from digits.errors import UserError


def run_command(names: list[str]) -> None:
    for name in names:
        if not (public_name := get_public_name(name)):
            raise UserError(f"no data set called {name}; there are {', '.join(DATASETS)}")
        location = download_dataset(public_name) if public_name in DATASETS else "comes with digits"
        print(f"{public_name}: {location}")
