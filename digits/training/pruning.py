"""Stopping a sweep's trial that has fallen behind. The other trials' logs are the only storage."""

from pathlib import Path

from digits.checkpoint.run_directory import RunDirectory
from digits.config.schema import Config
from digits.scores import get_score_sign

MIN_OTHER_TRIALS = 3  # That have reached the same epoch.
MIN_PROGRESS = 0.2  # A high learning rate can lag at first, and still win.


def is_trial_directory(path: Path) -> bool:
    return path.name.isdecimal()


def should_prune(run: RunDirectory, config: Config, epoch: float, scores: dict[str, float]) -> bool:
    """Whether this run's best validation score is below the median of the others' at `epoch`."""
    if not (is_trial_directory(run.path) and MIN_PROGRESS * config.epochs <= epoch < config.epochs):
        return False
    import optuna  # Its import is slow.

    name = config.monitor or ("accuracy" if "accuracy" in scores else "loss")
    sign, key, step = get_score_sign(name, config.monitor_mode), f"val_{name}", round(epoch)

    def read_history(path: Path) -> dict[int, float]:
        rows = RunDirectory(path).read_rows()
        return {round(row["epoch"]): sign * row[key] for row in rows if row.get(key) is not None}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.MedianPruner(MIN_OTHER_TRIALS)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for path in filter(is_trial_directory, run.path.parent.iterdir()):
        if path.name != run.path.name and step in (history := read_history(path)):
            study.add_trial(optuna.create_trial(value=history[step], intermediate_values=history))
    trial = study.ask()
    for each_step, value in (read_history(run.path) | {step: sign * scores[name]}).items():
        trial.report(value, each_step)
    return bool(trial.should_prune())
