"""The slurm/ scripts on a real two-node cluster. REQUIRE_SLURM=1 turns skips into failures."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, assert_runs_identical, get_last_step, wait_until

from digits.checkpoint.run_directory import RunDirectory
from digits.cli import execute_command

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
CLUSTER_SCRIPT = ROOT / "tests/cluster.sh"
LONG_RUN_ARGUMENTS = ["--config", "mlp", "epochs=100000", "checkpoints.seconds=1"]
TERMINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED")
# For slow tests whose Slurm features other tests already cover on both versions.
installed_version_only = pytest.mark.parametrize("cluster", ["installed"], indirect=True)


class SlurmCluster:
    def __init__(self, directory):
        self.directory = directory

    def __call__(self, *arguments):
        env = os.environ | {
            "SLURM_CONF": f"{self.directory}/slurm.conf",
            "DIGITS_PYTHON": sys.executable,
        }
        del env["ACCELERATE_USE_CPU"]
        result = subprocess.run(
            [CLUSTER_SCRIPT, "exec", self.directory, *map(str, arguments)],
            env=env,
            text=True,
            capture_output=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit_job(self, *arguments):
        job = self("sbatch", "--parsable", *arguments).strip()
        return job, RunDirectory(Path(f"runs/slurm-{job}"))

    def get_field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def wait_for_exit(self, job):
        wait_until(lambda: self.get_field(job, "JobState") in TERMINAL_STATES, interval=0.3)
        return self.get_field(job, "JobState")

    def wait_for_resume(self, job, count=1):
        """Wait until `job` has resumed `count` times, and return the step that it resumed at."""

        def read_resume_steps():
            assert self.get_field(job, "JobState") not in TERMINAL_STATES, read_log(job)
            return re.findall(r"resuming at step ([\d,]+)", read_log(job))[count - 1 :]

        return int(wait_until(read_resume_steps, interval=0.3)[0].replace(",", ""))


def read_log(job):
    return Path(f"slurm-{job}.out").read_text()


@pytest.fixture(scope="module", params=["installed", "unpacked"])
def cluster(request):
    """A cluster of the installed Slurm version, or of the newer one that .ci/run unpacks."""
    path, skip_or_fail = f"{os.environ['PATH']}:/usr/sbin:/sbin", pytest.skip
    if os.environ.get("REQUIRE_SLURM"):
        skip_or_fail = pytest.fail
    if os.geteuid() or not all(
        shutil.which(name, path=path) for name in ("slurmctld", "munged", "ip")
    ):
        skip_or_fail("needs root, slurm-wlm, munge and iproute2")
    unpacked = os.environ.get("OTHER_SLURM", "") if request.param == "unpacked" else ""
    if request.param == "unpacked" and not unpacked:
        skip_or_fail("needs OTHER_SLURM, the output directory of .ci/unpack-slurm")
    with tempfile.TemporaryDirectory() as directory:  # A socket's path must be short.
        Path(directory).chmod(0o755)
        extra = {"SLURM_EXTRA_CONF": "PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=60"}
        subprocess.run(
            [CLUSTER_SCRIPT, "up", directory],
            check=True,
            env=os.environ | extra | {"SLURM_UNPACKED": unpacked},
        )
        yield SlurmCluster(directory)
        subprocess.run([CLUSTER_SCRIPT, "down", directory], check=True)


@pytest.fixture
def slurm(cluster):
    execute_command(["init", "."])
    yield cluster
    cluster("scancel", "--user=root")
    wait_until(lambda: not cluster("squeue", "-h"), interval=0.3)


@installed_version_only
def test_concurrent_jobs_receive_arguments_unchanged(slurm, small_dataset):
    name = "a b; $(touch x) '\"*"
    arguments = [
        "slurm/train.sbatch",
        "--config",
        "lenet",
        small_dataset,
        "epochs=1",
        f"wandb.name={name}",
    ]
    jobs = {
        4: slurm.submit_job("-N2", "--ntasks-per-node=2", *arguments),
        2: slurm.submit_job("-n2", *arguments),
    }
    for world_size, (job, run) in jobs.items():
        assert slurm.wait_for_exit(job) == "COMPLETED", read_log(job)
        summary = run.read_summary()
        assert (summary["world_size"], summary["slurm_job_id"]) == (world_size, job)
        assert run.read_config()["wandb"]["name"] == name


@installed_version_only
def test_usr1_requeue_matches_uninterrupted_run(slurm, small_dataset, tiny_recipe, run_train):
    arguments = ["epochs=100", "precision=fp32"]
    job, run = slurm.submit_job(
        "slurm/train.sbatch", "--config", tiny_recipe, small_dataset, *arguments
    )
    wait_until(lambda: get_last_step(run))
    slurm("scancel", "--signal=USR1", job)
    assert slurm.wait_for_resume(job) > 0
    assert slurm.wait_for_exit(job) == "COMPLETED" and "stopped by SIGUSR1" in read_log(job)
    assert_runs_identical(run, run_train(*arguments, config=tiny_recipe))


def test_batch_shell_usr1_requeues_and_scancel_does_not(slurm):
    job, run = slurm.submit_job("-N2", "slurm/train.sbatch", *LONG_RUN_ARGUMENTS)
    wait_until(lambda: get_last_step(run))
    slurm("scancel", "--batch", "--signal=USR1", job)
    step = slurm.wait_for_resume(job)
    wait_until(lambda: get_last_step(run) > step)
    slurm("scancel", job)
    assert slurm.wait_for_exit(job) == "CANCELLED"
    assert run.read_summary()["steps"] >= get_last_step(run)
    assert slurm.get_field(job, "Restarts") == "1"


@pytest.mark.parametrize("partition", ["main", "grace"])
def test_preemption_saves_and_resumes(slurm, partition):
    job, run = slurm.submit_job("-p", partition, "slurm/train.sbatch", *LONG_RUN_ARGUMENTS)
    wait_until(lambda: get_last_step(run))
    slurm.submit_job("-p", "urgent", "-N2", "--exclusive", "--wrap", "true")
    assert f"stopped by SIGTERM and saved at step {slurm.wait_for_resume(job):,}" in read_log(job)


def test_node_failure_resumes_while_stale_worker_is_alive(slurm):
    job, run = slurm.submit_job("--exclude=node2", "slurm/train.sbatch", *LONG_RUN_ARGUMENTS)
    wait_until(lambda: len(run.list_checkpoints()) > 1)
    init_process = psutil.Process(int(Path(slurm.directory, "init.pid").read_text()))
    suspended = [
        process
        for process in init_process.children(True)
        if process.name().startswith(("slurmstepd", "srun", "python"))
    ]
    for process in suspended:
        process.suspend()
    slurm("kill", "-KILL", Path(slurm.directory, "run/node1.pid").read_text().strip())
    slurm("scontrol", "update", "node=node1", "state=down", "reason=test")
    slurm("scontrol", "update", f"job={job}", "ExcNodeList=node1")
    try:
        assert slurm.wait_for_resume(job) > 0
        [worker] = [
            process
            for process in suspended
            if process.name().startswith("python") and "-c" not in process.cmdline()
        ]
        worker.resume()
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        steps = [row["step"] for row in run.read_rows()]
        assert steps == sorted(set(steps))
    finally:
        for process in suspended:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        subprocess.run([CLUSTER_SCRIPT, "node", slurm.directory, "node1"], check=True)
        wait_until(lambda: "down" not in slurm("sinfo", "-h", "-o", "%T"), interval=0.3)


def test_crash_fails_job_without_requeue(slurm, small_dataset):
    job, _ = slurm.submit_job(
        "-n2", "slurm/train.sbatch", "--config=mlp", small_dataset, "optimizer.lr=1e30"
    )
    assert slurm.wait_for_exit(job) == "FAILED" and slurm.get_field(job, "Restarts") == "0"
    assert read_log(job).count("diverged") == 1


@installed_version_only
def test_gpu_allocation_does_not_fall_back_to_cpu(slurm):
    job, run = slurm.submit_job("--exclusive", "slurm/train.sbatch")
    assert slurm.wait_for_exit(job) == "FAILED"
    assert "allocated 2 GPUs" in read_log(job)
    assert not run.path.exists()


def test_array_without_environment_or_node_addresses(slurm, small_dataset):
    Path("slurm/site.sh").write_text(
        f"export DIGITS_PYTHON={sys.executable} PYTHONPATH={ROOT} WANDB_MODE=disabled\n"
        'scontrol() { [[ $2 != node ]] && command scontrol "$@"; }\n'
    )
    arguments = [
        "slurm/train.sbatch",
        "--config=mlp",
        small_dataset,
        "stop_at_step=1",
        "run_dir=all",
    ]
    job, _ = slurm.submit_job("--export=NONE", "--array=3-4", "-n2", *arguments)
    for task in (3, 4):
        assert slurm.wait_for_exit(f"{job}_{task}") == "COMPLETED", read_log(f"{job}_{task}")
        assert RunDirectory(Path(f"all/{task}")).read_summary()["world_size"] == 2


def test_master_port_is_reserved(slurm):
    """Linux picks from about 7,000 ports, so 100,000 binds would hit an unreserved MASTER_PORT."""
    Path("train.py").write_text(
        "import os, socket\n"
        "port = int(os.environ['MASTER_PORT'])\n"
        "for _ in range(100_000):\n"
        "    with socket.create_server(('', 0)) as other:\n"
        "        assert other.getsockname()[1] != port\n"
        "socket.create_server(('', port))\n"
    )
    job, _ = slurm.submit_job("slurm/train.sbatch")
    assert slurm.wait_for_exit(job) == "COMPLETED", read_log(job)


def test_one_process_per_task_with_output_filter(slurm):
    Path("python").write_text(f'#!/bin/sh\n{sys.executable} "$@" | grep -v noise')
    Path("python").chmod(0o755)
    Path("slurm/site.sh").write_text("DIGITS_PYTHON=./python")
    Path("train.py").write_text(
        "from digits.distributed.environment import read_launch\nl = read_launch()\n"
        "print('sees', l.world_size, l.local_world_size)"
    )
    job, _ = slurm.submit_job("-N2", "--ntasks-per-node=2", "slurm/train.sbatch")
    assert slurm.wait_for_exit(job) == "COMPLETED"
    assert read_log(job).splitlines() == ["sees 4 2"] * 4


def test_missing_python_is_reported(slurm):
    Path("slurm/site.sh").write_text("DIGITS_PYTHON=absent")
    job, _ = slurm.submit_job("slurm/train.sbatch")
    assert slurm.wait_for_exit(job) == "FAILED" and "error: cannot run absent" in read_log(job)


def run_in_interactive_shell(slurm, commands):
    """Only task 0 has the terminal. The other task's shell would exit at once, with no input."""
    shell = "sh", "-c", f"[ $SLURM_PROCID = 0 ] || exit 0; {commands}"
    return slurm("script", "-qec", shlex.join(["srun", "-n2", "--pty", *shell]), "/dev/null")


