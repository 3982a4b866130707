#!/bin/bash
# A W&B sweep as a job array: each task requests one trial from the server and trains it.
#
#   wandb sweep configs/wandb/sweep.yaml
#   sbatch --array=1-20 slurm/agent.sbatch ENTITY/PROJECT/SWEEP_ID
#
# Submit it from the project directory. The nodes must reach the W&B server. On preemption, the
# sweep requeues the trial and Slurm requeues the task. The next task to get the trial resumes it.
#SBATCH --job-name=digits-agent
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not locate the project.
script_directory=${SLURM_JOB_ID:+$(scontrol show job "$SLURM_JOB_ID" | sed -nE 's#^ *Command=(.*)/agent\.sbatch.*#\1#p' | head -n 1)}
# shellcheck source=slurm/job.sh
source "${script_directory:-slurm}/job.sh" || exit
[[ $# == 1 ]] || exit_with_error "usage: sbatch slurm/agent.sbatch ENTITY/PROJECT/SWEEP_ID"

export DIGITS_PROCESSES=1
unset_gpu_layout
# Slurm sends --signal to job steps only. With --exclusive, a step must request its GPU.
srun_and_exit --nodes=1 --ntasks=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    ${SLURM_GPUS_ON_NODE:+--gpus=1} "$python" -m digits.tracking.agent "$1"
