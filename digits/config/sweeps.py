"""Parsing a sweep's trials from the lines of a file or a grid of alternatives."""

import argparse
import math
import re
import shlex
from collections.abc import Sequence
from itertools import product, takewhile
from pathlib import Path
from typing import NamedTuple

from digits.config.parsing import parse_assignments
from digits.config.search import RANGE, sample_values
from digits.errors import UserError
from digits.files import read_text

MAX_TRIALS = 10_000
RANGE_PATTERN = re.compile(r"range\((-?\d+)(?:, *(-?\d+))?(?:, *(-?[1-9]\d*))?\)")


class Trial(NamedTuple):
    recipe: str
    overrides: list[str]


def parse_trials(
    arguments: Sequence[str], file: Path | None, multirun: bool, sample_count: int | None = None
) -> list[Trial]:
    """`arguments` contains the --config option and the overrides common to all trials."""
    recipe, shared = _split_recipe(arguments)
    trials: list[Trial] = []
    for line_recipe, overrides in map(_split_recipe, _read_trial_lines(file) if file else [[]]):
        trial = Trial(line_recipe or recipe or "default", shared + overrides)
        if sample_count:
            trials += _sample_trials(trial, sample_count)
        else:
            trials += _expand_grid(trial) if multirun else [trial]
        _check_trial_count(len(trials))
    return trials


def _split_recipe(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", action="append", default=[])
    try:
        options, overrides = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    if len(options.config) > 1:
        raise UserError("--config is given twice: a file can name another with `extends`")
    return next(iter(options.config), None), overrides


def _read_trial_lines(path: Path) -> list[list[str]]:
    """Split each line with shell syntax, skipping blank lines and comments."""
    lines = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            arguments = [] if line.lstrip().startswith("#") else shlex.split(line)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
        # shlex's comment handling would also truncate `name=a#b`.
        if arguments := list(takewhile(lambda text: not text.startswith("#"), arguments)):
            lines.append(arguments)
    if not lines:
        raise UserError(f"{path} has no lines of overrides")
    return lines


def _expand_grid(trial: Trial) -> list[Trial]:
    """Return the Cartesian product of the alternatives, with the last key varying fastest."""
    choices = []
    for name, text in parse_assignments(trial.overrides):
        values = [text] if name == "run_dir" else parse_alternatives(name, text)
        choices.append([f"{name}={value}" for value in values])
    recipes = parse_alternatives("--config", trial.recipe)
    _check_trial_count(len(recipes) * math.prod(map(len, choices)))
    return [Trial(recipe, arguments) for recipe, *arguments in product(recipes, *choices)]


def _sample_trials(trial: Trial, count: int) -> list[Trial]:
    _check_trial_count(count)
    assignments = [("--config", trial.recipe), *parse_assignments(trial.overrides)]
    if len(dict(assignments)) < len(assignments):
        raise UserError("a key is given twice")
    space = {
        name: [text]
        if name == "run_dir" or RANGE.fullmatch(text)
        else parse_alternatives(name, text)
        for name, text in assignments
    }
    return [
        Trial(values.pop("--config"), [f"{n}={v}" for n, v in ({"prune": "yes"} | values).items()])
        for values in sample_values(space, count)
    ]


def parse_alternatives(name: str, text: str) -> list[str]:
    """Split a value at commas outside brackets and quotes, or expand `range(1,4)`, as in Hydra."""
    if match := RANGE_PATTERN.fullmatch(text):
        if not (numbers := range(*map(int, filter(None, match.groups())))):
            raise UserError(f"{name}={text} is empty")
        _check_trial_count(len(numbers[: MAX_TRIALS + 1]))  # A longer range's `len` can overflow.
        return list(map(str, numbers))
    if RANGE.fullmatch(text):
        raise UserError(f"{name}={text} is a range to sample: add --trials N")
    if re.fullmatch(r"\w+\(.*,.*\)", text) or "\\," in text:
        raise UserError(f"{name}={text}: list the choices with commas, or quote it if it is text")
    parts, depth = [""], 0
    for token in re.findall(r"""(?<![^,\[{: ])(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token[1:-1] if len(token) > 1 and not depth else token
    if depth or (parts[1:] and not all(map(str.strip, parts))):
        raise UserError(f"{name}={text} has {'an open bracket' if depth else 'an empty choice'}")
    return [part.strip() for part in parts]


def _check_trial_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise UserError(f"the sweep is over the limit of {MAX_TRIALS:,} trials")