def test_interactive_shell_has_world_size_one(slurm):
    code = "import digits.distributed.environment as e; print('size', e.read_launch().world_size)"
    assert "size 1" in run_in_interactive_shell(slurm, shlex.join([sys.executable, "-c", code]))


def test_step_and_job_from_an_interactive_shell_have_every_rank(slurm):
    Path("train.py").write_text(
        "from digits.distributed.environment import read_launch\n"
        "print('size', read_launch().world_size)"
    )
    step = f"srun --overlap -n2 {sys.executable} train.py"
    commands = f"{step}; sbatch -W -n2 -o log slurm/train.sbatch"
    assert "2 tasks would each train a copy" in run_in_interactive_shell(slurm, commands)
    assert Path("log").read_text().splitlines() == ["size 2"] * 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-N2", "--gpus-per-node=2"], [2, 2, 2, 2]),
        (["-N2", "--ntasks-per-node=1", "--gres=gpu:2", "-c4"], [2, 2, 2, 2]),
        (["-n4", "--gpus-per-task=1"], [2, 2, 2, 2]),
        (["--gpus=3"], [1, 2, 2]),
        (["-n2", "--gpus-per-task=2"], [2, 2, 2, 2]),
        (["--gpus-per-task=1", "-n1"], [1]),
        (["-n2", "--gpus-per-node=2", "-N1", "--gpu-bind=single:1"], [2, 2]),
        (["--exclusive"], [2, 2]),
    ],
)
def test_one_process_per_gpu(slurm, flags, expected):
    """The cluster's GPUs are simulated, so a stub train.py prints each process's layout."""
    Path("train.py").write_text(
        "import os\nfrom digits.distributed.environment import read_launch\nl = read_launch()\n"
        "gpus = os.environ['CUDA_VISIBLE_DEVICES'].split(',')\n"
        "print('sees', l.world_size, l.local_world_size, len(gpus))"
    )
    job, _ = slurm.submit_job(*flags, "slurm/train.sbatch")
    assert slurm.wait_for_exit(job) == "COMPLETED", read_log(job)
    assert sorted(read_log(job).splitlines()) == [f"sees {len(expected)} {n} {n}" for n in expected]


