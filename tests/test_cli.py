"""The output of commands on failure and on exit."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import TRAIN_COMMAND


def run_train_script(*arguments):
    return subprocess.run([*TRAIN_COMMAND, *arguments], capture_output=True, text=True, timeout=240)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unreadable_path", "command_line"),
    [
        ("all/2", "report all"),
        ("all/2", "evaluate all/2"),
        ("all/2/checkpoints", "evaluate all/2"),
        ("all/2", "evaluate all/2/checkpoints/step-00000011.safetensors"),
        ("all/2", "train --config all/2/config.yaml"),
        ("all/2", "train --config mlp data.source=all/2/photos"),
    ],
)
def test_unreadable_directory_is_not_treated_as_absent(
    run_train, run_command, unreadable_path, command_line
):
    for seed in (1, 2):
        run_train("epochs=1", f"seed={seed}", name=f"all/{seed}")
    assert run_command("report", "all")[0] == run_command("evaluate", "all/2")[0] == 0
    Path().chmod(0o777)
    Path(unreadable_path).chmod(0)
    user_id = os.geteuid()
    os.seteuid(user_id or 65534)  # Root bypasses permission checks.
    try:
        with pytest.raises(PermissionError, match="all/2"):
            run_command(*command_line.split())
    finally:
        os.seteuid(user_id)
        Path(unreadable_path).chmod(0o755)


@pytest.mark.slow
def test_run_prints_no_library_output(small_dataset):
    result = run_train_script("--config=mlp", small_dataset, "stop_at_step=2", "run_dir=run")
    assert (result.returncode, result.stderr) == (0, "")
    # Each header line has a title, or is indented to continue the previous one.
    header = r"((device|data|classes|input|model|plan|run| {7}) .*\n)+"
    footer = r"stopped by stop_at_step .*\nto resume.*\n"
    assert re.fullmatch(header + footer, result.stdout), result.stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs=-1", "epochs=-1"),  # Raised before torch is imported.
        pytest.param("optimizer.lr=1e30", "diverged", marks=pytest.mark.slow),
    ],
)
def test_user_error_is_one_line_without_traceback(small_dataset, override, message):
    result = run_train_script("--config=mlp", small_dataset, override, "run_dir=run")
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr), result.stderr
    assert "Traceback" not in result.stdout
