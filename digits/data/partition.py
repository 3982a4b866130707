"""Assigning samples to the held-out parts, by index."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from digits.images.content import mix_bits

TRAIN = -1  # The part of a sample that is not held out.
SCORED_PART_COUNT = 2  # The test and validation parts come first.
MIN_UNITS_TO_HOLD_OUT = 3  # A class with fewer units in training keeps them all.


class Partition:
    """Part `n` takes `fractions[n]` of what the earlier parts leave.

    The samples with one key form a unit, such as duplicates or a group, which is never divided.
    """

    def __init__(
        self, keys: np.ndarray, order: np.ndarray, sizes: list[int], fractions: list[float]
    ) -> None:
        self.keys, self.order, self.fractions = keys, order, fractions
        self.parts = np.full(len(keys), TRAIN)
        self.parts[order[: sum(sizes)]] = np.repeat(np.arange(len(sizes)), sizes)

    @classmethod
    def from_shuffle(cls, count: int, fractions: list[float], seed: int) -> Partition:
        # NumPy keeps this generator's stream frozen, so a run's splits survive an upgrade.
        order, sizes = np.random.RandomState(seed).permutation(count), list[int]()
        for fraction in fractions:
            remaining = count - sum(sizes)
            sizes.append(min(remaining, max(1, round(remaining * fraction))) if fraction else 0)
        return cls(np.arange(count), order, sizes, fractions)

    @classmethod
    def from_keys(
        cls, keys: np.ndarray, fractions: list[float], seed: int, are_groups: bool
    ) -> Partition:
        """Hash each key to a position in [0, 1). The parts are ranges of that."""
        hashes = mix_bits(keys + mix_bits(np.array([seed + 1], np.uint64))) / 2.0**64
        order = np.argsort(hashes, kind="stable")
        positions = hashes[order]
        if are_groups:  # There may be few, so each is placed by the samples before its middle.
            starts, ends = (np.searchsorted(positions, positions, s) for s in ("left", "right"))
            positions = (starts + ends) / (2 * len(keys))
        sizes, end = list[int](), 0.0
        for fraction in fractions:
            end += fraction * (1 - end)
            size = int(np.searchsorted(positions, end)) if fraction else 0
            if (
                not (is_scored := len(sizes) < SCORED_PART_COUNT)
                and not are_groups
                and len(positions)
            ):
                # No score depends on this part's stability, so it has an exact size.
                size = int(np.searchsorted(positions, positions[int(fraction * len(positions))]))
            if fraction and is_scored and not size and len(positions):  # It needs one unit.
                size = int((positions == positions[0]).sum())
            sizes.append(size)
            positions = positions[size:]
        return cls(keys, order, sizes, fractions)

    def stratify(self, classes: np.ndarray) -> None:
        """Reassign the units, so that each part has its fraction of every class.

        A unit counts for its rarest class. Rounding errors carry over to the next class.
        """
        order, rarity = self.order, np.bincount(classes)[classes]
        by_rarity = order[np.argsort(rarity[order], kind="stable")]
        _, firsts, units, sizes = np.unique(self.keys[by_rarity], True, True, True)
        unit_classes = classes[by_rarity[firsts]]
        remaining = np.lexsort((firsts, unit_classes))
        unit_parts = np.full(len(sizes), TRAIN)
        for part, fraction in enumerate(self.fractions):
            is_taken, debt = np.zeros(len(remaining), bool), 0.0
            boundaries = np.flatnonzero(np.diff(unit_classes[remaining])) + 1
            for own in np.split(np.arange(len(remaining)), boundaries) if fraction else ():
                own_sizes = sizes[remaining[own]]
                debt += fraction * own_sizes.sum()
                is_taken[own] = own_sizes.cumsum() - own_sizes / 2 < debt
                debt -= own_sizes[is_taken[own]].sum()
            unit_parts[remaining[is_taken]], remaining = part, remaining[~is_taken]
        self.parts[by_rarity] = unit_parts[units]

    def list_part(self, part: int) -> np.ndarray:
        """The samples of `part`, in shuffled order."""
        return self.order[self.parts[self.order] == part]

    def move_unit(self, sample: int, part: int) -> None:
        by_key, keys = self._sorted_keys
        start, end = (
            keys.searchsorted(self.keys[sample]),
            keys.searchsorted(self.keys[sample], "right"),
        )
        self.parts[by_key[start:end]] = part

    def assign_folds(self, fold_count: int, classes: np.ndarray) -> np.ndarray:
        """Return each sample's fold, or -1 if it is held out already.

        From the largest down, each unit goes to the fold that has the fewest samples of its class.
        """
        trained = self.list_part(TRAIN)
        _, firsts, units, sizes = np.unique(self.keys[trained], True, True, True)
        class_sizes = defaultdict[int, np.ndarray](lambda: np.zeros(fold_count, int))
        fold_sizes, unit_folds = np.zeros(fold_count, int), np.zeros(len(sizes), int)
        for unit in np.lexsort((firsts, -sizes)):
            own = class_sizes[classes[trained[firsts[unit]]]]
            unit_folds[unit] = fold = (own * (len(trained) + 1) + fold_sizes).argmin()
            own[fold] += sizes[unit]
            fold_sizes[fold] += sizes[unit]
        folds = np.full(len(self.keys), -1)
        folds[trained] = unit_folds[units]
        return folds

    @cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return (by_key := self.keys.argsort()), self.keys[by_key]

    def cover_classes(self, samples: np.ndarray, classes: np.ndarray, scored_count: int) -> None:
        """Give each class a unit in training and, if it can spare one, in the first parts.

        `samples[n]` has `classes[n]`. The first `scored_count` parts are those that are scored.
        """
        ranks = np.empty_like(self.order)
        ranks[self.order] = np.arange(len(ranks))
        by_class = np.lexsort((ranks[samples], classes))
        members = np.split(samples[by_class], np.flatnonzero(np.diff(classes[by_class])) + 1)
        for part in filter(self.fractions.__getitem__, range(scored_count)):
            for own in members:
                if part not in (parts := self.parts[own]):
                    trained = own[parts == TRAIN]
                    if len(np.unique(self.keys[trained])) >= MIN_UNITS_TO_HOLD_OUT:
                        self.move_unit(trained[0], part)
        for own in members:
            if len(own) and TRAIN not in self.parts[own]:
                self.move_unit(own[-1], TRAIN)
        for part in filter(self.fractions.__getitem__, range(scored_count)):
            if part not in self.parts:  # It held only samples that had to return to training.
                self._hold_out_spare_unit(part, members)

    def _hold_out_spare_unit(self, part: int, members: list[np.ndarray]) -> None:
        trained_keys = (np.unique(self.keys[own[self.parts[own] == TRAIN]]) for own in members)
        needed = [keys[0] for keys in trained_keys if len(keys) == 1]
        trained = self.list_part(TRAIN)
        for sample in trained[~np.isin(self.keys[trained], needed)][:1]:
            self.move_unit(sample, part)


def hash_groups(groups: Sequence[str], content_keys: np.ndarray) -> np.ndarray:
    """A sample with no group keeps the key of its content."""
    names, codes = np.unique(groups, return_inverse=True)
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.where(names[codes] == "", content_keys, np.frombuffer(digests, "<u8")[codes])