@pytest.mark.parametrize("flags", [["--exclusive"], ["-n1", "--gpus-per-task=1"]])
def test_agent_receives_gpu(slurm, flags):
    Path("python").write_text('#!/bin/sh\necho "sees $CUDA_VISIBLE_DEVICES"')
    Path("python").chmod(0o755)
    Path("slurm/site.sh").write_text("DIGITS_PYTHON=./python")
    job, _ = slurm.submit_job(*flags, "slurm/agent.sbatch", "team/project/sweep")
    assert slurm.wait_for_exit(job) == "COMPLETED" and read_log(job).startswith("sees 0")


@pytest.mark.parametrize("flags", [["--array=1-3"], ["-N2", "--ntasks-per-node=1"]])
def test_grid_as_array_and_as_single_job(slurm, small_dataset, flags):
    grid = ["--config=mlp", small_dataset, "epochs=1", "model.hidden=[8],[8,8],[16]"]
    _, sweep = slurm.submit_job(*flags, "slurm/sweep.sbatch", *grid)
    trials = [RunDirectory(sweep.path / number) for number in "123"]
    wait_until(lambda: all(trial.read_summary()["finished"] for trial in trials))
    assert [trial.read_config()["model"]["hidden"] for trial in trials] == [[8], [8, 8], [16]]
    assert {trial.read_summary()["world_size"] for trial in trials} == {1}
    if "-N2" in flags:
        wait_until((sweep.path / "results.csv").exists)


def test_sweep_requeues_only_signalled_task(slurm, small_dataset, run_command):
    Path("my sweep.txt").write_bytes(
        b"# Two\r\nepochs=1 wandb.name='a $b'\r\n\r\nepochs=100000\r\n"
    )
    job, sweep = slurm.submit_job(
        "--array=1-2", "slurm/sweep.sbatch", "my sweep.txt", "--config=mlp", small_dataset
    )
    first, last = RunDirectory(sweep.path / "1"), RunDirectory(sweep.path / "2")
    wait_until(lambda: first.report_file.exists() and get_last_step(last))
    assert slurm.wait_for_exit(f"{job}_1") == "COMPLETED"
    assert first.read_config()["wandb"]["name"] == "a $b"
    slurm("scancel", "--signal=USR1", f"{job}_2")
    assert slurm.wait_for_resume(f"{job}_2") > 0
    assert slurm.get_field(f"{job}_1", "JobState") == "COMPLETED"
    assert slurm.get_field(f"{job}_1", "Restarts") == "0"
    assert "unfinished" in run_command("report", sweep.path)[1]
