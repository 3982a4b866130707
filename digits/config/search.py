"""`--trials`: sampling each key's range or alternatives at random."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from digits.errors import UserError

RANGE = re.compile(r"(log[-_]?)?uniform\((.*),(.*)\)", re.IGNORECASE)
SIGNIFICANT_DIGITS = 4
MAX_ATTEMPTS_PER_TRIAL = 20  # A repeated sample is drawn again.


def sample_values(space: Mapping[str, Sequence[str]], trial_count: int) -> list[dict[str, str]]:
    """Each key has alternatives or one range. A larger `trial_count` keeps the earlier trials."""
    import optuna  # Its import is slow.

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {name: _parse_distribution(name, space[name]) for name in sorted(space)}
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    samples: dict[tuple[str, ...], None] = {}
    for _ in range(MAX_ATTEMPTS_PER_TRIAL * trial_count):
        values = study.ask(distributions).params
        samples[tuple(_format_value(values[name]) for name in space)] = None
        if len(samples) == trial_count:
            return [dict(zip(space, sample, strict=True)) for sample in samples]
    raise UserError(
        f"--trials {trial_count} found only {len(samples)} different settings: "
        "give a range, such as optimizer.lr='loguniform(0.001,0.1)', or leave --trials out"
    )


def _parse_distribution(name: str, alternatives: Sequence[str]) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    if not (match := RANGE.fullmatch(alternatives[0])):
        return CategoricalDistribution(alternatives)
    with suppress(ValueError):
        low, high = float(match[2]), float(match[3])
        if -math.inf < low < high < math.inf:
            return FloatDistribution(low, high, log=bool(match[1]))
    bound = "positive " if match[1] else ""
    raise UserError(f"{name}={match[0]} needs two {bound}numbers, the smaller one first")


def _format_value(value: str | float) -> str:
    return value if isinstance(value, str) else f"{float(f'{value:.{SIGNIFICANT_DIGITS}g}')}"
