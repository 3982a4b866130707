#!/bin/bash
# A sweep, over a grid as for --multirun or over a file with a line of overrides for each trial.
#
#   sbatch --array=1-6 slurm/sweep.sbatch --config lenet optimizer.lr=0.01,0.1 seed=1,2,3
#   sbatch --array=1-12 slurm/sweep.sbatch sweep.txt --config lenet
#
# In an array, task N trains trial N. Without --array, the one job's cores or GPUs share the trials.
# Either way, trial N's run is in runs/slurm-JOB/N.
#SBATCH --job-name=digits-sweep
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ -z ${SLURM_JOB_ID:-} || $# == 0 ]]; then
    echo "usage: sbatch [--array=1-N] slurm/sweep.sbatch [FILE] [train.py's arguments]" >&2
    exit 1
fi
sweep_option=--sweep
[[ -f $1 || ($1 != -* && $1 != *=*) ]] || sweep_option=--multirun
# Slurm runs a copy of this file, so $0 does not locate the project.
script_directory=${SLURM_JOB_ID:+$(scontrol show job "$SLURM_JOB_ID" | sed -nE 's#^ *Command=(.*)/sweep\.sbatch.*#\1#p' | head -n 1)}
# shellcheck source=slurm/train.sbatch
source "${script_directory:-slurm}/train.sbatch" ${SLURM_ARRAY_JOB_ID:+"--task=$SLURM_ARRAY_TASK_ID"} "$sweep_option" "$@"
