"""digits init: copy the project template into a directory, keeping existing files."""

from pathlib import Path

from digits.config.loading import PROJECT_DIRECTORY
from digits.files import write_atomically

TEMPLATE_PATTERNS = [
    "train.py",
    "configs/**/*.yaml",
    "slurm/*.sbatch",
    "slurm/job.sh",
    "slurm/*.example",
]


def run_command(directory: Path) -> None:
    for source in sorted(
        path for pattern in TEMPLATE_PATTERNS for path in PROJECT_DIRECTORY.glob(pattern)
    ):
        target = directory / source.relative_to(PROJECT_DIRECTORY)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, source.read_bytes())
        elif target.read_bytes() != source.read_bytes():
            print(f"kept your own {target}")
    print(f"{directory} is ready. In it, run: accelerate launch train.py")
