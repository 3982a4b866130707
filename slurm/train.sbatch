#!/bin/bash
# Train on whatever was allocated: a process for each GPU or, without GPUs, for each task.
#
#   sbatch -N2 --ntasks-per-node=2 slurm/train.sbatch --config lenet
#   sbatch --gpus-per-node=8 slurm/train.sbatch --config cifar10-large
#
# Partition, account and time are sbatch flags. Modules and environment go in slurm/site.sh.
#SBATCH --job-name=digits
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not locate the project.
script_directory=${SLURM_JOB_ID:+$(scontrol show job "$SLURM_JOB_ID" | sed -nE 's#^ *Command=(.*)/(train|sweep)\.sbatch.*#\1#p' | head -n 1)}
# shellcheck source=slurm/job.sh
source "${script_directory:-slurm}/job.sh" || exit

if [[ -n ${SLURM_GPUS_ON_NODE:-} ]]; then
    # GPU counts can differ between nodes, so list one host per GPU. Every task sees all of its
    # node's GPUs, which NCCL needs to connect them directly.
    unset_gpu_layout
    hosts=$(scontrol show job --details "$job" | sed -nE 's/^ *Nodes=([^ ]+) .*GRES=(.*)/\1 \2/p' |
        while read -r nodes gres; do
            count=$(grep -oE 'gpu[^,(]*[:=][0-9]+\(IDX' <<<"$gres" | awk -F'[:=(]' '{n += $(NF-1)} END {print n + 0}')
            scontrol show hostnames "$nodes" | awk -v n="$count" '{for (i = 0; i < n; i++) print}'
        done | paste -sd,)
    [[ -n $hosts ]] || exit_with_error "cannot tell from scontrol which GPUs this job has"
    process_count=$(tr , '\n' <<<"$hosts" | wc -l)
    layout=(--distribution=arbitrary --nodelist="$hosts" --overcommit --gpus="$process_count")
else
    process_count=${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}
    layout=(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}) # srun does not inherit it.
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" 2>/dev/null | sed -nE 's/.*NodeAddr=([^ ]+).*/\1/p')
MASTER_ADDR=${MASTER_ADDR:-$first_node} # A site can hide its nodes' addresses.

# This shell and rank 0 run on the first node. srun or another job could take an unused port, so
# keep one bound until this shell exits. Rank 0 can still listen on it, because the reserving
# socket sets SO_REUSEADDR and does not listen.
coproc "$python" -c '
import os, socket, sys
reservation = socket.socket()
reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
reservation.bind(("", 0))
print(reservation.getsockname()[1], flush=True)
os.close(1)  # A wrapper that filters stdout may buffer it until it is closed.
sys.stdin.read()'
read -r -t 300 MASTER_PORT <&"${COPROC[0]}" || [[ -n $received_usr1 ]] ||
    exit_with_error "cannot run $python: set DIGITS_PYTHON in $script_directory/site.sh"
export MASTER_ADDR MASTER_PORT DIGITS_PROCESSES=$process_count DIGITS_RUN_DIR=runs/slurm-${job/_//}
export DIGITS_ARRAY_TASK=${SLURM_ARRAY_TASK_ID:-} # Each task gets a subdirectory of run_dir.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE # train.py derives them from SLURM_*.

srun_and_exit --kill-on-bad-exit --ntasks="$process_count" "${layout[@]}" "$python" "$script_directory/../train.py" "$@"
