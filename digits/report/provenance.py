"""Differences between runs that their configs do not show: data content and plug-in code."""

from collections import defaultdict
from collections.abc import Callable

from digits.checkpoint.run_directory import Row
from digits.scores import get_final_results

SPLITS = ("train", "validation", "test")  # The components of `data_fingerprint`.
Content = tuple[str, object]  # An identifier, and the digests of what it referred to in one run.


def find_version_differences(configs: dict[str, Row], summaries: dict[str, Row]) -> dict[str, Row]:
    """Extra keys for a comparison, each with a version number for every run name."""

    def describe_data(name: str) -> Content:
        settings, fingerprints = configs[name].get("data", {}), _parse_fingerprints(summaries[name])
        if settings.get("rehearse"):  # The seed selects the rehearsed images.
            fingerprints.pop("train", None)
        return repr(settings | {"stream": None, "workers": None}), tuple(fingerprints.values())

    def describe_code(name: str) -> Content:
        digests = summaries[name].get("plugins", {})
        return repr(list(digests)), tuple(digests.values())

    candidates = {
        "data version": _assign_versions(configs, describe_data),
        "code version": _assign_versions(configs, describe_code),
    }
    return {key: versions for key, versions in candidates.items() if len({*versions.values()}) > 1}


def have_different_images(configs: dict[str, Row], summaries: dict[str, Row], split: str) -> bool:
    """Whether `split` held different images in the runs of `summaries`."""

    def describe_images(name: str) -> Content:
        # A Dataset's fingerprint is of its preprocessed pixels, so it depends on these keys.
        data = configs[name].get("data", {})
        preprocessing = [data.get(key) for key in ("size", "channels", "prepare")]
        return repr(preprocessing), _parse_fingerprints(summaries[name]).get(split)

    def describe_source(name: str) -> tuple[object, ...]:
        data = configs[name].get("data", {})
        held_out = data.get("validation") if split == "validation" else None
        return data.get("source"), held_out, get_final_results(summaries[name])["count"]

    finished = [name for name, summary in summaries.items() if summary["finished"]]
    # Fingerprints are comparable only if every run has them, with the same preprocessing.
    are_comparable = len({describe_images(name)[0] for name in finished}) <= 1 and all(
        _parse_fingerprints(summaries[name]) for name in finished
    )
    if not are_comparable and len(set(map(describe_source, finished))) > 1:
        return True

    def describe_fold(name: str) -> Content:
        preprocessing, digest = describe_images(name)
        return f"{preprocessing} {configs[name].get('data', {}).get('fold', 0)}", digest

    return max(_assign_versions(summaries, describe_fold).values()) > 1


def _parse_fingerprints(summary: Row) -> dict[str, str]:
    digests = summary.get("data_fingerprint", "").split("/")
    return dict(zip(SPLITS, digests, strict=True)) if len(digests) == len(SPLITS) else {}


def _assign_versions(runs: dict[str, Row], describe_run: Callable[[str], Content]) -> Row:
    """Number each identifier's distinct digests from 1. A run without digests gets version 1."""
    versions_by_identifier: dict[str, dict[object, int]] = defaultdict(dict)
    versions = {}
    for name in runs:
        identifier, digests = describe_run(name)
        known = versions_by_identifier[identifier]
        versions[name] = known.setdefault(digests, len(known) + 1) if digests else 1
    return versions
