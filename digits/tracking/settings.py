"""Client settings. In order of precedence: `wandb.*` keys, WANDB_* variables, settings files.

wandb validates each value, so that its rules are not duplicated here.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import wandb
from pydantic import ValidationError

from digits.errors import UserError, summarize_error

INIT_TIMEOUT_SECONDS = 8
PROGRAM = "train.py"
# Maps each `wandb.*` key to wandb's setting and environment variable.
SETTINGS_BY_KEY = {
    "mode": ("mode", "WANDB_MODE"),
    "project": ("project", "WANDB_PROJECT"),
    "entity": ("entity", "WANDB_ENTITY"),
    "name": ("run_name", "WANDB_NAME"),
    "group": ("run_group", "WANDB_RUN_GROUP"),
    "tags": ("run_tags", "WANDB_TAGS"),
}
SETTINGS_FILE_KEYS = ("mode", "project", "entity", "base_url")


def load_settings(options: dict[str, Any], trainer_pid: int) -> wandb.Settings | None:
    """Return None if W&B is disabled. Raise UserError, naming its source, for an invalid value."""
    overrides = {key: options[key] for key in SETTINGS_BY_KEY if options[key]}
    if overrides["mode"] == "auto":
        del overrides["mode"]
    if os.environ.get("WANDB_SWEEP_ID"):  # A trial belongs to its sweep's project.
        overrides = {
            key: value for key, value in overrides.items() if key not in ("project", "entity")
        }
    _prepare_environment(overridden=[SETTINGS_BY_KEY[key][1] for key in overrides])

    # One invalid variable prevents wandb from loading any setting, including the mode.
    errors = _remove_invalid_variables()
    settings = wandb.setup().settings
    saved = _read_settings_files(settings)
    for key in SETTINGS_FILE_KEYS:
        if key in saved and key not in overrides and f"WANDB_{key.upper()}" not in os.environ:
            with _collect_errors(errors, f"{key} in wandb's settings file"):
                setattr(settings, key, saved[key])
    for key, value in overrides.items():
        with _collect_errors(errors, f"wandb.{key}"):
            setattr(settings, SETTINGS_BY_KEY[key][0], value)
    if settings.mode == "disabled":
        return None
    if errors:
        raise UserError(errors[0])

    explicit_fields = settings.model_fields_set
    settings.project = settings.project or "digits"
    return wandb.Settings(
        **{name: getattr(settings, name) for name, _ in SETTINGS_BY_KEY.values()},
        base_url=settings.base_url,
        init_timeout=settings.init_timeout
        if "init_timeout" in explicit_fields
        else INIT_TIMEOUT_SECONDS,
        finish_timeout=settings.finish_timeout,
        console="off",
        silent=True,
        # The defaults would disclose the host name, local paths and the git remote.
        host=os.environ.get("WANDB_HOST", ""),
        program=PROGRAM,
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        x_disable_meta=True,
        x_stats_pid=trainer_pid,
    )


def _read_settings_files(settings: wandb.Settings) -> dict[str, str]:
    """Read the settings files written by commands such as `wandb offline` and `wandb init`.

    wandb ignores all files if one line is invalid, and never reads the one under WANDB_DIR.
    """
    default = wandb.Settings(settings_system=settings.settings_system)
    under_wandb_dir = wandb.Settings(settings_system=os.devnull, root_dir=settings.root_dir)
    return default.read_system_settings().all() | under_wandb_dir.read_system_settings().all()


def _prepare_environment(overridden: list[str]) -> None:
    env = os.environ
    empty = [name for name, value in env.items() if name.startswith("WANDB_") and not value]
    # Do not inherit the caller's WANDB_SERVICE, because the mirror kills the service that it uses.
    for name in [*overridden, *empty, "WANDB_SERVICE"]:
        env.pop(name, None)
    if "WANDB_MODE" in env:
        env["WANDB_MODE"] = env["WANDB_MODE"].lower()
    env.setdefault("WANDB_ERROR_REPORTING", "false")  # Tracebacks contain local paths.


def _remove_invalid_variables() -> list[str]:
    """Unset the WANDB_* variables that wandb rejects, and return an error message for each."""
    errors: list[str] = []
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        value = os.environ.pop(name)
        with _collect_errors(errors, name):
            wandb.Settings().update_from_env_vars({name: value})
            os.environ[name] = value
    return errors


@contextmanager
def _collect_errors(errors: list[str], source: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        errors.append(f"{source}: {error.errors()[0]['msg'].removeprefix('Value error, ')}")
    except (ValueError, wandb.errors.UsageError) as error:
        errors.append(f"{source}: {summarize_error(error)}")
